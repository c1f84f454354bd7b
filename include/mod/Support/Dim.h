//===- Dim.h - Integer polynomials over named symbols -----------*- C++ -*-===//
//
// One algebra serves tensor dimensions and the index arithmetic of kernels, so
// that a reshape followed by its inverse costs nothing in either.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_SUPPORT_DIM_H
#define MOD_SUPPORT_DIM_H

#include "mlir/Support/LLVM.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringRef.h"

#include <concepts>
#include <optional>
#include <string>
#include <vector>

namespace mod {

using llvm::ArrayRef;
using llvm::function_ref;
using llvm::SmallVector;
using llvm::StringRef;

struct Atom;

/// A sum of products of atoms, in a canonical form: `==` is structural.
/// Symbols are never negative.
class Dim {
public:
  struct Term {
    int64_t coefficient;
    SmallVector<const Atom *, 3> atoms;
    bool operator==(const Term &) const = default;
  };

  Dim(int64_t value = 0);
  explicit Dim(std::same_as<const Atom *> auto atom) : terms{{1, {atom}}} {}
  static Dim symbol(StringRef name);
  /// A symbol that is known to lie in [0, extent).
  static Dim variable(StringRef name, const Dim &extent);

  ArrayRef<Term> getTerms() const { return terms; }
  std::optional<int64_t> getConstant() const;
  bool isConstant() const { return getConstant().has_value(); }
  /// The symbol that this is, or null.
  const Atom *getSymbol() const;
  bool uses(const Atom *symbol) const;
  void forEachSymbol(function_ref<void(const Atom *)> visit) const;
  /// The most atoms that any term multiplies.
  unsigned getDegree() const;

  /// Replaces each symbol for which `replacement` has a value.
  Dim substitute(
      function_ref<std::optional<Dim>(const Atom *)> replacement) const;
  /// Replaces the one symbol that `symbol` is.
  Dim replace(const Dim &symbol, const Dim &value) const;
  /// The quotient, if the polynomials divide without a remainder.
  std::optional<Dim> divideExactly(const Dim &divisor) const;
  /// Rewrites n*floordiv(x, n) + mod(x, n) as x.
  Dim recombine() const;

  /// These are proofs: false means "not known".
  bool isNonNegative() const;
  bool isAtMost(const Dim &other) const;
  bool isIndexInto(const Dim &extent) const;

  std::string str() const;
  bool operator==(const Dim &) const = default;
  friend Dim operator+(const Dim &a, const Dim &b);
  friend Dim operator*(const Dim &a, const Dim &b);

private:
  static Dim fromTerms(std::vector<Term> terms);
  std::pair<Dim, Dim> divide(const Dim &divisor) const;
  std::optional<Dim> getBound(bool upper) const;
  friend Dim floorDiv(const Dim &a, const Dim &b);
  friend Dim floorMod(const Dim &a, const Dim &b);

  std::vector<Term> terms;
};

/// What a polynomial cannot express. Atoms are interned and never freed.
struct Atom {
  enum Kind : uint8_t { Symbol, FloorDiv, Mod, Min, Max };
  Kind kind;
  /// A symbol's name, or the printed form of anything else.
  std::string name;
  Dim lhs, rhs;
  std::optional<Dim> extent;
};

Dim operator+(const Dim &a, const Dim &b);
Dim operator*(const Dim &a, const Dim &b);
inline Dim operator-(const Dim &a) { return a * -1; }
inline Dim operator-(const Dim &a, const Dim &b) { return a + -b; }
/// Divisors must be positive; a constant that is not throws.
Dim floorDiv(const Dim &a, const Dim &b);
Dim floorMod(const Dim &a, const Dim &b);
inline Dim ceilDiv(const Dim &a, const Dim &b) {
  return floorDiv(a + b - 1, b);
}
Dim min(const Dim &a, const Dim &b);
Dim max(const Dim &a, const Dim &b);
Dim apply(Atom::Kind kind, const Dim &a, const Dim &b);

using Shape = SmallVector<Dim>;
/// One coordinate per axis.
using Index = SmallVector<Dim>;

inline Index withAxis(Index index, int64_t axis, const Dim &position) {
  index[axis] = position;
  return index;
}

/// One variable per axis, `#0` and so on: it stands for every element at once.
Index getGeneralIndex(ArrayRef<Dim> shape);

Shape replaceSymbol(ArrayRef<Dim> shape, const Dim &symbol, const Dim &value);
Dim product(ArrayRef<Dim> shape);
/// The row-major offset of `index`, and its inverse.
Dim linearize(ArrayRef<Dim> index, ArrayRef<Dim> shape);
Index delinearize(Dim offset, ArrayRef<Dim> shape);

/// Prints as `[batch, 768]`.
std::string toString(ArrayRef<Dim> shape);
llvm::raw_ostream &operator<<(llvm::raw_ostream &os, const Dim &dim);
llvm::hash_code hash_value(const Dim &dim); // NOLINT: LLVM's name for it.

} // namespace mod

#endif // MOD_SUPPORT_DIM_H
