//===- Blocks.h - Finding a transformer's blocks ----------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_BLOCKS_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_BLOCKS_H

#include "Dataflow.h"
#include "Refusal.h"
#include "mod/Dialect/Mod/ModOps.h"

namespace mod {

/// A stretch of the residual stream, from one fork ahead of a self-attention to
/// the next.
struct TransformerBlock {
  mlir::Value input, output;
  nn::AttentionOp attention;

  /// The ops on the paths from the input to the output, in order.
  OpSet getOps() const;
  /// One for each routed unit, in order.
  SmallVector<RouteOp> getRoutes() const;
  /// Those of its keys or of its experts, in order.
  SmallVector<RouteOp> getRoutes(RoutedUnit unit) const;
};

/// Finds blocks by dataflow alone. Refuses if there are none.
llvm::Expected<SmallVector<TransformerBlock>>
lookForBlocks(mlir::func::FuncOp model);
/// The same, but throws.
inline SmallVector<TransformerBlock> findBlocks(mlir::func::FuncOp model) {
  return orFail(lookForBlocks(model));
}

/// The stream that a residual connection carries as `value`.
mlir::Value getResidualSource(mlir::Value value);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_BLOCKS_H
