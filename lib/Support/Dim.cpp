//===- Dim.cpp - Integer polynomials over named symbols -------------------===//

#include "mod/Support/Dim.h"

#include "mod/Support/Error.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"

#include <mutex>

using namespace mod;

static const Atom *intern(Atom atom) {
  static std::mutex mutex;
  static llvm::StringMap<Atom> atoms;
  std::string key =
      toText(int(atom.kind), atom.name, "<", atom.extent.value_or(-1));
  // Variables of one name can differ in extent, so the text is not enough.
  for (const Dim *operand : {&atom.lhs, &atom.rhs})
    operand->forEachSymbol([&](const Atom *s) { key += toText(",", s); });
  std::lock_guard lock(mutex);
  return &atoms.try_emplace(key, std::move(atom)).first->second;
}

static Dim makeAtom(Atom::Kind kind, const Dim &a, const Dim &b) {
  static const char *const names[] = {"", "floordiv", "mod", "min", "max"};
  return Dim(intern({kind, toText(names[kind], "(", a, ", ", b, ")"), a, b}));
}

static bool atomBefore(const Atom *a, const Atom *b) {
  return a->name != b->name ? a->name < b->name : a < b;
}

/// Graded lexicographic order: the constant term comes last.
static bool termBefore(const Dim::Term &a, const Dim::Term &b) {
  if (a.atoms.size() != b.atoms.size())
    return a.atoms.size() > b.atoms.size();
  return std::ranges::lexicographical_compare(a.atoms, b.atoms, atomBefore);
}

//===----------------------------------------------------------------------===//
// Construction and ring operations
//===----------------------------------------------------------------------===//

Dim::Dim(int64_t value) {
  if (value)
    terms.push_back({value, {}});
}

Dim Dim::symbol(StringRef name) {
  return Dim(intern({Atom::Symbol, name.str()}));
}

Dim Dim::variable(StringRef name, const Dim &extent) {
  if (extent == 1)
    return 0;
  return Dim(intern({Atom::Symbol, name.str(), 0, 0, extent}));
}

// Coefficients wrap around, as the int64 arithmetic of a model does.
Dim Dim::fromTerms(std::vector<Term> terms) {
  std::ranges::sort(terms, termBefore);
  Dim result;
  for (Term &term : terms) {
    if (result.terms.empty() || result.terms.back().atoms != term.atoms) {
      result.terms.push_back(std::move(term));
      continue;
    }
    int64_t &sum = result.terms.back().coefficient;
    llvm::AddOverflow(sum, term.coefficient, sum);
  }
  std::erase_if(result.terms, [](const Term &t) { return !t.coefficient; });
  return result;
}

Dim mod::operator+(const Dim &a, const Dim &b) {
  std::vector<Dim::Term> terms = a.terms;
  llvm::append_range(terms, b.terms);
  return Dim::fromTerms(std::move(terms));
}

Dim mod::operator*(const Dim &a, const Dim &b) {
  std::vector<Dim::Term> terms;
  for (const Dim::Term &x : a.terms) {
    for (const Dim::Term &y : b.terms) {
      Dim::Term &term = terms.emplace_back();
      llvm::MulOverflow(x.coefficient, y.coefficient, term.coefficient);
      std::ranges::merge(x.atoms, y.atoms, std::back_inserter(term.atoms),
                         atomBefore);
    }
  }
  return Dim::fromTerms(std::move(terms));
}

//===----------------------------------------------------------------------===//
// Queries
//===----------------------------------------------------------------------===//

std::optional<int64_t> Dim::getConstant() const {
  if (terms.empty())
    return 0;
  if (terms[0].atoms.empty())
    return terms[0].coefficient;
  return std::nullopt;
}

/// The atom that `dim` is, or null.
static const Atom *getAtom(const Dim &dim, Atom::Kind kind) {
  ArrayRef<Dim::Term> terms = dim.getTerms();
  bool single = terms.size() == 1 && terms[0].coefficient == 1 &&
                terms[0].atoms.size() == 1;
  return single && terms[0].atoms[0]->kind == kind ? terms[0].atoms[0]
                                                   : nullptr;
}

