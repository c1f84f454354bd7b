//===- Math.cpp - Functions of floats, without libdevice ------------------===//
//
// RoPE multiplies a power by a position and takes the sine, so an error in the
// last bit of either is magnified. Those functions work in f64.
//
//===----------------------------------------------------------------------===//

#include "Math.h"

#include <numbers>

using namespace mod;
using namespace mod::codegen;

namespace arith = mlir::arith;
namespace math = mlir::math;
namespace numbers = std::numbers;

static Val callIntrinsic(StringRef name, mlir::Type result, Val x) {
  mlir::ImplicitLocOpBuilder &b = *x.builder;
  return {&b, mlir::LLVM::CallIntrinsicOp::create(
                  b, result, b.getStringAttr(name), x.value)
                  .getResult(0)};
}

Val gpu::exp2(Val x) {
  if (!x.getLanes())
    return callIntrinsic("llvm.nvvm.ex2.approx.ftz.f32", x.getElement(), x);
  mlir::ImplicitLocOpBuilder &b = *x.builder;
  SmallVector<mlir::Value> lanes;
  for (int64_t i = 0; i < x.getLanes(); ++i)
    lanes.push_back(exp2({&b, mlir::vector::ExtractOp::create(b, x.value, i)}));
  return {&b,
          mlir::vector::FromElementsOp::create(b, x.value.getType(), lanes)};
}

Val gpu::roundToTf32(Val x) {
  return callIntrinsic("llvm.nvvm.f2tf32.rna", x.builder->getI32Type(), x);
}

static Val toDouble(Val x) {
  return x.convert<arith::ExtFOp>(x.builder->getF64Type());
}

static Val toFloat(Val x) {
  return x.convert<arith::TruncFOp>(x.builder->getF32Type());
}

static Val isWhole(Val x) { return equal(x.apply<math::FloorOp>(), x); }

/// The sum of coefficient(i) * x^i for i below `terms`.
static Val sumSeries(Val x, int terms, function_ref<double(int)> coefficient) {
  Val sum = x * coefficient(terms - 1) + coefficient(terms - 2);
  for (int i = terms - 3; i >= 0; --i)
    sum = sum * x + coefficient(i);
  return sum;
}

static double factorial(int n) { return n ? n * factorial(n - 1) : 1; }

/// sin(x + shift * pi), which is sin(r) or its negative for an |r| <= pi / 2.
static Val sine(Val x, double shift) {
  Val wide = toDouble(x);
  Val turns = (wide * numbers::inv_pi + shift).apply<math::RoundEvenOp>();
  Val r = toFloat(wide - (turns - shift) * numbers::pi);
  Val result = r * sumSeries(r * r, 7, [](int i) {
                 return (i % 2 ? -1 : 1) / factorial(2 * i + 1);
               });
  return select(isWhole(turns * 0.5), result, -result);
}

static constexpr int64_t fractionBits = 52, exponentBias = 1023;

/// For an f64 that is positive, normal and finite.
static Val log2OfDouble(Val x) {
  Val bits = x.convert<arith::BitcastOp>(x.builder->getI64Type());
  // x = m * 2^exponent, with m between sqrt(1/2) and sqrt(2).
  int64_t carry = llvm::bit_cast<int64_t>(1.0) -
                  llvm::bit_cast<int64_t>(numbers::sqrt2 / 2);
  Val exponent = ((bits + carry) >> fractionBits) - exponentBias;
  Val m = (bits - (exponent << fractionBits))
              .convert<arith::BitcastOp>(x.getElement());
  Val s = (m - 1.0) / (m + 1.0);
  Val series = sumSeries(
      s * s, 8, [](int i) { return 2 * numbers::log2e / (2 * i + 1); });
  return s * series + exponent.convert<arith::SIToFPOp>(x.getElement());
}

/// For an f64 that is not NaN; it need only be right within the range of f32.
static Val exp2OfDouble(Val x) {
  x = select(x > -200, select(x < 200, x, 200), -200);
  Val whole = x.apply<math::RoundEvenOp>();
  Val exponent = whole.convert<arith::FPToSIOp>(x.builder->getI64Type());
  Val scale = ((exponent + exponentBias) << fractionBits)
                  .convert<arith::BitcastOp>(x.getElement());
  return scale * sumSeries((x - whole) * numbers::ln2, 11,
                           [](int i) { return 1 / factorial(i); });
}

/// With the special cases of C's powf.
static Val power(Val x, Val y) {
  Val size = x.apply<math::AbsFOp>();
  Val logarithm =
      select(size < HUGE_VAL, log2OfDouble(toDouble(size)), HUGE_VAL);
  logarithm = select(equal(size, 0), -HUGE_VAL, logarithm);
  Val result = toFloat(exp2OfDouble(logarithm * toDouble(y)));
  result = select(equal(size, 1), 1, result);
  Val isOdd = isWhole(y) & invert(isWhole(y * 0.5));
  result = select(isOdd, result.apply<math::CopySignOp>(x), result);
  Val isComplex = (x < 0) & (size < HUGE_VAL) & invert(isWhole(y));
  result = select(equal(x, x) & equal(y, y) & invert(isComplex), result, NAN);
  return select(equal(y, 0) | equal(x, 1), 1, result);
}

/// C's fmodf, which f64 makes exact for quotients below 2^29.
static Val remainder(Val x, Val y) {
  Val dividend = toDouble(x), divisor = toDouble(y);
  Val times = (dividend / divisor).apply<math::TruncOp>();
  return select(equal(times, 0), x, toFloat(dividend - times * divisor));
}

/// Null for an op that stays as it is.
static Val expand(Emitter &e, mlir::Operation *op) {
  auto operand = [&](unsigned i) { return e.wrap(op->getOperand(i)); };
  if (llvm::isa<math::ExpOp>(op))
    return gpu::exp2(operand(0) * numbers::log2e);
  if (llvm::isa<math::SinOp, math::CosOp>(op))
    return sine(operand(0), llvm::isa<math::CosOp>(op) ? 0.5 : 0);
  if (llvm::isa<math::PowFOp>(op))
    return power(operand(0), operand(1));
  if (llvm::isa<arith::RemFOp>(op))
    return remainder(operand(0), operand(1));
  return {};
}

void gpu::expandMath(mlir::Operation *code) {
  Emitter e(code->getLoc(), code->getContext());
  code->walk([&](mlir::Operation *op) {
    e.setInsertionPoint(op);
    if (Val result = expand(e, op)) {
      op->getResult(0).replaceAllUsesWith(result);
      op->erase();
    }
  });
}
