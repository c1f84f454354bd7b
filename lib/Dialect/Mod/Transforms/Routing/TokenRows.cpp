//===- TokenRows.cpp - Any layout, as a row for each token ----------------===//

#include "TokenRows.h"

using namespace mod;
using namespace mod::nn;
using mlir::Value;

Value mod::toTokenMajor(Builder &b, Value value, ArrayRef<Dim> shape,
                        const TokenLayout &layout) {
  value = b.raiseRank(value, int64_t(shape.size()));
  Shape own = getShape(value), split = {1, 1}, result = {1, 1};
  SmallVector<int64_t> order = {0, 1};

  // Split each axis around the factors on it. Two leading axes of size 1 stand
  // in for factors that the value does not have.
  for (auto [axis, extent] : llvm::enumerate(own)) {
    SmallVector<std::pair<int, AxisFactor>> factors;
    for (const auto &[which, factor] :
         {std::pair(0, layout.batch), {1, layout.token}})
      if (factor.axis == int64_t(axis) && extent != 1)
        factors.emplace_back(which, factor);
    if (factors.size() == 2 && !factors[0].second.stride.divideExactly(
                                   layout.token.stride * layout.token.size))
      std::swap(factors[0], factors[1]);
    Dim rest = extent;
    for (auto &[which, factor] : factors) {
      order.push_back(int64_t(split.size()));
      split.push_back(floorDiv(rest, factor.stride * factor.size));
      order.push_back(std::exchange(order[which], int64_t(split.size())));
      split.push_back(result[which] = factor.size);
      rest = factor.stride;
    }
    order.push_back(int64_t(split.size()));
    split.push_back(rest);
  }
  Shape left = layout.getTokenShape(own);
  for (int64_t axis : layout.getKeptAxes(shape))
    result.push_back(left[axis]);

  // Transpose only the axes that hold data.
  Shape filled = llvm::filter_to_vector(split, [](auto &d) { return d != 1; });
  SmallVector<int64_t> permutation;
  for (int64_t axis : order)
    if (split[axis] != 1)
      permutation.push_back(axis -
                            std::count(split.begin(), split.begin() + axis, 1));
  return b.reshape(b.transpose(b.reshape(value, filled), permutation), result);
}

bool mod::holdsRows(Value value, const TokenLayout &layout, const Dim &width) {
  return !layout.isOn(getRank(value) - 1) && getDim(value, -1) == width &&
         product(layout.getTokenShape(getShape(value))) == width;
}

Value mod::toRows(Builder &b, Value value) {
  return b.reshapeAxes(value, 2, getRank(value), getDim(value, -1));
}

Value mod::toRows(Builder &b, Value value, const TokenLayout &layout) {
  return toRows(b, toTokenMajor(b, value, getShape(value), layout));
}

Value mod::fromRows(Builder &b, Value rows, Value like,
                    const TokenLayout &layout) {
  bool isTokenOuter = layout.token.axis == layout.batch.axis
                          ? layout.token.stride != 1
                          : layout.token.axis < layout.batch.axis;
  return b.reshape(isTokenOuter ? b.swapAxes(rows, 0, 1) : rows,
                   getShape(like));
}