const Atom *Dim::getSymbol() const { return getAtom(*this, Atom::Symbol); }

void Dim::forEachSymbol(function_ref<void(const Atom *)> visit) const {
  for (const Term &term : terms) {
    for (const Atom *atom : term.atoms) {
      if (atom->kind == Atom::Symbol)
        visit(atom);
      atom->lhs.forEachSymbol(visit);
      atom->rhs.forEachSymbol(visit);
    }
  }
}

bool Dim::uses(const Atom *symbol) const {
  bool found = false;
  forEachSymbol([&](const Atom *atom) { found |= atom == symbol; });
  return found;
}

unsigned Dim::getDegree() const {
  return terms.empty() ? 0 : terms[0].atoms.size();
}

Dim Dim::substitute(
    function_ref<std::optional<Dim>(const Atom *)> replacement) const {
  Dim sum;
  for (const Term &term : terms) {
    Dim value = term.coefficient;
    for (const Atom *atom : term.atoms)
      value =
          value * (atom->kind == Atom::Symbol
                       ? replacement(atom).value_or(Dim(atom))
                       : apply(atom->kind, atom->lhs.substitute(replacement),
                               atom->rhs.substitute(replacement)));
    sum = sum + value;
  }
  return sum;
}

Dim Dim::replace(const Dim &symbol, const Dim &value) const {
  return substitute([&](const Atom *other) {
    return other == symbol.getSymbol() ? std::optional(value) : std::nullopt;
  });
}

//===----------------------------------------------------------------------===//
// Ranges
//===----------------------------------------------------------------------===//

static bool isNonNegativeAtom(const Atom *atom) {
  switch (atom->kind) {
  case Atom::Symbol:
  case Atom::Mod:
    return true;
  case Atom::FloorDiv:
    return atom->lhs.isNonNegative();
  case Atom::Min:
    return atom->lhs.isNonNegative() && atom->rhs.isNonNegative();
  case Atom::Max:
    return atom->lhs.isNonNegative() || atom->rhs.isNonNegative() ||
           atom->lhs == -atom->rhs;
  }
  llvm_unreachable("covered switch");
}

static bool usesVariables(const Dim &dim) {
  bool found = false;
  dim.forEachSymbol([&](const Atom *s) { found |= s->extent.has_value(); });
  return found;
}

/// A bound that is free of variables, and of min and mod.
std::optional<Dim> Dim::getBound(bool upper) const {
  auto largest = [](const Atom *atom) -> std::optional<Dim> {
    if (atom->extent)
      return *atom->extent - 1;
    if (atom->kind == Atom::Mod)
      return atom->rhs - 1;
    if (atom->kind == Atom::Min)
      return (atom->rhs.isConstant() ? atom->rhs : atom->lhs).getBound(true);
    std::optional<Dim> lhs = atom->lhs.getBound(true);
    if (!lhs || usesVariables(atom->rhs))
      return std::nullopt;
    return apply(atom->kind, *lhs, atom->rhs);
  };
  Dim bound;
  for (const Term &term : terms) {
    Dim value = term.coefficient;
    for (const Atom *atom : term.atoms) {
      if (!isNonNegativeAtom(atom))
        return std::nullopt;
      std::optional<Dim> factor = Dim(atom);
      if (atom->kind == Atom::Mod || atom->kind == Atom::Min ||
          usesVariables(*factor))
        factor = (term.coefficient > 0) == upper ? largest(atom) : Dim(0);
      if (!factor)
        return std::nullopt;
      value = value * *factor;
    }
    bound = bound + value;
  }
  return bound;
}

bool Dim::isNonNegative() const {
  auto isPositive = [](const Term &term) {
    return term.coefficient > 0 && llvm::all_of(term.atoms, isNonNegativeAtom);
  };
  if (llvm::all_of(terms, isPositive))
    return true;
  std::optional<Dim> lower = getBound(/*upper=*/false);
  return lower && llvm::all_of(lower->terms, isPositive);
}

