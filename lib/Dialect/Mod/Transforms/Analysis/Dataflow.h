//===- Dataflow.h - Paths between values ------------------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_DATAFLOW_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_DATAFLOW_H

#include "mod/Dialect/NN/NNOps.h"
#include "llvm/ADT/SetVector.h"

namespace mod {

using OpSet = llvm::SetVector<mlir::Operation *>;
using ValueSet = llvm::SetVector<mlir::Value>;

/// The ops that use `value`, directly or not, in order.
OpSet getDescendants(mlir::Value value);
/// The ops that `values` are computed by, their own included.
OpSet getAncestors(mlir::ValueRange values);
/// The model's inputs that `values` depend on.
ValueSet getInputs(mlir::ValueRange values);
/// The ops on the paths from `from` to `to`, in order.
OpSet getOpsBetween(mlir::Value from, mlir::ValueRange to);
/// Whether a matrix product is among them.
bool hasProduct(mlir::Value from, mlir::Value to);
/// The values that every path from `from` to `to` goes through, in order, less
/// those that are only views or casts.
SmallVector<mlir::Value> findCuts(mlir::Value from, mlir::ValueRange to);

/// `roots`, and the results of the uses that `passes` lets them reach.
ValueSet follow(mlir::ValueRange roots,
                function_ref<bool(mlir::OpOperand &)> passes);
/// The values that a product or a norm has had a part in.
ValueSet findActivations(mlir::func::FuncOp model);

/// Whether `op` passes its first operand on, in another layout or type.
bool isPassive(mlir::Operation *op);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_DATAFLOW_H
