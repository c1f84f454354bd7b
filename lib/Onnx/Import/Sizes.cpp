//===- Sizes.cpp - ONNX's arithmetic on sizes -----------------------------===//

#include "Sizes.h"

#include <numeric>

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;

//===----------------------------------------------------------------------===//
// Proofs
//===----------------------------------------------------------------------===//

/// Tries both operands of up to `depth` of the mins and maxes.
static bool prove(const Dim &slack, ArrayRef<Dim> assumptions, int depth) {
  if (slack.isNonNegative() || llvm::any_of(assumptions, [&](const Dim &known) {
        return known.isAtMost(slack);
      }))
    return true;
  for (const Dim::Term &term : slack.getTerms()) {
    const Atom *atom = term.atoms.size() == 1 ? term.atoms[0] : nullptr;
    if (!depth || !atom || (atom->kind != Atom::Min && atom->kind != Atom::Max))
      continue;
    auto holdsFor = [&](const Dim &operand) {
      return prove(slack + (operand - Dim(atom)) * term.coefficient,
                   assumptions, depth - 1);
    };
    return (atom->kind == Atom::Max) == (term.coefficient > 0)
               ? holdsFor(atom->lhs) || holdsFor(atom->rhs)
               : holdsFor(atom->lhs) && holdsFor(atom->rhs);
  }
  return false;
}

bool importer::follows(const Dim &slack, ArrayRef<Dim> assumptions) {
  if (std::optional<int64_t> constant = slack.getConstant())
    return *constant >= 0;
  return prove(slack, assumptions, /*depth=*/3);
}

static Dim simplifyAtom(const Atom *atom, ArrayRef<Dim> assumptions) {
  if (atom->kind == Atom::Symbol)
    return Dim(atom);
  Dim a = simplify(atom->lhs, assumptions),
      b = simplify(atom->rhs, assumptions);
  if (atom->kind == Atom::Min || atom->kind == Atom::Max)
    for (const auto &[low, high] : {std::pair(a, b), {b, a}})
      if (!(a.isConstant() && b.isConstant()) &&
          follows(high - low, assumptions))
        return atom->kind == Atom::Min ? low : high;
  return apply(atom->kind, a, b);
}

Dim importer::simplify(const Dim &dim, ArrayRef<Dim> assumptions) {
  Dim sum;
  for (const Dim::Term &term : dim.getTerms()) {
    Dim value = term.coefficient;
    for (const Atom *atom : term.atoms)
      value = value * simplifyAtom(atom, assumptions);
    sum = sum + value;
  }
  return sum;
}

//===----------------------------------------------------------------------===//
// Floats
//===----------------------------------------------------------------------===//

namespace {
/// A fraction with a positive denominator.
struct Number {
  Dim top, bottom = 1;
  /// Unless 0, the number is the float of this many bits that is nearest.
  int bits = 0;
};
using Result = std::optional<Number>;
} // namespace

static constexpr int f32Bits = 24;

static Dim getPowerOfTwo(int exponent) { return int64_t(1) << exponent; }

static Result toNumber(const Scalar &scalar) {
  if (const Dim *integer = std::get_if<Dim>(&scalar))
    return Number{*integer};
  for (int shift = 0; shift <= 32; ++shift) {
    double top = std::ldexp(std::get<double>(scalar), shift);
    if (top == std::floor(top) && std::abs(top) <= 1 << f32Bits)
      return Number{int64_t(top), getPowerOfTwo(shift)};
  }
  return std::nullopt;
}

/// Whether everyday sizes make the numerator too long for a float, as a factor
/// of 0.7 does.
static bool isLong(const Number &x) {
  return x.bottom != 1 && llvm::any_of(x.top.getTerms(), [&](auto &term) {
           return llvm::AbsoluteValue(term.coefficient) >> x.bits / 2;
         });
}

static void assumeWithin(Node &n, const Dim &x, const Dim &limit) {
  n.assumeAtMost(x, limit);
  n.assumeAtMost(-limit, x);
}

/// `x` as a float of type `element`.
static Number round(Node &n, Number x, Type element) {
  x.bits = int(llvm::cast<mlir::FloatType>(element).getFPMantissaWidth());
  if (isLong(x) || !llvm::isPowerOf2_64(x.bottom.getConstant().value_or(0)))
    return x;
  assumeWithin(n, x.top, getPowerOfTwo(x.bits));
  return {x.top, x.bottom};
}

