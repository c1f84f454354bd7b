//===- MapRules.cpp - Derivatives of elementwise functions ----------------===//

#include "Backward.h"

#include <numbers>

using namespace mod;
using namespace mod::nn;
using autodiff::Backward;
using mlir::Value;

/// The slope of x * sigmoid(u), where u has the slope `slope`.
static Value getGatedSlope(Builder &b, Value x, Value u, const Operand &slope) {
  Value gate = b.map(Fn::Sigmoid, u);
  return b.mul(gate, b.add(b.mul(b.mul(x, slope), b.sub(1.0, gate)), 1.0));
}

static Value getGaussian(Builder &b, Value x, double height, double decay) {
  return b.mul(b.map(Fn::Exp, b.mul(b.mul(x, -decay), x)), height);
}

static Value getGeluSlope(Builder &b, Value x) {
  using namespace std::numbers;
  Value below = b.add(b.mul(b.map(Fn::Erf, b.mul(x, 1 / sqrt2)), 0.5), 0.5);
  return b.add(below, b.mul(x, getGaussian(b, x, inv_sqrtpi / sqrt2, 0.5)));
}

static Value getGeluTanhSlope(Builder &b, Value x) {
  const double linear = 2 * std::sqrt(2 / std::numbers::pi),
               cubic = 0.044715 * linear;
  Value square = b.mul(x, x);
  Value u = b.mul(b.add(b.mul(square, cubic), linear), x);
  return getGatedSlope(b, x, u, b.add(b.mul(square, 3 * cubic), linear));
}

/// A tie shares the gradient equally, as in PyTorch.
static Value chooseIfLess(Builder &b, Value x, Value y, Value g) {
  Value tied = b.select(b.equal(x, y), b.mul(g, 0.5), 0.0);
  return b.select(b.less(x, y), g, tied);
}

static Value pullBackPower(Builder &b, MapOp op, unsigned side, Value g) {
  Value x = op.getInputs()[0], y = op.getInputs()[1];
  if (side == 1)
    return b.mul(g,
                 b.select(b.equal(x, 0.0), 0.0, b.mul(op, b.map(Fn::Log, x))));
  std::optional<double> known = getSplat(y);
  Value lower =
      b.map(Fn::Pow, {x, known ? Operand(*known - 1) : b.sub(y, 1.0)});
  return b.mul(g, b.select(b.equal(y, 0.0), 0.0, b.mul(y, lower)));
}

/// The share of `g` for operand `side`, in the shape of the result.
static Value pullBack(Builder &b, MapOp op, unsigned side, Value g) {
  Value x = op.getInputs()[side], result = op.getResult();
  Value other = op.getInputs()[side == 0 ? op.getInputs().size() - 1 : 0];
  switch (op.getFn()) {
    // clang-format off
  case Fn::Add:
  case Fn::Cast:
  case Fn::Dropout:  return g;
  case Fn::Sub:      return side == 0 ? g : b.map(Fn::Neg, g);
  case Fn::Neg:      return b.map(Fn::Neg, g);
  case Fn::Mul:      return b.mul(g, other);
  case Fn::Div:      return side == 0 ? b.div(g, other) : b.div(b.mul(g, result), b.map(Fn::Neg, x));
  case Fn::Min:      return chooseIfLess(b, x, other, g);
  case Fn::Max:      return chooseIfLess(b, other, x, g);
  case Fn::Pow:      return pullBackPower(b, op, side, g);
  case Fn::Select:   return side == 1 ? b.select(other, g, 0.0) : b.select(other, 0.0, g);
  case Fn::Abs:      return b.select(b.less(x, 0.0), b.map(Fn::Neg, g), b.select(b.equal(x, 0.0), 0.0, g));
  case Fn::Floor:
  case Fn::Ceil:
  case Fn::Round:    return b.zerosLike(g);
  case Fn::Sqrt:     return b.div(b.mul(g, 0.5), result);
  case Fn::Exp:      return b.mul(g, result);
  case Fn::Log:      return b.div(g, x);
  case Fn::Sin:      return b.mul(g, b.map(Fn::Cos, x));
  case Fn::Cos:      return b.mul(g, b.map(Fn::Neg, b.map(Fn::Sin, x)));
  case Fn::Tanh:     return b.mul(g, b.sub(1.0, b.mul(result, result)));
  case Fn::Erf:      return b.mul(g, getGaussian(b, x, 2 * std::numbers::inv_sqrtpi, 1));
  case Fn::Sigmoid:  return b.mul(g, b.mul(result, b.sub(1.0, result)));
  case Fn::Relu:     return b.select(b.less(0.0, result), g, 0.0);
  case Fn::Gelu:     return b.mul(g, getGeluSlope(b, x));
  case Fn::GeluTanh: return b.mul(g, getGeluTanhSlope(b, x));
  case Fn::Silu:     return b.mul(g, getGatedSlope(b, x, x, 1.0));
  default:           fail("there is no rule for ", stringifyFn(op.getFn()));
    // clang-format on
  }
}

void autodiff::pullBackMap(Backward &b, MapOp op, Value gradient) {
  for (mlir::OpOperand &use : op->getOpOperands())
    b.give(use.get(),
           [&] { return pullBack(b, op, use.getOperandNumber(), gradient); });
}
