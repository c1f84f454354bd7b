//===- Passes.h - Passes on the kernel dialect ------------------*- C++ -*-===//

#ifndef MOD_DIALECT_KERNEL_PASSES_H
#define MOD_DIALECT_KERNEL_PASSES_H

#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"
#include "mod/Dialect/Kernel/KernelOps.h"
#include "mod/Dialect/NN/Model.h"

namespace mod::kernel {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "mod/Dialect/Kernel/Passes.h.inc"

/// A pass that fails with whatever `run` throws.
template <typename Generated>
struct ModulePass : Generated {
  using Generated::Generated;
  virtual void run(mlir::ModuleOp module) = 0;

  void runOnOperation() final {
    mlir::ModuleOp module = this->getOperation();
    if (failed(diagnose(module.getLoc(), [&] { run(module); })))
      this->signalPassFailure();
  }

  /// Runs another pass as a step of this one, which fails if that does.
  bool runPass(std::unique_ptr<mlir::Pass> pass, mlir::ModuleOp module) {
    mlir::OpPassManager passes(mlir::ModuleOp::getOperationName());
    passes.addPass(std::move(pass));
    if (succeeded(this->runPipeline(passes, module)))
      return true;
    this->signalPassFailure();
    return false;
  }
};

} // namespace mod::kernel

#endif // MOD_DIALECT_KERNEL_PASSES_H