/// Rounds up or down to an integer.
static Result toWhole(Node &n, const Number &x, bool up) {
  // Within half a unit in the last place of an integer, x has become it.
  Dim halfUnit;
  if (x.bits == f32Bits && isLong(x)) {
    int64_t bottom = x.bottom.getConstant().value_or(INT64_MAX), previous = 0;
    if (bottom > int64_t(1) << 36 || !x.top.isNonNegative())
      return std::nullopt;
    n.assumeAtMost(x.top, x.bottom * getPowerOfTwo(f32Bits - 1));
    for (int exponent = 0; exponent < f32Bits; ++exponent) {
      int64_t half = bottom >> (f32Bits + 1 - exponent);
      Dim isReached = min(floorDiv(x.top * 2, bottom << exponent), 1);
      halfUnit = halfUnit + isReached * (half - std::exchange(previous, half));
    }
  } else if (x.bits) {
    assumeWithin(n, x.top, getPowerOfTwo(x.bits) - 1);
  }
  return Number{up ? ceilDiv(x.top - halfUnit, x.bottom)
                   : floorDiv(x.top + halfUnit, x.bottom)};
}

static Result truncate(Node &n, const Number &x) {
  if (x.top.isNonNegative())
    return toWhole(n, x, /*up=*/false);
  n.takesShortcut(x.top);
  Result above = toWhole(n, {max(x.top, 0), x.bottom, x.bits}, /*up=*/false);
  Result below = toWhole(n, {max(-x.top, 0), x.bottom, x.bits}, /*up=*/false);
  return above && below ? Result({above->top - below->top}) : std::nullopt;
}

static Result convert(Node &n, const Number &x, Type element) {
  if (element.isInteger(1))
    return Number{isNonZero(x.top)};
  if (element.isInteger(32) && x.bottom == 1 && !x.top.isConstant())
    assumeWithin(n, x.top, INT32_MAX);
  if (element.isInteger(32) || element.isInteger(64))
    return x.bottom == 1 ? x : truncate(n, x);
  if (!element.isFloat())
    return std::nullopt;
  return !x.bits ? round(n, x, element) : element.isF64() ? x : Result();
}

/// Computes on exact operands, without rounding. Integers do not divide here.
static Result compute(Node &n, Fn fn, const Number &a, const Number &b) {
  int64_t shared = std::gcd(a.bottom.getConstant().value_or(1),
                            b.bottom.getConstant().value_or(1));
  Dim x = a.top * floorDiv(b.bottom, shared),
      y = b.top * floorDiv(a.bottom, shared),
      bottom = a.bottom * floorDiv(b.bottom, shared);
  switch (fn) {
    // clang-format off
  case Fn::Add: return Number{x + y, bottom};
  case Fn::Sub: return Number{x - y, bottom};
  case Fn::And:
  case Fn::Mul: return Number{a.top * b.top, a.bottom * b.bottom};
  case Fn::Min: return Number{min(x, y), bottom};
  case Fn::Or:
  case Fn::Max: return Number{max(x, y), bottom};
  case Fn::Neg: return Number{-x, bottom};
  case Fn::Abs: return Number{max(x, -x), bottom};
  case Fn::Not: return Number{1 - x};
  case Fn::Xor: return Number{isNonZero(x - y)};
  case Fn::Eq:  return Number{1 - isNonZero(x - y)};
  case Fn::Lt:  return Number{isLess(x, y)};
  case Fn::Le:  return Number{isLess(x, y + 1)};
  // clang-format on
  case Fn::Div:
    if (y.isAtMost(0))
      return y == 0 ? Result() : Number{-x, -y};
    n.assumeAtMost(1, y);
    return Number{x, y};
  case Fn::Round: {
    Dim isOddTie = 1 - isNonZero(floorMod(x * 2 - bottom, bottom * 4));
    return Number{floorDiv(x * 2 + bottom, bottom * 2) - isOddTie};
  }
  default:
    return std::nullopt;
  }
}

//===----------------------------------------------------------------------===//
// Ops
//===----------------------------------------------------------------------===//

namespace {
struct SizeEvaluator {
  Result at(Value value, Index index);
  Result visit(MapOp op, ArrayRef<Dim> index);
  Result visit(ConcatOp op, Index index);
  Result visit(TakeOp op, ArrayRef<Dim> index);
  Result visit(ReduceOp op, Index index);

  Node &n;
  /// A value is visited once for each path to it.
  int visitsLeft = 4096;
};
} // namespace

Result SizeEvaluator::visit(MapOp op, ArrayRef<Dim> index) {
  SmallVector<Number> in;
  for (Value input : op.getInputs()) {
    Result operand = at(input, getBroadcastIndex(input, index));
    if (!operand)
      return operand;
    in.push_back(*operand);
  }
  Fn fn = op.getFn();
  Type element = getElement(op);
  if (fn == Fn::Cast)
    return convert(n, in[0], element);
  if (fn == Fn::Floor || fn == Fn::Ceil)
    return toWhole(n, in[0], fn == Fn::Ceil);
  // A second rounding is not followed.
  if (llvm::any_of(in, [](const Number &x) { return x.bits; }))
    return std::nullopt;
  if (fn == Fn::Select)
    return Number{in[0].top * in[1].top * in[2].bottom +
                      (1 - in[0].top) * in[2].top * in[1].bottom,
                  in[1].bottom * in[2].bottom};
  if (!isFloat(op) && (fn == Fn::Div || fn == Fn::Rem)) {
    Value quotient = n.map(fn, {n.scalar(in[0].top, element), in[1].top});
    std::optional<Scalar> known = evaluate(quotient, {});
    return known ? toNumber(*known) : std::nullopt;
  }
  Result result = compute(n, fn, in[0], in.back());
  return result && !isBool(op) ? convert(n, *result, element) : result;
}

