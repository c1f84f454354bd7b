//===- Causality.h - What looks at later tokens -----------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_CAUSALITY_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_CAUSALITY_H

#include "Sizes.h"
#include "mod/Dialect/Mod/ModOps.h"

namespace mod {

/// Whether `mask` is known to hide `key` from `query` in the first head.
bool hidesKey(mlir::Value mask, int64_t query, int64_t key, const Sizes &sizes);

/// Whether its masks hide the next token, at the few places that are tried.
bool looksCausal(nn::AttentionOp attention);

/// These throw if a route, or an attention with these masks, looks at later
/// tokens.
void checkCausal(RouteOp route);
void checkCausal(ArrayRef<mlir::Value> masks);

/// Whether `op`, which is no attention, combines the tokens of an activation.
bool mixesTokens(mlir::Operation *op, function_ref<bool(Dim)> hasTokens);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_CAUSALITY_H
