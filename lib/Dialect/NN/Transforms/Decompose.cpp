//===- Decompose.cpp - Convolutions and RoPE as simpler ops ---------------===//

#include "mod/Dialect/NN/Builder.h"
#include "mod/Dialect/NN/Model.h"
#include "mod/Dialect/NN/Passes.h"

namespace mod::nn {
#define GEN_PASS_DEF_DECOMPOSEPASS
#include "mod/Dialect/NN/Passes.h.inc"
} // namespace mod::nn

using namespace mod;
using namespace mod::nn;
using mlir::Value;

static Value expandConv(Builder &b, ConvOp op) {
  Shape filter = getShape(op.getFilter()), result = getShape(op.getResult());
  int64_t spatial = int64_t(op.getStrides().size());
  Dim groups = op.getGroups(), features = floorDiv(filter[0], groups);
  Dim depth = product(ArrayRef(filter).drop_front());

  // N, G, C/G, then a pair of axes (which window, where in it) per spatial one.
  Value x = b.reshapeAxes(op.getInput(), 1, 2, {groups, filter[1]});
  SmallVector<int64_t> rows = {1, 0}, columns = {2};
  for (int64_t i = 0; i < spatial; ++i) {
    x = b.windows(x, 3 + 2 * i, filter[i + 2], op.getStrides()[i],
                  op.getDilations()[i]);
    rows.push_back(3 + 2 * i);
    columns.push_back(4 + 2 * i);
  }
  Dim places = product(ArrayRef(result).drop_front(2));
  x = b.transpose(x, llvm::to_vector(llvm::concat<int64_t>(rows, columns)));
  x = b.reshape(x, {groups, result[0] * places, depth});

  Value w = b.reshape(op.getFilter(), {groups, features, depth});
  w = b.swapAxes(groups == 1 ? b.squeeze(w, 0) : w, -1, -2);
  Value y = b.reshape(b.matmul(x, w), {groups, result[0], places, features});
  return b.reshape(b.transpose(y, {1, 0, 3, 2}), result);
}

void nn::decompose(mlir::func::FuncOp model) {
  rewriteEach<RopeOp>(model, expandRope);
  rewriteEach<ConvOp>(model, expandConv);
}

static Value skipDropout(Builder &, MapOp op) {
  Value x = op.getInputs()[0];
  return op.getFn() == Fn::Dropout && x.getType() == op.getType() ? x : Value();
}

namespace {
struct Decompose final : ModelPass<nn::impl::DecomposePassBase<Decompose>> {
  void run(mlir::func::FuncOp model) override {
    rewriteEach(model, skipDropout);
    decompose(model);
  }
};
} // namespace
