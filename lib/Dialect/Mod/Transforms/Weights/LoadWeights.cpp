//===- LoadWeights.cpp - Replacing parameters by name ---------------------===//

#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/NN/Builder.h"

namespace mod {
#define GEN_PASS_DEF_LOADWEIGHTSPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;

/// `data`, as the type of `weight`.
static HostTensor conform(const HostTensor &data, WeightOp weight) {
  mlir::RankedTensorType type = weight.getType();
  DType dtype = getDType(type.getElementType());
  bool convertible = dtype == data.getDType() ||
                     (isFloat(weight) && getInfo(data.getDType()).isFloat);
  mlir::Type found = mlir::RankedTensorType::get(
      data.getShape(), getElementType(data.getDType(), type.getContext()));
  require(convertible && data.getShape() == type.getShape(), "expected ", type,
          ", got ", found);
  return data.convert(dtype);
}

namespace {
struct LoadWeights final
    : ModelPass<mod::impl::LoadWeightsPassBase<LoadWeights>> {
  using ModelPass::ModelPass;

  void run(mlir::func::FuncOp model) override {
    require(!file.empty(), "option 'file': expected a safetensors file");
    llvm::StringMap<WeightOp> weights;
    getOperation().walk(
        [&](WeightOp weight) { weights[weight.getName()] = weight; });

    NamedTensors tensors = readSafetensors(file);
    require(!tensors.empty(), file, " holds no tensors");
    for (const auto &[name, data] : tensors) {
      try {
        require(weights.contains(name), "the model has no weight of that name");
        getWeights(&getContext())
            .insert_or_assign(name, conform(data, weights[name]));
      } catch (const Error &error) {
        fail(file, ": tensor '", name, "': ", error.what());
      }
    }
  }
};
} // namespace
