//===- Math.cpp - Functions that the CPU has polynomials for --------------===//

#include "Math.h"

using namespace mod;
using namespace mod::codegen;

namespace arith = mlir::arith;
namespace math = mlir::math;

/// The coefficients go from the highest power down.
static Val evaluate(Val x, ArrayRef<double> coefficients) {
  Val sum = x * coefficients[0] + coefficients[1];
  for (double coefficient : coefficients.drop_front(2))
    sum = sum * x + coefficient;
  return sum;
}

/// For x in [-127, 0].
static Val exp2InRange(Val x) {
  // Adding this leaves round(x) + 127 in the low bits, ready to be an exponent.
  constexpr double shifter = 0x1.8p23 + 127;
  Val shifted = x + shifter, fraction = x - (shifted - shifter);
  Val series = evaluate(fraction, {0.00132647271, 0.00967151286, 0.0555073375,
                                   0.240222421, 0.693146978, 1.0});
  Val bits = shifted.convert<arith::BitcastOp>(x.builder->getI32Type()) << 23;
  return series * bits.convert<arith::BitcastOp>(x.getElement());
}

Val cpu::exp2OfNegative(Val x) {
  return exp2InRange(select(x < -127, -127, x));
}

/// Within 4e-7, from a polynomial for the logarithm of 1 - erf.
static Val approximateErf(Val x) {
  Val size = x.apply<math::AbsFOp>();
  size = select(size > 4, 4, size);
  Val slope = evaluate(size, {0.000142042927, -0.00366427833, 0.0308961854,
                              -0.14969943, -0.918165471, -1.62792507});
  return (1.0 - exp2InRange(slope * size)).apply<math::CopySignOp>(x);
}

void cpu::expandMath(mlir::Operation *code) {
  code->walk([](math::ErfOp op) {
    if (op.getFastmath() != arith::FastMathFlags::afn)
      return;
    Emitter e(op.getLoc(), op);
    op.replaceAllUsesWith(approximateErf(e.wrap(op.getOperand())).value);
    op.erase();
  });
}