Result SizeEvaluator::visit(ConcatOp op, Index index) {
  Dim &position = index[op.getAxis()];
  for (Value input : op.getInputs()) {
    if (position.isIndexInto(getDim(input, op.getAxis())))
      return at(input, index);
    position = position - getDim(input, op.getAxis());
  }
  return std::nullopt;
}

Result SizeEvaluator::visit(TakeOp op, ArrayRef<Dim> index) {
  auto [source, indices] = splitIndex(op, index);
  Result position = at(op.getIndices(), indices);
  if (!position)
    return position;
  Dim extent = getDim(op.getInput(), op.getAxis());
  source[op.getAxis()] = position->top + extent * isLess(position->top, 0);
  return source[op.getAxis()].isIndexInto(extent) ? at(op.getInput(), source)
                                                  : std::nullopt;
}

Result SizeEvaluator::visit(ReduceOp op, Index index) {
  static constexpr Fn combiners[] = {Fn::Add, Fn::Add, Fn::Mul, Fn::Min,
                                     Fn::Max};
  if (isFloat(op) || op.getKind() == Reduction::Mean)
    return std::nullopt;
  Result total;
  for (int64_t i : llvm::seq(
           getDim(op.getInput(), op.getAxis()).getConstant().value_or(0))) {
    Result next = at(op.getInput(), withAxis(index, op.getAxis(), i));
    if (!next)
      return next;
    total =
        total ? compute(n, combiners[int(op.getKind())], *total, *next) : next;
  }
  return total;
}

Result SizeEvaluator::at(Value value, Index index) {
  mlir::Operation *op = value.getDefiningOp();
  if (!op || --visitsLeft < 0)
    return std::nullopt;
  if (std::optional<Scalar> known = evaluate(value, index))
    return toNumber(*known);
  if (isView(op))
    return at(op->getOperand(0), getSourceIndex(op, index));
  return llvm::TypeSwitch<mlir::Operation *, Result>(op)
      .Case<MapOp, ConcatOp, TakeOp, ReduceOp>(
          [&](auto known) { return visit(known, index); })
      .Case([&](WeightOp weight) -> Result {
        const HostTensor &data = getData(weight);
        int64_t i =
            linearize(index, getShape(value)).getConstant().value_or(-1);
        return 0 <= i && i < data.size() ? toNumber(data.getFloat(i))
                                         : std::nullopt;
      })
      .Default(Result());
}

std::optional<Shape> importer::evaluateSizes(Node &n, Value tensor) {
  Shape shape = getShape(tensor), sizes;
  int64_t count = product(shape).getConstant().value_or(INT64_MAX);
  if (count > smallTensorSize)
    return std::nullopt;
  for (int64_t i = 0; i < count; ++i) {
    Result size = SizeEvaluator{n}.at(tensor, delinearize(i, shape));
    if (!size)
      return std::nullopt;
    sizes.push_back(simplify(size->top, getAssumptions(n.model)));
  }
  return sizes;
}

void importer::assumeNoWrap(Node &n, Value tensor) {
  auto constant = tensor ? tensor.getDefiningOp<ConstantOp>() : nullptr;
  if (!constant || !getElement(tensor).isInteger(32))
    return;
  if (auto sizes = llvm::dyn_cast<DimsAttr>(constant.getValue()))
    for (const Dim &size : sizes.getValue())
      if (!size.isConstant())
        assumeWithin(n, size, INT32_MAX);
}

Value importer::choose(Node &n, const Dim &condition, Value a, Value b) {
  Shape shape = getShape(a);
  Value zero = n.scalar(Dim(0), getElement(a));
  for (auto [axis, size] : llvm::enumerate(shape)) {
    Dim other = getDim(b, int64_t(axis));
    a = n.pad(a, int64_t(axis), 0, max(size, other) - size, zero);
    b = n.pad(b, int64_t(axis), 0, max(size, other) - other, zero);
    size = other + (size - other) * condition;
  }
  Value holds = n.less(0, n.scalar(condition, n.builder.getI64Type()));
  Value result = n.select(holds, a, b);
  for (auto [axis, size] : llvm::enumerate(shape))
    result = n.slice(result, int64_t(axis), 0, size);
  return result;
}
