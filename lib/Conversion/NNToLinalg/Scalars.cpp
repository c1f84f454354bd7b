//===- Scalars.cpp - nn.map in arith and math -----------------------------===//

#include "Lowering.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

using namespace mlir;
using namespace mod;
using namespace mod::nn;

Type nn::getSignless(Type element) {
  return element.isUnsignedInteger()
             ? IntegerType::get(element.getContext(),
                                element.getIntOrFloatBitWidth())
             : element;
}

Type nn::getWorkingType(Type element) {
  if (element.isF16() || element.isBF16())
    return Float32Type::get(element.getContext());
  return element.isUnsignedInteger()
             ? IntegerType::get(element.getContext(), 32)
             : element;
}

Value nn::castElement(LinalgBuilder &b, Value x, Type from, Type to) {
  if (from == to)
    return x;
  if (to.isInteger(1))
    return b.invert(b.equal(x, b.number(x.getType(), 0)));
  if (from.isFloat() && to.isFloat())
    return b.convertFloat(b.convertFloat(x, getWorkingType(from)), to);

  bool isUnsigned = from.isUnsignedInteger() || from.isInteger(1);
  if (to.isFloat() && isUnsigned)
    return arith::UIToFPOp::create(b, to, x);
  if (to.isFloat())
    return arith::SIToFPOp::create(b, to, x);
  if (from.isFloat()) {
    // Out of range, the conversion would be poison.
    x = b.convertFloat(x, getWorkingType(from));
    Value fits =
        b.less(math::AbsFOp::create(b, x), b.number(x.getType(), 0x1p63));
    x = arith::FPToSIOp::create(b, b.getI64Type(),
                                b.select(fits, x, b.number(x.getType(), 0)));
  }
  return convertScalarToDtype(b, b.getLoc(), x, getSignless(to), isUnsigned);
}

/// Truncating division. It gives 0 for a divisor of 0, and traps on nothing.
static Value divideIntegers(LinalgBuilder &b, Value x, Value y) {
  auto number = [&](double value) { return b.number(x.getType(), value); };
  Value isSpecial = b.either(b.equal(y, number(0)), b.equal(y, number(-1)));
  return b.select(isSpecial, b.mul(x, y),
                  b.div(x, b.select(isSpecial, number(1), y)));
}

static Value applyFn(LinalgBuilder &b, Fn fn, Value x, Value y) {
  bool isFloat = x.getType().isFloat();
  auto number = [&](double value) { return b.number(x.getType(), value); };
  // x * (1 + odd) / 2
  auto gate = [&](Value odd) {
    return b.mul(b.mul(x, number(0.5)), b.add(odd, number(1)));
  };
  switch (fn) {
    // clang-format off
  case Fn::Add:     return b.add(x, y);
  case Fn::Sub:     return b.sub(x, y);
  case Fn::Mul:     return b.mul(x, y);
  case Fn::Div:     return isFloat ? b.div(x, y) : divideIntegers(b, x, y);
  case Fn::Min:     return b.min(x, y);
  case Fn::Max:     return b.max(x, y);
  case Fn::Pow:     return math::PowFOp::create(b, x, y);
  case Fn::Eq:      return b.equal(x, y);
  case Fn::Lt:      return b.less(x, y);
  case Fn::Le:      return b.atMost(x, y);
  case Fn::And:     return b.both(x, y);
  case Fn::Or:      return b.either(x, y);
  case Fn::Xor:     return arith::XOrIOp::create(b, x, y);
  case Fn::Not:     return b.invert(x);
  case Fn::Neg:     return isFloat ? arith::NegFOp::create(b, x) : b.sub(number(0), x);
  case Fn::Abs:     return isFloat ? math::AbsFOp::create(b, x) : b.max(x, b.sub(number(0), x));
  case Fn::IsNan:   return b.invert(b.equal(x, x));
  case Fn::Floor:   return math::FloorOp::create(b, x);
  case Fn::Ceil:    return math::CeilOp::create(b, x);
  case Fn::Round:   return math::RoundEvenOp::create(b, x);
  case Fn::Sqrt:    return math::SqrtOp::create(b, x);
  case Fn::Exp:     return math::ExpOp::create(b, x);
  case Fn::Log:     return math::LogOp::create(b, x);
  case Fn::Sin:     return math::SinOp::create(b, x);
  case Fn::Cos:     return math::CosOp::create(b, x);
  case Fn::Tanh:    return math::TanhOp::create(b, x);
  case Fn::Erf:     return math::ErfOp::create(b, x);
  case Fn::Relu:    return b.max(x, number(0));
  case Fn::Silu:    return b.mul(x, applyFn(b, Fn::Sigmoid, x, x));
  case Fn::Gelu:    return gate(math::ErfOp::create(b, b.div(x, number(std::numbers::sqrt2))));
    // clang-format on
  case Fn::GeluTanh: {
    Value cubic = b.add(x, b.mul(number(0.044715), b.mul(x, b.mul(x, x))));
    return gate(math::TanhOp::create(
        b, b.mul(number(std::sqrt(2 / std::numbers::pi)), cubic)));
  }
  case Fn::Sigmoid: {
    Value odds = math::ExpOp::create(b, arith::NegFOp::create(b, x));
    return b.div(number(1), b.add(number(1), odds));
  }
  case Fn::Rem:
    if (isFloat)
      return arith::RemFOp::create(b, x, y);
    return b.select(b.equal(y, number(0)), y,
                    b.sub(x, b.mul(divideIntegers(b, x, y), y)));
  case Fn::StopGradient:
  case Fn::Dropout:
    return x;
  case Fn::Select:
  case Fn::Cast:
  case Fn::DropoutFactor:
    break;
  }
  llvm_unreachable("not a function of numbers of one type");
}

Value nn::applyMap(LinalgBuilder &b, MapOp op, ValueRange operands) {
  Type from = getElement(op.getInputs()[0]), to = getElement(op);
  if (op.getFn() == Fn::Select)
    return b.select(operands[0], operands[1], operands[2]);
  if (op.getFn() == Fn::Cast)
    return castElement(b, operands[0], from, to);
  auto wide = llvm::map_to_vector(operands, [&](Value x) {
    return castElement(b, x, from, getWorkingType(from));
  });
  Value result = applyFn(b, op.getFn(), wide.front(), wide.back());
  return castElement(b, result, result.getType(), to);
}
