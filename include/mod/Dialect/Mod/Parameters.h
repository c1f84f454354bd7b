//===- Parameters.h - The weights that training changes ---------*- C++ -*-===//

#ifndef MOD_DIALECT_MOD_PARAMETERS_H
#define MOD_DIALECT_MOD_PARAMETERS_H

#include "mod/Dialect/NN/NNOps.h"

namespace mod {

/// The float weights that are applied to activations, the embedding tables and
/// the routers, in order. Masks, RoPE tables and scalars are left out.
SmallVector<nn::WeightOp> parametersOf(mlir::func::FuncOp model);

/// How many norms have `weight` for their scale or their bias.
size_t countNorms(nn::WeightOp weight);

bool matchesGlob(StringRef glob, StringRef name);

/// The parameters that match any of the comma-separated `globs`. Throws if one
/// of those matches none.
SmallVector<nn::WeightOp> findParameters(mlir::func::FuncOp model,
                                         StringRef globs);

} // namespace mod

#endif // MOD_DIALECT_MOD_PARAMETERS_H