bool Dim::isAtMost(const Dim &other) const {
  if (isConstant() && other.isConstant())
    return getConstant() <= other.getConstant();
  if (const Atom *atom = getAtom(*this, Atom::Min))
    if (atom->lhs.isAtMost(other) || atom->rhs.isAtMost(other))
      return true;
  return (other - *this).isNonNegative();
}

bool Dim::isIndexInto(const Dim &extent) const {
  return isNonNegative() && isAtMost(extent - 1);
}

//===----------------------------------------------------------------------===//
// Division, min and max
//===----------------------------------------------------------------------===//

/// Long division by the divisor's leading term. Returns the quotient and the
/// remainder.
std::pair<Dim, Dim> Dim::divide(const Dim &divisor) const {
  require(!divisor.isAtMost(0), "cannot divide ", *this, " by ", divisor);
  const Term &lead = divisor.terms[0];
  auto isMultiple = [&](const Term &term) {
    return term.coefficient % lead.coefficient == 0 &&
           std::ranges::includes(term.atoms, lead.atoms, atomBefore);
  };
  Dim quotient, rest = *this;
  for (auto term = llvm::find_if(rest.terms, isMultiple);
       term != rest.terms.end(); term = llvm::find_if(rest.terms, isMultiple)) {
    Term factor{term->coefficient / lead.coefficient, {}};
    std::ranges::set_difference(term->atoms, lead.atoms,
                                std::back_inserter(factor.atoms), atomBefore);
    Dim step = fromTerms({factor});
    quotient = quotient + step;
    rest = rest - step * divisor;
  }
  // Bring a constant term into [0, divisor).
  if (lead.atoms.empty() && !rest.terms.empty() &&
      rest.terms.back().atoms.empty()) {
    int64_t carry = llvm::divideFloorSigned(rest.terms.back().coefficient,
                                            lead.coefficient);
    return {quotient + carry, rest - divisor * carry};
  }
  return {quotient, rest};
}

std::optional<Dim> Dim::divideExactly(const Dim &divisor) const {
  if (divisor.isAtMost(0))
    return std::nullopt;
  auto [quotient, rest] = divide(divisor);
  return rest == 0 ? std::optional(quotient) : std::nullopt;
}

Dim mod::floorDiv(const Dim &a, const Dim &b) {
  if (!b.isConstant() && a.isIndexInto(b))
    return 0;
  auto [quotient, rest] = a.divide(b);
  if (rest == 0 || rest.isIndexInto(b))
    return quotient;
  // (n - 1) / b is n / b - 1 when b divides n: the bound of an index.
  if (std::optional<Dim> whole = (rest + 1).divideExactly(b))
    return quotient + *whole - 1;
  if (const Atom *inner = getAtom(rest, Atom::FloorDiv))
    return quotient + floorDiv(inner->lhs, inner->rhs * b);
  return quotient + makeAtom(Atom::FloorDiv, rest, b);
}

Dim mod::floorMod(const Dim &a, const Dim &b) {
  if (a.isIndexInto(b))
    return a;
  Dim rest = a.divide(b).second;
  return rest == 0 || rest.isIndexInto(b) ? rest : makeAtom(Atom::Mod, rest, b);
}

Dim mod::min(const Dim &a, const Dim &b) {
  if (a.isAtMost(b))
    return a;
  return b.isAtMost(a) ? b : makeAtom(Atom::Min, a, b);
}

Dim mod::max(const Dim &a, const Dim &b) {
  if (a.isAtMost(b))
    return b;
  return b.isAtMost(a) ? a : makeAtom(Atom::Max, a, b);
}

Dim mod::apply(Atom::Kind kind, const Dim &a, const Dim &b) {
  switch (kind) {
  case Atom::FloorDiv:
    return floorDiv(a, b);
  case Atom::Mod:
    return floorMod(a, b);
  case Atom::Min:
    return min(a, b);
  case Atom::Max:
    return max(a, b);
  case Atom::Symbol:
    break;
  }
  llvm_unreachable("a symbol has no operands");
}

