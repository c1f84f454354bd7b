//===- SeparateOutliers.cpp - Features that are too large for int8 --------===//
//
// One feature of GPT-2's last norm is hundreds of times the others. Rounding
// them all by its scale would raise the model's perplexity by half.
//
//===----------------------------------------------------------------------===//

#include "mod/Dialect/Kernel/Passes.h"
#include "mod/Dialect/NN/Builder.h"
#include "mod/Dialect/NN/WeightView.h"
#include "llvm/Support/xxhash.h"

namespace mod::kernel {
#define GEN_PASS_DEF_SEPARATEOUTLIERSPASS
#include "mod/Dialect/Kernel/Passes.h.inc"
} // namespace mod::kernel

using namespace mod;
using namespace mod::nn;
using kernel::Precision;
using mlir::Value;

/// Each costs the epilogue one multiply-add.
static constexpr size_t mostOutliers = 6;
static constexpr double timesTheMedian = 8;

/// The scale of the norm that makes the rows of `x`, if it has data.
static const HostTensor *findScale(Value x) {
  if (auto reshape = x.getDefiningOp<ReshapeOp>())
    return getRank(reshape.getInput()) &&
                   getDim(reshape.getInput(), -1) == getDim(x, -1)
               ? findScale(reshape.getInput())
               : nullptr;
  auto norm = x.getDefiningOp<NormOp>();
  auto scale = norm && norm.getScale()
                   ? norm.getScale().getDefiningOp<WeightOp>()
                   : nullptr;
  return scale && getWeights(x.getContext()).contains(scale.getName())
             ? &getData(scale)
             : nullptr;
}

static SmallVector<int64_t> findOutliers(const HostTensor &scale) {
  auto getSize = [&](int64_t i) {
    return std::fmax(std::abs(scale.getFloat(i)), 0);
  };
  auto features = llvm::to_vector(llvm::seq(scale.size()));
  llvm::sort(features, [&](int64_t a, int64_t b) {
    return std::pair(-getSize(a), a) < std::pair(-getSize(b), b);
  });
  return llvm::filter_to_vector(
      ArrayRef(features).take_front(mostOutliers), [&](int64_t i) {
        return getSize(i) >
               timesTheMedian * getSize(features[features.size() / 2]);
      });
}

/// For a product of a norm's result and a weight: the same, with the outliers
/// multiplied apart. Null if there are none.
static Value separateOutliers(Builder &b, MatMulOp op) {
  Value x = op.getLhs();
  const HostTensor *scale = findScale(x);
  if (!scale || getRank(op.getRhs()) != 2 || !WeightView::matches(op.getRhs()))
    return {};
  SmallVector<int64_t> outliers = findOutliers(*scale);
  if (outliers.empty())
    return {};

  Value features = b.iota(getDim(x, -1)), rest = x;
  for (int64_t k : outliers)
    rest = b.select(b.equal(features, k), 0.0, rest);
  Value sum = b.toF32(b.matmul(rest, op.getRhs()));
  WeightView view(op.getRhs());
  Matrix matrix = view.getMatrix();
  for (int64_t k : outliers) {
    HostTensor row = HostTensor::ofFloats(
        view.shape[1],
        llvm::map_to_vector(llvm::seq(view.shape[1]),
                            [&](int64_t n) { return matrix.getFloat(k, n); }));
    Value weights =
        b.weight(toText("mod.outlier.",
                        llvm::utohexstr(llvm::xxh3_64bits(row.getBytes()))),
                 row);
    sum = b.add(sum, b.mul(b.toF32(b.slice(x, -1, k, 1)), weights));
  }
  return sum;
}

namespace {
struct SeparateOutliers final
    : kernel::ModulePass<
          kernel::impl::SeparateOutliersPassBase<SeparateOutliers>> {
  void run(mlir::ModuleOp module) override {
    Precision precision = kernel::getTarget(module).getPrecision();
    auto entries = getUnfusedEntries(module);
    llvm::erase_if(entries, [&](mlir::func::FuncOp entry) {
      bool keepsCodes =
          precision == Precision::Stored && !hasGradients(entry) &&
          !llvm::all_of(entry.getOps<DequantizeOp>(),
                        std::mem_fn(&DequantizeOp::getWeightOnly));
      return precision != Precision::Int8 && !keepsCodes;
    });
    if (entries.empty())
      return markAllAnalysesPreserved();
    for (mlir::func::FuncOp entry : entries)
      rewriteEach(entry, separateOutliers);
  }
};
} // namespace
