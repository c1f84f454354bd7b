//===- SplitProjections.cpp - Unfusing query, key and value ---------------===//

#include "SplitProjections.h"

#include "mod/Dialect/NN/Builder.h"

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

namespace {
/// The columns that a slice keeps, once they are viewed as `outer` x `extent` x
/// `inner`.
struct Columns {
  Dim outer, extent, inner, start, size;

  Value take(Builder &b, Value x) const {
    int64_t last = getRank(x) - 1;
    x = b.reshapeAxes(x, last, last + 1, {outer, extent, inner});
    return b.reshapeAxes(b.slice(x, last + 1, start, size), last, last + 3,
                         outer * size * inner);
  }
};
} // namespace

/// Replaces `slice`, if it keeps some columns of `x . weights + bias`.
static void split(SliceOp slice) {
  // Follow the axis back through transposes and reshapes, as a stride.
  SmallVector<Operation *> views;
  Value source = slice.getInput();
  Dim extent = getDim(source, slice.getAxis());
  auto getStride = [](Value value, int64_t axis) {
    return product(ArrayRef(getShape(value)).drop_front(axis + 1));
  };
  auto findAxis = [&](Value value, const Dim &stride) {
    for (int64_t axis = 0; axis < getRank(value); ++axis)
      if (getDim(value, axis) == extent && getStride(value, axis) == stride)
        return axis;
    return int64_t(-1);
  };
  Dim stride = getStride(source, slice.getAxis());
  SmallVector<int64_t> axes;
  while (
      llvm::isa_and_present<ReshapeOp, TransposeOp>(source.getDefiningOp())) {
    views.push_back(source.getDefiningOp());
    axes.push_back(findAxis(source, stride));
    if (axes.back() < 0)
      return;
    source = views.back()->getOperand(0);
    if (auto transpose = llvm::dyn_cast<TransposeOp>(views.back()))
      stride = getStride(source, transpose.getPermutation()[axes.back()]);
  }

  Value bias;
  if (MapOp sum = getMap(source, Fn::Add)) {
    bool biasFirst = getRank(sum.getInputs()[0]) == 1;
    bias = sum.getInputs()[!biasFirst];
    source = sum.getInputs()[biasFirst];
  }
  auto matmul = source.getDefiningOp<MatMulOp>();
  if (!matmul || getRank(matmul.getRhs()) != 2 || slice.getStep() != 1 ||
      (bias && getShape(bias) != Shape{getDim(matmul, -1)}))
    return;
  std::optional<Dim> outer = getDim(matmul, -1).divideExactly(extent * stride);
  if (!outer)
    return;

  mlir::OpBuilder builder(slice);
  Builder b(builder, matmul.getLoc());
  Columns columns{*outer, extent, stride, slice.getStart().getValue()[0],
                  getDim(slice, slice.getAxis())};
  Value result = b.matmul(matmul.getLhs(), columns.take(b, matmul.getRhs()));
  if (bias)
    result = b.add(result, columns.take(b, bias));
  for (auto [view, axis] : llvm::reverse(llvm::zip(views, axes))) {
    Shape shape = getShape(view->getResult(0));
    shape[axis] = columns.size;
    auto transpose = llvm::dyn_cast<TransposeOp>(view);
    result = transpose ? b.transpose(result, transpose.getPermutation())
                       : b.reshape(result, shape);
  }
  slice.replaceAllUsesWith(result);
}

void mod::splitProjections(const TransformerBlock &block) {
  AttentionOp attention = block.attention;
  OpSet queries = getAncestors(attention.getQuery());
  OpSet values = getAncestors(attention.getValue());
  for (Operation *op : block.getOps()) {
    auto slice = llvm::dyn_cast<SliceOp>(op);
    Operation *source = slice ? slice.getInput().getDefiningOp() : nullptr;
    if (queries.contains(source) && values.contains(source))
      split(slice);
  }
}
