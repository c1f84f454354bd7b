//===- WeightView.h - A weight seen through layout ops ----------*- C++ -*-===//

#ifndef MOD_DIALECT_NN_WEIGHTVIEW_H
#define MOD_DIALECT_NN_WEIGHTVIEW_H

#include "mod/Dialect/NN/NNOps.h"
#include "mod/Support/Matrix.h"

namespace mod::nn {

/// A weight seen through dequantising, reshapes, transposes, slices and float
/// casts. Element `i` is `data[offset + dot(i, strides)]`.
struct WeightView {
  /// Whether `value` is such a view.
  static bool matches(mlir::Value value);
  explicit WeightView(mlir::Value value);

  /// Of the last two axes.
  Matrix getMatrix() const;
  /// How many rows of a column share a scale, from the first on, if it is
  /// quantised; else 1.
  int64_t countRowsPerScale() const;

  /// The data is that of the weight, unless a reshape had to copy it.
  WeightOp weight;
  std::optional<HostTensor> copy;
  /// Null if the data is floats.
  DequantizeOp quantized;
  int64_t offset = 0;
  SmallVector<int64_t> shape, strides;

private:
  Matrix getMatrix(int64_t rowStride, int64_t columnStride) const;
  bool reshapeInPlace(ArrayRef<int64_t> newShape);
  void reshape(ArrayRef<int64_t> newShape);
};

} // namespace mod::nn

#endif // MOD_DIALECT_NN_WEIGHTVIEW_H
