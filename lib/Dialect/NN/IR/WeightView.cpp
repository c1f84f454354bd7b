//===- WeightView.cpp - A weight seen through layout ops ------------------===//

#include "mod/Dialect/NN/WeightView.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mod/Dialect/NN/Model.h"

using namespace mlir;
using namespace mod;
using namespace mod::nn;

bool WeightView::matches(Value value) {
  Operation *op = value.getDefiningOp();
  if (!op || !cast<ShapedType>(value.getType()).hasStaticShape())
    return false;
  if (auto slice = dyn_cast<SliceOp>(op))
    return slice.getStart().getValue()[0].isConstant() &&
           matches(slice.getInput());
  if (isa<ReshapeOp, TransposeOp>(op) || getMap(value, Fn::Cast))
    return matches(op->getOperand(0)) &&
           getElement(value).getIntOrFloatBitWidth() >=
               getElement(op->getOperand(0)).getIntOrFloatBitWidth() &&
           isFloat(value);
  if (isa<DequantizeOp>(op))
    return llvm::all_of(op->getOperands(), [](Value part) {
      return part.getDefiningOp<WeightOp>();
    });
  return isa<WeightOp>(op) && isFloat(value);
}

WeightView::WeightView(Value value) {
  Operation *op = value.getDefiningOp();
  ArrayRef<int64_t> resultShape = cast<ShapedType>(value.getType()).getShape();
  if (isa<WeightOp, DequantizeOp>(op)) {
    quantized = dyn_cast<DequantizeOp>(op);
    weight = (quantized ? op->getOperand(0) : value).getDefiningOp<WeightOp>();
    strides = computeStrides(resultShape);
  } else {
    *this = WeightView(op->getOperand(0));
    if (auto transpose = dyn_cast<TransposeOp>(op))
      applyPermutationToVector(strides, transpose.getPermutation());
    if (auto slice = dyn_cast<SliceOp>(op)) {
      int64_t &stride = strides[slice.getAxis()];
      offset += *slice.getStart().getValue()[0].getConstant() * stride;
      stride *= slice.getStep();
    }
    if (isa<ReshapeOp>(op))
      reshape(resultShape);
  }
  shape.assign(resultShape.begin(), resultShape.end());
}

Matrix WeightView::getMatrix(int64_t rowStride, int64_t columnStride) const {
  Matrix matrix{
      copy ? *copy : getData(weight), {}, offset, rowStride, columnStride};
  if (DequantizeOp op = quantized)
    matrix.quantization = {getData(op.getScales().getDefiningOp<WeightOp>()),
                           getData(op.getZeros().getDefiningOp<WeightOp>()),
                           op.getBits(), op.getBlock()[0], op.getBlock()[1]};
  return matrix;
}

Matrix WeightView::getMatrix() const {
  return getMatrix(strides.end()[-2], strides.back());
}

int64_t WeightView::countRowsPerScale() const {
  DequantizeOp op = quantized;
  if (!op)
    return 1;
  // A column must run along an axis of the weight, and the next one lie beside
  // it.
  int64_t width = op.getType().getDimSize(1), rows = shape.end()[-2];
  bool isTransposed = strides.end()[-2] == 1;
  if (strides.end()[-1 - !isTransposed] != width ||
      strides.end()[-1 - isTransposed] != 1)
    return 1;
  int64_t block = op.getBlock()[isTransposed];
  int64_t first = (isTransposed ? offset % width : offset / width) % block;
  return first + rows <= block ? rows : first ? 1 : block;
}

/// Each run of axes that lie end to end in memory can be cut anew.
bool WeightView::reshapeInPlace(ArrayRef<int64_t> newShape) {
  SmallVector<int64_t> newStrides(newShape.size());
  int64_t axis = std::ssize(shape), left = 1, stride = 1;
  for (auto [extent, own] : llvm::reverse(llvm::zip(newShape, newStrides))) {
    while (extent == 0 || left % extent) {
      --axis;
      if (axis < 0 ||
          (left != 1 && shape[axis] != 1 && strides[axis] != stride * left))
        return false;
      stride = left == 1 ? strides[axis] : stride;
      left *= shape[axis];
    }
    own = stride;
    stride *= extent;
    left /= extent;
  }
  strides = newStrides;
  return true;
}

void WeightView::reshape(ArrayRef<int64_t> newShape) {
  if (reshapeInPlace(newShape))
    return;
  Matrix all = getMatrix(0, 1);
  std::vector<float> elements;
  for (int64_t i = 0, count = computeProduct(shape); i < count; ++i) {
    int64_t source = 0, rest = i;
    for (auto [extent, stride] : llvm::reverse(llvm::zip(shape, strides))) {
      source += rest % extent * stride;
      rest /= extent;
    }
    elements.push_back(all.getFloat(0, source));
  }
  copy = HostTensor::ofFloats(newShape, elements);
  quantized = nullptr;
  offset = 0;
  strides = computeStrides(newShape);
}
