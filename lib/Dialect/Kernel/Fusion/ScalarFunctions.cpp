//===- ScalarFunctions.cpp - nn.map on scalars ----------------------------===//

#include "ScalarFunctions.h"

#include "mod/Dialect/Kernel/KernelOps.h"
#include "mod/Dialect/NN/Evaluate.h"

#include <numbers>

using namespace mod;
using namespace mod::kernel;
using nn::Fn;
namespace arith = mlir::arith;
namespace math = mlir::math;

Val kernel::castScalar(Val x, mlir::Type element) {
  mlir::Type scalar = getScalarType(element);
  if (x.getElement().isInteger(1))
    return element.isInteger(1)
               ? x
               : select(x, makeConstant(*x.builder, scalar, 1), 0);
  if (element.isInteger(1))
    return invert(equal(x, 0));
  if (element.isFloat() && !x.isFloat())
    return x.convert<arith::SIToFPOp>(scalar);
  if (element.isFloat())
    return x.getElement() == scalar ? x
           : scalar.isF64()         ? x.convert<arith::ExtFOp>(scalar)
                                    : x.convert<arith::TruncFOp>(scalar);
  // Out of range, the conversion would be poison, and might become an index.
  if (x.isFloat())
    x = select(x.apply<math::AbsFOp>() < 0x1p63, x, 0)
            .convert<arith::FPToSIOp>(scalar);
  if (element == scalar)
    return x;
  return element.isUnsignedInteger()
             ? x & 0xff
             : x.convert<arith::TruncIOp>(element).convert<arith::ExtSIOp>(
                   scalar);
}

Val kernel::roundTo(Val x, mlir::Type element) {
  mlir::Type f32 = x.getElement();
  if (element.isF16())
    return x.convert<arith::TruncFOp>(element).convert<arith::ExtFOp>(f32);
  if (!element.isBF16())
    return x;
  Val bits = x.convert<arith::BitcastOp>(x.builder->getI32Type());
  bits = (bits + 0x7fff + ((bits >> 16) & 1)) & -0x10000;
  return select(equal(x, x), bits.convert<arith::BitcastOp>(f32), x);
}

/// Upstream approximates erf only for f32. This series has no negative term.
static Val getErf(Val x) {
  if (x.getElement().isF32())
    return x.apply<math::ErfOp>();
  constexpr int terms = 110;
  x = select(x > 6, 6, select(x < -6, -6, x));
  Val square = x * x, sum = square * (2.0 / (2 * terms + 1)) + 1.0;
  for (int n = terms - 1; n > 0; --n)
    sum = square * (2.0 / (2 * n + 1)) * sum + 1.0;
  return x * (2 * std::numbers::inv_sqrtpi) * sum *
         (-square).apply<math::ExpOp>();
}

/// Its erf need only be accurate beside 1.
static Val getGelu(Val x) {
  Val erf = getErf(x * (1 / std::numbers::sqrt2));
  if (auto op = erf.value.getDefiningOp<math::ErfOp>())
    op.setFastmath(arith::FastMathFlags::afn);
  return (erf * 0.5 + 0.5) * x;
}

/// Truncating division, which traps on nothing.
static Val divideIntegers(Val a, Val b) {
  Val isSpecial = equal(b, 0) | equal(b, -1);
  return select(isSpecial, a * b,
                a.apply<arith::DivSIOp>(select(isSpecial, 1, b)));
}

static Val raise(Val x, Val exponent, std::optional<double> known) {
  if (known == 1 || known == 2 || known == 3)
    return known == 1 ? x : x * raise(x, exponent, *known - 1);
  if (known == 0.5)
    return x.apply<math::SqrtOp>();
  if (known == -0.5 || known == -1 || known == -2)
    return 1.0 / raise(x, exponent, -*known);
  return x.apply<math::PowFOp>(exponent);
}

/// x / (1 + exp(-u)), whose division need be no more exact than its exp.
static Val gate(Term x, Val u) {
  Val result = x / ((-u).apply<math::ExpOp>() + 1.0);
  if (auto division = result.value.getDefiningOp<arith::DivFOp>())
    division.setFastmath(arith::FastMathFlags::afn);
  return result;
}

