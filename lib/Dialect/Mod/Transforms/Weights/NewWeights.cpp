//===- NewWeights.cpp - The first values of new parameters ----------------===//

#include "NewWeights.h"

#include <cmath>
#include <numbers>

using namespace mod;

/// By Box and Muller: the standard's distributions differ from one library to
/// the next, though its engines do not.
HostTensor mod::drawWeights(std::mt19937_64 &engine,
                            llvm::ArrayRef<int64_t> shape) {
  auto uniform = [&] { return (double(engine() >> 11) + 0.5) * 0x1p-53; };
  std::string bytes(HostTensor::getByteSize(DType::F32, shape), 0);
  for (size_t i = 0; i < bytes.size(); i += sizeof(float)) {
    double radius = std::sqrt(-2 * std::log(uniform()) / double(shape[0]));
    storeFloat(DType::F32, &bytes[i],
               radius * std::cos(2 * std::numbers::pi * uniform()));
  }
  return {DType::F32, shape, std::move(bytes)};
}

HostTensor mod::makeZeros(llvm::ArrayRef<int64_t> shape) {
  return {DType::F32, shape,
          std::string(HostTensor::getByteSize(DType::F32, shape), 0)};
}

mlir::Value mod::addWeight(nn::Builder &b, StringRef name,
                           const HostTensor &data) {
  for (nn::WeightOp other : b.builder.getBlock()->getOps<nn::WeightOp>())
    require(other.getName() != name, "the model has a weight '", name,
            "' already");
  return b.weight(name, data);
}
