//===- Raise.cpp - Recognising decomposed ops -----------------------------===//

#include "Raise.h"

#include "mod/Dialect/NN/Model.h"
#include "mod/Dialect/NN/Passes.h"

namespace mod::nn {
#define GEN_PASS_DEF_RAISEPASS
#include "mod/Dialect/NN/Passes.h.inc"
} // namespace mod::nn

using namespace mod;
using namespace mod::nn;
using mlir::Value;

/// x * 1, x / 1, x + 0 and x - 0 are x.
static Value dropIdentity(Builder &, MapOp op) {
  Fn fn = op.getFn();
  if (!llvm::is_contained({Fn::Add, Fn::Sub, Fn::Mul, Fn::Div}, fn))
    return {};
  double identity = fn == Fn::Mul || fn == Fn::Div;
  bool commutes = fn == Fn::Add || fn == Fn::Mul;
  for (int side = 0; side <= int(commutes); ++side) {
    Value x = op.getInputs()[side];
    if (x.getType() == op.getType() &&
        getSplat(op.getInputs()[1 - side]) == identity)
      return x;
  }
  return {};
}

/// A float that is widened and narrowed again is unchanged.
static Value dropCastPair(Builder &, MapOp op) {
  MapOp inner =
      op.getFn() == Fn::Cast ? getMap(op.getInputs()[0], Fn::Cast) : MapOp();
  bool undoes = inner && getElement(inner).isF32() &&
                inner.getInputs()[0].getType() == op.getType() &&
                (getElement(op).isF16() || getElement(op).isBF16());
  return undoes ? inner.getInputs()[0] : Value();
}

namespace {
struct Raise final : ModelPass<nn::impl::RaisePassBase<Raise>> {
  void run(mlir::func::FuncOp model) override;
};
} // namespace

void Raise::run(mlir::func::FuncOp model) {
  removeRedundancy(model);
  rewriteEach(model, dropIdentity);
  rewriteEach(model, raiseNorm);
  rewriteEach(model, dropCastPair);
  rewriteEach(model, absorbAffine);
  rewriteEach(model, raiseActivation);
  rewriteEach(model, raiseRope);
  rewriteEach(model, widenRope);
  rewriteEach(model, dropUnhiding);
  rewriteEach(model, raiseAttention);
  rewriteEach(model, dropRepeatedHeads);
  rewriteEach(
      model, +[](Builder &b, TransposeOp op) {
        return b.transpose(op.getInput(), op.getPermutation());
      });
  rewriteEach(
      model, +[](Builder &b, ReshapeOp op) {
        return b.reshape(op.getInput(), getShape(op.getResult()));
      });
}
