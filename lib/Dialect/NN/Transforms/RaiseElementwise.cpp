//===- RaiseElementwise.cpp - Norms, activations and RoPE -----------------===//
//
// Exporters order and group multiplications in every way, so these rules read
// a formula as a flat product.
//
//===----------------------------------------------------------------------===//

#include "Raise.h"

#include <numbers>

using namespace mod;
using namespace mod::nn;
using mlir::LogicalResult;
using mlir::Type;
using mlir::Value;

Value nn::skipCasts(Value value) {
  MapOp cast = getMap(value, Fn::Cast);
  return cast && isFloat(value) && isFloat(cast.getInputs()[0])
             ? skipCasts(cast.getInputs()[0])
             : value;
}

std::optional<std::pair<Value, double>> nn::matchWithSplat(Value value, Fn fn) {
  MapOp op = getMap(skipCasts(value), fn);
  for (int side = 0; op && side < 2; ++side) {
    Value tensor = op.getInputs()[side];
    std::optional<double> splat = getSplat(op.getInputs()[1 - side]);
    if (splat && tensor.getType() == op.getType())
      return {{tensor, *splat}};
  }
  return std::nullopt;
}

/// Equal, but for how precisely a constant of `value`'s type was written.
static bool isNear(double a, double b, Value value) {
  Type element = getElement(value);
  double tolerance = element.isBF16() ? 8e-3 : element.isF16() ? 1e-3 : 1e-6;
  return std::abs(a - b) <= tolerance * std::abs(b);
}

void Product::multiply(Value value, bool inverse, unsigned depth) {
  value = skipCasts(value);
  if (std::optional<double> splat = getSplat(value)) {
    coefficient *= inverse ? 1 / *splat : *splat;
    return;
  }
  auto op = depth < 6 ? value.getDefiningOp<MapOp>() : MapOp();
  if (op && (op.getFn() == Fn::Mul || op.getFn() == Fn::Div)) {
    multiply(op.getInputs()[0], inverse, depth + 1);
    multiply(op.getInputs()[1], inverse != (op.getFn() == Fn::Div), depth + 1);
    return;
  }
  if (op && op.getFn() == Fn::Pow) {
    double power = getSplat(op.getInputs()[1]).value_or(0);
    if (power == 2 || power == 3) {
      for (int i = 0; i < power; ++i)
        multiply(op.getInputs()[0], inverse, depth + 1);
      return;
    }
  }
  (inverse ? divisors : factors).push_back(value);
}

static bool areSame(ArrayRef<Value> some, ArrayRef<Value> unit,
                    unsigned times) {
  return some.size() == unit.size() * times && llvm::all_of(unit, [&](Value v) {
           return llvm::count(some, v) == llvm::count(unit, v) * times;
         });
}

bool Product::is(double scale, Value x, unsigned power) const {
  Product unit(x);
  return isNear(coefficient, scale * std::pow(unit.coefficient, power), x) &&
         areSame(factors, unit.factors, power) &&
         areSame(divisors, unit.divisors, power);
}

/// `value` as `fn(operand)`.
static Value getOperand(Value value, Fn fn) {
  MapOp op = getMap(skipCasts(value), fn);
  return op ? op.getInputs()[0] : Value();
}

/// `value` as `fn(operand) + 1`.
static Value getOperandOfOnePlus(Value value, Fn fn) {
  auto sum = matchWithSplat(value, Fn::Add);
  return sum && sum->second == 1 ? getOperand(sum->first, fn) : Value();
}

//===----------------------------------------------------------------------===//
// Activations
//===----------------------------------------------------------------------===//

/// Whether `u` is sqrt(2/pi) * (x + 0.044715 x^3), factored or not.
static bool isGeluCubic(Value u, Value x) {
  constexpr double cubic = 0.044715;
  const double scale = std::sqrt(2 / std::numbers::pi);
  Product whole(u);
  for (auto [i, factor] : llvm::enumerate(whole.factors)) {
    MapOp sum = getMap(factor, Fn::Add);
    Product rest = whole;
    rest.factors.erase(rest.factors.begin() + i);
    bool factored = rest.is(scale, x);
    if (!sum || !(factored || rest.is(scale, x, 0)))
      continue;
    Product a(sum.getInputs()[0]), b(sum.getInputs()[1]);
    unsigned low = factored ? 0 : 1;
    return (a.is(1, x, low) && b.is(cubic, x, low + 2)) ||
           (b.is(1, x, low) && a.is(cubic, x, low + 2));
  }
  return false;
}

