//===- Passes.h - Passes on the nn dialect ----------------------*- C++ -*-===//

#ifndef MOD_DIALECT_NN_PASSES_H
#define MOD_DIALECT_NN_PASSES_H

#include "mlir/Pass/Pass.h"
#include "mod/Dialect/NN/NNOps.h"

namespace mod::nn {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "mod/Dialect/NN/Passes.h.inc"

} // namespace mod::nn

#endif // MOD_DIALECT_NN_PASSES_H
