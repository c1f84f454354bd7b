//===- Blocks.h - Finding a transformer's blocks ----------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_BLOCKS_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_BLOCKS_H

#include "mod/Dialect/Mod/ModOps.h"
#include "llvm/ADT/SetVector.h"

namespace mod {

using OpSet = llvm::SetVector<mlir::Operation *>;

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

/// Finds blocks by dataflow alone. Throws if there are none.
SmallVector<TransformerBlock> findBlocks(mlir::func::FuncOp model);

/// The ops on the paths from `from` to `to`, in order.
OpSet getOpsBetween(mlir::Value from, mlir::ValueRange to);
/// Whether a matrix product is among them.
bool hasProduct(mlir::Value from, mlir::Value to);
/// The values that every path from `from` to `to` goes through, in order, less
/// those that are only views or casts.
SmallVector<mlir::Value> findCuts(mlir::Value from, mlir::ValueRange to);
/// The stream that a residual connection carries as `value`.
mlir::Value getResidualSource(mlir::Value value);

/// The ops that use `value`, directly or not, in order.
OpSet getDescendants(mlir::Value value);
/// The ops that `values` are computed by, their own included.
OpSet getAncestors(mlir::ValueRange values);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_BLOCKS_H
