//===- Val.h - Arithmetic on SSA values, with operators ---------*- C++ -*-===//

#ifndef MOD_DIALECT_KERNEL_VAL_H
#define MOD_DIALECT_KERNEL_VAL_H

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Builders.h"

namespace mod::kernel {

/// A scalar or a vector, and the builder that its operators use. Integers are
/// signed.
struct Val {
  mlir::ImplicitLocOpBuilder *builder = nullptr;
  mlir::Value value;

  operator mlir::Value() const { return value; }
  explicit operator bool() const { return bool(value); }
  mlir::Type getElement() const;
  bool isFloat() const { return getElement().isFloat(); }
  /// 0 for a scalar.
  int64_t getLanes() const;
  std::optional<int64_t> getConstant() const;
  /// A scalar as a vector; anything else as it is.
  Val broadcast(int64_t lanes) const;

  /// An op of this value's type, on it and on `others`.
  template <typename Op, typename... Others>
  Val apply(Others... others) const {
    return {builder, builder->createOrFold<Op>(value, mlir::Value(others)...)};
  }
  /// A cast to `element`, lane by lane.
  template <typename Op>
  Val convert(mlir::Type element) const {
    return {builder, builder->createOrFold<Op>(withElement(element), value)};
  }

private:
  mlir::Type withElement(mlir::Type element) const;
};

Val makeConstant(mlir::ImplicitLocOpBuilder &builder, mlir::Type element,
                 double value);
Val makeInteger(mlir::ImplicitLocOpBuilder &builder, int64_t value);

/// A Val, or a number that takes the type of the Val beside it.
struct Term {
  Term(Val val) : val(val) {}
  Term(std::integral auto number) : integer(number), real(double(number)) {}
  Term(double number) : integer(0), real(number) {}

  Val val;
  int64_t integer = 0;
  double real = 0;
};

// Scalars broadcast to the vectors beside them.
Val operator+(Term a, Term b);
Val operator-(Term a, Term b);
Val operator*(Term a, Term b);
/// Integer `/` and `%` are for operands that are not negative.
Val operator/(Term a, Term b);
Val operator%(Term a, Term b);
Val operator&(Term a, Term b);
Val operator|(Term a, Term b);
Val operator^(Term a, Term b);
Val operator<<(Term a, Term b);
/// Shifts zeros in.
Val operator>>(Term a, Term b);
Val operator<(Term a, Term b);
Val operator<=(Term a, Term b);
Val equal(Term a, Term b);
/// Floats pass NaN on.
Val minimum(Term a, Term b);
Val maximum(Term a, Term b);
Val select(Val condition, Term a, Term b);
Val operator-(Val a);
/// Logical not. `!` asks whether a Val is null.
Val invert(Val a);
inline Val operator>(Term a, Term b) { return b < a; }
inline Val operator>=(Term a, Term b) { return b <= a; }
inline Val divideUp(Val a, Term b) { return (a + b - 1) / b; }

} // namespace mod::kernel

#endif // MOD_DIALECT_KERNEL_VAL_H