LogicalResult nn::raiseActivation(MapOp op, Rewriter &rewriter) {
  if (op.getFn() != Fn::Mul || !isFloat(op))
    return rewriter.notifyMatchFailure(op, "not a product of floats");
  Product product(op);
  if (product.factors.size() != 2 || !product.divisors.empty())
    return rewriter.notifyMatchFailure(op, "not a product of two tensors");
  Builder b(rewriter, op.getLoc());

  for (int side = 0; side < 2; ++side) {
    Value x = product.factors[side], other = product.factors[1 - side];
    if (getShape(x) != getShape(op.getResult()))
      continue;
    if (Value u = getOperand(other, Fn::Sigmoid))
      if (product.coefficient == 1 && skipCasts(u) == x)
        return replace(rewriter, op, b.map(Fn::Silu, x));
    if (product.coefficient != 0.5)
      continue;
    if (Value u = getOperandOfOnePlus(other, Fn::Erf))
      if (Product(u).is(1 / std::numbers::sqrt2, x))
        return replace(rewriter, op, b.map(Fn::Gelu, x));
    if (Value u = getOperandOfOnePlus(other, Fn::Tanh); u && isGeluCubic(u, x))
      return replace(rewriter, op, b.map(Fn::GeluTanh, x));
  }
  return rewriter.notifyMatchFailure(op, "neither SiLU nor GELU");
}

//===----------------------------------------------------------------------===//
// Norms
//===----------------------------------------------------------------------===//

/// `value` as the mean of the last axis of an operand.
static Value getOperandOfMean(Value value) {
  auto mean = skipCasts(value).getDefiningOp<ReduceOp>();
  return mean && mean.getKind() == Reduction::Mean &&
                 mean.getAxis() == getRank(mean) - 1
             ? mean.getInput()
             : Value();
}

/// The `v` for which `op` is its operand `x` over sqrt(v).
static Value getVariance(MapOp op, Value x) {
  Value other = skipCasts(op.getInputs()[op.getInputs()[0] == x]);
  if (op.getFn() == Fn::Div)
    return op.getInputs()[0] == x ? getOperand(other, Fn::Sqrt) : Value();
  if (MapOp power = getMap(other, Fn::Pow))
    return getSplat(power.getInputs()[1]) == -0.5 ? power.getInputs()[0]
                                                  : Value();
  MapOp inverse = getMap(other, Fn::Div);
  return inverse && getSplat(inverse.getInputs()[0]) == 1
             ? getOperand(inverse.getInputs()[1], Fn::Sqrt)
             : Value();
}

LogicalResult nn::raiseNorm(MapOp op, Rewriter &rewriter) {
  if (op.getFn() != Fn::Mul && op.getFn() != Fn::Div)
    return rewriter.notifyMatchFailure(op, "not a product or a quotient");
  Builder b(rewriter, op.getLoc());

  for (Value centred : op.getInputs()) {
    Value variance = getVariance(op, centred);
    auto sum = variance ? matchWithSplat(variance, Fn::Add) : std::nullopt;
    Value squares = sum ? getOperandOfMean(sum->first) : Value();
    if (!squares || !Product(squares).is(1, centred, 2) ||
        getShape(squares) != getShape(centred) ||
        centred.getType() != op.getType())
      continue;
    Value x = skipCasts(centred);
    if (MapOp difference = getMap(x, Fn::Sub)) {
      Value minuend = skipCasts(difference.getInputs()[0]);
      Value averaged = getOperandOfMean(difference.getInputs()[1]);
      if (averaged && skipCasts(averaged) == minuend)
        return replace(rewriter, op,
                       b.norm(Norm::Layer, minuend, {}, {}, sum->second));
    }
    return replace(rewriter, op, b.norm(Norm::Rms, x, {}, {}, sum->second));
  }
  return rewriter.notifyMatchFailure(
      op, "no operand is divided by its own deviation");
}

