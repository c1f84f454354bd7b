//===- Causality.h - What cannot be decoded ---------------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_CAUSALITY_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_CAUSALITY_H

#include "mod/Dialect/Mod/ModOps.h"

namespace mod {

/// These throw if a route, or an attention with these masks, looks at later
/// tokens.
void checkCausal(RouteOp route);
void checkCausal(ArrayRef<mlir::Value> masks);

/// Whether `op`, which is no attention, combines the tokens of an activation.
bool mixesTokens(mlir::Operation *op, function_ref<bool(Dim)> hasTokens);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_CAUSALITY_H
