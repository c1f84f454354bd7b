//===- Decompose.cpp - Convolutions and RoPE as simpler ops ---------------===//

#include "mod/Dialect/NN/Formulas.h"
#include "mod/Dialect/NN/Model.h"
#include "mod/Dialect/NN/Passes.h"

namespace mod::nn {
#define GEN_PASS_DEF_DECOMPOSEPASS
#include "mod/Dialect/NN/Passes.h.inc"
} // namespace mod::nn

using namespace mod;
using namespace mod::nn;
using mlir::Value;

static Value skipDropout(Builder &, MapOp op) {
  Value x = op.getInputs()[0];
  return op.getFn() == Fn::Dropout && x.getType() == op.getType() ? x : Value();
}

namespace {
struct Decompose final
    : EntryPass<ModelPass<nn::impl::DecomposePassBase<Decompose>>> {
  void run(mlir::func::FuncOp model) override {
    rewriteEach(model, skipDropout);
    decompose(model);
  }
};
} // namespace
