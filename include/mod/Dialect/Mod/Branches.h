//===- Branches.h - The two graphs of a merged decoder ----------*- C++ -*-===//

#ifndef MOD_DIALECT_MOD_BRANCHES_H
#define MOD_DIALECT_MOD_BRANCHES_H

#include "mod/Dialect/Mod/ModOps.h"
#include "mod/Dialect/NN/Model.h"

namespace mod {

/// The model, and a merged decoder's second graph. Throws unless their inputs
/// and outputs are alike.
SmallVector<mlir::func::FuncOp, 2> getBranches(mlir::func::FuncOp model);

/// A pass that does the same to each graph of a merged decoder.
template <typename Generated>
struct BranchPass : nn::ModelPass<Generated> {
  using nn::ModelPass<Generated>::ModelPass;
  virtual void runOnBranch(mlir::func::FuncOp model) = 0;

  void run(mlir::func::FuncOp model) final {
    for (mlir::func::FuncOp branch : getBranches(model))
      runOnBranch(branch);
  }
};

} // namespace mod

#endif // MOD_DIALECT_MOD_BRANCHES_H