LogicalResult nn::absorbAffine(MapOp op, Rewriter &rewriter) {
  bool scales = op.getFn() == Fn::Mul;
  if (!scales && op.getFn() != Fn::Add)
    return rewriter.notifyMatchFailure(op, "not a product or a sum");
  Builder b(rewriter, op.getLoc());

  for (int side = 0; side < 2; ++side) {
    auto norm = op.getInputs()[side].getDefiningOp<NormOp>();
    Value vector = op.getInputs()[1 - side];
    if (!norm || !norm->hasOneUse() || norm.getBias() ||
        (scales && norm.getScale()) ||
        getShape(vector) != Shape{getDim(norm, -1)})
      continue;
    Value scale = scales ? vector : norm.getScale();
    return replace(rewriter, op,
                   b.norm(norm.getKind(), norm.getInput(), scale,
                          scales ? Value() : vector,
                          norm.getEpsilon().convertToDouble()));
  }
  return rewriter.notifyMatchFailure(
      op, "no operand is a norm with room for the other");
}

//===----------------------------------------------------------------------===//
// RoPE
//===----------------------------------------------------------------------===//

static bool startsAt(SliceOp slice, int64_t axis, const Dim &start) {
  return slice && slice.getAxis() == axis && slice.getStep() == 1 &&
         slice.getStart().getValue()[0] == start;
}

/// `value` as `concat(-high, low)` of the halves of an operand.
static Value getOperandOfRotation(Value value) {
  auto concat = value.getDefiningOp<ConcatOp>();
  if (!concat || concat.getInputs().size() != 2 ||
      concat.getAxis() != getRank(value) - 1)
    return {};
  MapOp negation = getMap(concat.getInputs()[0], Fn::Neg);
  auto high =
      negation ? negation.getInputs()[0].getDefiningOp<SliceOp>() : SliceOp();
  auto low = concat.getInputs()[1].getDefiningOp<SliceOp>();

  bool matches = high && low && high.getInput() == low.getInput() &&
                 high.getType() == low.getType() &&
                 getDim(low, -1).isConstant() &&
                 low.getInput().getType() == value.getType() &&
                 startsAt(low, concat.getAxis(), 0) &&
                 startsAt(high, concat.getAxis(), getDim(low, -1));
  return matches ? low.getInput() : Value();
}

LogicalResult nn::raiseRope(MapOp op, Rewriter &rewriter) {
  if (op.getFn() != Fn::Add || !isFloat(op))
    return rewriter.notifyMatchFailure(op, "not a sum of floats");
  Builder b(rewriter, op.getLoc());

  for (int side = 0; side < 2; ++side) {
    MapOp straight = getMap(op.getInputs()[side], Fn::Mul);
    MapOp turned = getMap(op.getInputs()[1 - side], Fn::Mul);
    for (int i = 0; straight && turned && i < 2; ++i) {
      Value x = getOperandOfRotation(turned.getInputs()[i]);
      if (x && x.getType() == op.getType() &&
          llvm::is_contained(straight.getInputs(), x))
        return replace(
            rewriter, op,
            b.rope(x, straight.getInputs()[straight.getInputs()[0] == x],
                   turned.getInputs()[1 - i]));
    }
  }
  return rewriter.notifyMatchFailure(op, "no term turns the other's halves");
}

/// concat(x[:n], rope(x[n:])) turns the first n tokens by an angle of 0. Vision
/// models spare their class tokens so, which would look like mixing tokens.
LogicalResult nn::widenRope(ConcatOp op, Rewriter &rewriter) {
  int64_t axis = op.getAxis();
  auto rope = op.getInputs().back().getDefiningOp<RopeOp>();
  if (!rope || op.getInputs().size() != 2 || axis == getRank(op) - 1)
    return rewriter.notifyMatchFailure(
        op, "it does not put tokens ahead of turned ones");
  auto head = op.getInputs()[0].getDefiningOp<SliceOp>(),
       tail = rope.getInput().getDefiningOp<SliceOp>();
  if (!startsAt(head, axis, 0) || !startsAt(tail, axis, getDim(head, axis)) ||
      head.getInput() != tail.getInput() ||
      head.getInput().getType() != op.getType())
    return rewriter.notifyMatchFailure(op,
                                       "its parts are not those of one tensor");
  Builder b(rewriter, op.getLoc());

  auto widen = [&](Value table, double fill) {
    table = b.raiseRank(table, getRank(op));
    table =
        b.broadcast(table, withAxis(getShape(table), axis, getDim(tail, axis)));
    return b.pad(table, axis, getDim(head, axis), 0,
                 b.scalar(fill, getElement(op)));
  };
  Value cos = widen(rope.getCos(), 1);
  return replace(rewriter, op,
                 b.rope(head.getInput(), cos, widen(rope.getSin(), 0)));
}
