//===- Channels.cpp - The heads and columns that can be removed -----------===//

#include "Channels.h"

#include "../Decoding/DropCache.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mod/Dialect/NN/WeightView.h"

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

bool mod::isFloatWeight(Value value) {
  return WeightView::matches(value) &&
         llvm::none_of(getAncestors(value), llvm::IsaPred<DequantizeOp>);
}

static MatMulOp asProjection(Operation *op) {
  auto product = llvm::dyn_cast<MatMulOp>(op);
  return product && getRank(product.getRhs()) == 2 &&
                 isFloatWeight(product.getRhs())
             ? product
             : MatMulOp();
}

static int64_t getDepth(MatMulOp projection) {
  return projection.getRhs().getType().getDimSize(0);
}

/// The product that alone reads the attention's heads, side by side.
static MatMulOp findHeadProjection(AttentionOp attention) {
  Value heads = attention;
  SmallVector<int64_t> axes = {0, 1, 2, 3};
  while (heads.hasOneUse() && isPassive(*heads.user_begin())) {
    heads = heads.user_begin()->getResult(0);
    auto transpose = heads.getDefiningOp<TransposeOp>();
    if (transpose && !axes.empty())
      mlir::applyPermutationToVector(axes, transpose.getPermutation());
    else if (transpose || !llvm::is_sorted(axes))
      return {};
    else if (heads.getDefiningOp<ReshapeOp>())
      axes.clear();
  }
  MatMulOp product =
      heads.hasOneUse() ? asProjection(*heads.user_begin()) : MatMulOp();
  return product && getDim(heads, -1) ==
                        getDim(attention, 2) * getDim(attention, 3)
             ? product
             : MatMulOp();
}

/// Whether `hidden` is an elementwise function of projections' columns. The
/// block's `ops` are those that depend on its input.
static bool isHiddenLayer(Value hidden, const OpSet &ops) {
  ValueSet parts;
  parts.insert(hidden);
  for (size_t next = 0; next < parts.size(); ++next) {
    Operation *op = parts[next].getDefiningOp();
    if (!op || asProjection(op))
      continue;
    if (!llvm::isa<MapOp, ReshapeOp, SliceOp>(op))
      return false;
    for (Value operand : op->getOperands())
      if (ops.contains(operand.getDefiningOp()))
        parts.insert(operand);
  }
  return ops.contains(hidden.getDefiningOp());
}

/// An adapter looks like a narrow MLP, so the widest is taken.
static MatMulOp findColumnProjection(const OpSet &ops) {
  MatMulOp widest;
  for (Operation *op : ops)
    if (MatMulOp product = asProjection(op);
        product && isHiddenLayer(product.getLhs(), ops) &&
        (!widest || getDepth(product) >= getDepth(widest)))
      widest = product;
  return widest;
}

SmallVector<Channels, 2> mod::findChannels(const TransformerBlock &block) {
  AttentionOp attention = block.attention;
  auto model = attention->getParentOfType<mlir::func::FuncOp>();
  std::optional<int64_t> groups = getDim(attention.getKey(), 2).getConstant();
  SmallVector<Channels, 2> found;
  if (MatMulOp heads = findHeadProjection(attention);
      heads && groups && findCachePorts(model).outputs.none())
    found.push_back({RoutedUnit::Attention, heads, *groups});
  if (MatMulOp columns = findColumnProjection(block.getOps()))
    found.push_back({RoutedUnit::Mlp, columns, getDepth(columns)});
  return found;
}