/// Neighbours share the costly half of the hash, which mixes the seed. The rest
/// is in 32 bits, which vectors and GPUs multiply quickly.
static Val getDropoutFactor(Val seed, Val counter, Val ratio) {
  mlir::Type i32 = seed.builder->getI32Type();
  auto low = [&](Val word) { return word.convert<arith::TruncIOp>(i32); };
  Val key = seed + 1;
  for (int round = 0; round < 3; ++round)
    key = (key ^ (key >> 31)) * 0x5851f42d4c957f2d;
  Val bits = low(counter) + low(key);
  bits = (bits ^ (bits >> 16)) * 0x2c1b3c6d;
  bits =
      (bits ^ (bits >> 15) ^ low((key >> 32) + (counter >> 32))) * 0x297a2d39;
  bits = (bits ^ (bits >> 15)) * 0x2c1b3c6d;
  ratio = select(seed < 0, 0, ratio);
  Val draw = (bits >> 8).convert<arith::SIToFPOp>(ratio.getElement());
  return select(draw < ratio * 0x1p24, 0, 1.0 / (1.0 - ratio));
}

Val kernel::applyFunction(nn::MapOp op, ArrayRef<Val> operands) {
  Val a = operands[0], b = operands.size() > 1 ? operands[1] : Val();
  // 0.5 * (1 + tanh(u)) is sigmoid(2u).
  const double twiceTanhScale = 2 * std::sqrt(2 / std::numbers::pi);
  switch (op.getFn()) {
    // clang-format off
  case Fn::Add:      return a + b;
  case Fn::Sub:      return a - b;
  case Fn::Mul:      return a * b;
  case Fn::Div:      return a.isFloat() ? a / b : divideIntegers(a, b);
  case Fn::Rem:      return a.isFloat() ? a % b : select(equal(b, 0), 0, a - divideIntegers(a, b) * b);
  case Fn::Min:      return minimum(a, b);
  case Fn::Max:      return maximum(a, b);
  case Fn::Pow:      return raise(a, b, nn::getSplat(op.getInputs()[1]));
  case Fn::Eq:       return equal(a, b);
  case Fn::Lt:       return a < b;
  case Fn::Le:       return a <= b;
  case Fn::And:      return a & b;
  case Fn::Or:       return a | b;
  case Fn::Xor:      return a ^ b;
  case Fn::Not:      return invert(a);
  case Fn::Select:   return select(a, b, operands[2]);
  case Fn::Cast:     return castScalar(a, nn::getElement(op));
  case Fn::Neg:      return -a;
  case Fn::Abs:      return a.isFloat() ? a.apply<math::AbsFOp>() : maximum(a, -a);
  case Fn::IsNan:    return invert(equal(a, a));
  case Fn::Floor:    return a.apply<math::FloorOp>();
  case Fn::Ceil:     return a.apply<math::CeilOp>();
  case Fn::Round:    return a.apply<math::RoundEvenOp>();
  case Fn::Sqrt:     return a.apply<math::SqrtOp>();
  case Fn::Exp:      return a.apply<math::ExpOp>();
  case Fn::Log:      return a.apply<math::LogOp>();
  case Fn::Sin:      return a.apply<math::SinOp>();
  case Fn::Cos:      return a.apply<math::CosOp>();
  case Fn::Tanh:     return a.apply<math::TanhOp>();
  case Fn::Erf:      return getErf(a);
  case Fn::Sigmoid:  return gate(1.0, a);
  case Fn::Silu:     return gate(a, a);
  case Fn::Relu:     return select(a < 0, 0, a);
  case Fn::GeluTanh: return gate(a, (a * a * (0.044715 * twiceTanhScale) + twiceTanhScale) * a);
  case Fn::Gelu:     return getGelu(a);
  case Fn::StopGradient:
  case Fn::Dropout:  return a;
  case Fn::DropoutFactor: return getDropoutFactor(a, b, operands[2]);
    // clang-format on
  }
  llvm_unreachable("covered switch");
}
