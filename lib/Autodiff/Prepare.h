//===- Prepare.h - Rewriting a model ahead of reverse mode ------*- C++ -*-===//
//
// These keep the values that blocks begin and end with.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_AUTODIFF_PREPARE_H
#define MOD_LIB_AUTODIFF_PREPARE_H

#include "mod/Dialect/Mod/ModOps.h"

namespace mod::autodiff {

/// Scores a route's gates from its gathered rows, so that neither the router's
/// gradient nor what is kept for it involves a skipped token.
void scoreGatesFromRows(mlir::func::FuncOp model);

/// Makes each mark of dropout drop, by a seed from a new input if there is any.
void enableDropout(mlir::func::FuncOp model);

/// Replaces `op` by an attention that has a rule. `factors` may be null.
nn::AttentionForwardOp keepStatistics(nn::AttentionOp op, mlir::Value factors);

/// Moves each weight, with its views, down to its first use. Its gradient is
/// then complete as soon as that use has been differentiated.
void sinkWeights(mlir::func::FuncOp model);

} // namespace mod::autodiff

#endif // MOD_LIB_AUTODIFF_PREPARE_H
