//===- Parameters.h - The weights that training changes ---------*- C++ -*-===//

#ifndef MOD_DIALECT_NN_PARAMETERS_H
#define MOD_DIALECT_NN_PARAMETERS_H

#include "mod/Dialect/NN/NNOps.h"

namespace mod::nn {

/// The float weights that are applied to activations, the embedding tables and
/// the routers, in order. Masks, RoPE tables and scalars are left out.
SmallVector<WeightOp> parametersOf(mlir::func::FuncOp model);

bool matchesGlob(StringRef glob, StringRef name);

/// The parameters that match any of the comma-separated `globs`. Throws if one
/// of those matches none.
SmallVector<WeightOp> findParameters(mlir::func::FuncOp model, StringRef globs);

} // namespace mod::nn

#endif // MOD_DIALECT_NN_PARAMETERS_H
