//===- NewWeights.h - The first values of new parameters --------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_WEIGHTS_NEWWEIGHTS_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_WEIGHTS_NEWWEIGHTS_H

#include "mod/Dialect/NN/Builder.h"

#include <random>

namespace mod {

/// In f32, from N(0, 1/shape[0]).
HostTensor drawWeights(std::mt19937_64 &engine, llvm::ArrayRef<int64_t> shape);
HostTensor makeZeros(llvm::ArrayRef<int64_t> shape);

/// Throws if the model has a weight of that name, whose data would be lost.
mlir::Value addWeight(nn::Builder &b, StringRef name, const HostTensor &data);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_WEIGHTS_NEWWEIGHTS_H