Dim Dim::recombine() const {
  for (const Term &term : terms) {
    for (auto [position, atom] : llvm::enumerate(term.atoms)) {
      if (atom->kind != Atom::Mod)
        continue;
      Term others = term;
      others.atoms.erase(others.atoms.begin() + position);
      Dim multiple = atom->rhs * floorDiv(atom->lhs, atom->rhs);
      Dim rest = *this - fromTerms({term});
      Dim cancelled = rest - fromTerms({others}) * multiple;
      if (cancelled.terms.size() < rest.terms.size())
        return (cancelled + fromTerms({others}) * atom->lhs).recombine();
    }
  }
  return *this;
}

//===----------------------------------------------------------------------===//
// Shapes and printing
//===----------------------------------------------------------------------===//

Index mod::getGeneralIndex(ArrayRef<Dim> shape) {
  Index index;
  for (const Dim &extent : shape)
    index.push_back(Dim::variable(toText("#", index.size()), extent));
  return index;
}

Shape mod::replaceSymbol(ArrayRef<Dim> shape, const Dim &symbol,
                         const Dim &value) {
  return llvm::map_to_vector(
      shape, [&](const Dim &size) { return size.replace(symbol, value); });
}

Dim mod::product(ArrayRef<Dim> shape) {
  Dim result = 1;
  for (const Dim &dim : shape)
    result = result * dim;
  return result;
}

Dim mod::linearize(ArrayRef<Dim> index, ArrayRef<Dim> shape) {
  Dim offset;
  for (auto [coordinate, extent] : llvm::zip_equal(index, shape))
    offset = (offset * extent + coordinate).recombine();
  return offset;
}

Index mod::delinearize(Dim offset, ArrayRef<Dim> shape) {
  Index index(shape.size());
  if (llvm::is_contained(shape, 0))
    return index;
  // The outermost axis that is longer than 1 takes what is left.
  size_t first =
      llvm::find_if(shape, [](auto &d) { return d != 1; }) - shape.begin();
  for (size_t axis = shape.size(); axis-- > first;) {
    index[axis] = axis == first ? offset : floorMod(offset, shape[axis]);
    offset = floorDiv(offset, shape[axis]);
  }
  return index;
}

static void printAtom(llvm::raw_ostream &os, const Atom *atom) {
  StringRef name = atom->name;
  bool isWord =
      !name.empty() && !llvm::isDigit(name[0]) &&
      llvm::all_of(name, [](char c) { return llvm::isAlnum(c) || c == '_'; });
  if (atom->kind != Atom::Symbol || isWord) {
    os << name;
    return;
  }
  os << '"';
  llvm::printEscapedString(name, os);
  os << '"';
}

llvm::raw_ostream &mod::operator<<(llvm::raw_ostream &os, const Dim &dim) {
  if (std::optional<int64_t> constant = dim.getConstant())
    return os << *constant;
  bool first = true;
  for (const Dim::Term &term : dim.getTerms()) {
    if (term.coefficient < 0)
      os << (first ? "-" : " - ");
    else if (!first)
      os << " + ";
    first = false;
    llvm::ListSeparator times("*");
    uint64_t magnitude = llvm::AbsoluteValue(term.coefficient);
    if (magnitude != 1 || term.atoms.empty())
      os << times << magnitude;
    for (const Atom *atom : term.atoms)
      printAtom(os << times, atom);
  }
  return os;
}

std::string Dim::str() const { return toText(*this); }

std::string mod::toString(ArrayRef<Dim> shape) {
  std::string text = "[";
  llvm::raw_string_ostream os(text);
  llvm::interleaveComma(shape, os);
  return text + "]";
}

llvm::hash_code mod::hash_value(const Dim &dim) {
  llvm::hash_code hash(0);
  for (const Dim::Term &term : dim.getTerms())
    hash = llvm::hash_combine(hash, term.coefficient,
                              llvm::hash_combine_range(term.atoms));
  return hash;
}
