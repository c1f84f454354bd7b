//===- NewWeights.h - The first values of new parameters --------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_WEIGHTS_NEWWEIGHTS_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_WEIGHTS_NEWWEIGHTS_H

#include "mod/Support/HostTensor.h"

#include <random>

namespace mod {

/// In f32, from N(0, 1/shape[0]).
HostTensor drawWeights(std::mt19937_64 &engine, llvm::ArrayRef<int64_t> shape);
HostTensor makeZeros(llvm::ArrayRef<int64_t> shape);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_WEIGHTS_NEWWEIGHTS_H
