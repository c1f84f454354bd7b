//===- Pipelines.cpp - Our dialects, passes and pipelines -----------------===//

#include "mod/Pipelines/Pipelines.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Transforms/Passes.h"
#include "mod/Autodiff/Autodiff.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/NN/Passes.h"

using namespace mod;

void mod::registerDialects(mlir::DialectRegistry &registry) {
  registry.insert<nn::NNDialect, ModDialect, kernel::KernelDialect,
                  mlir::func::FuncDialect, mlir::scf::SCFDialect,
                  mlir::vector::VectorDialect, mlir::LLVM::LLVMDialect,
                  mlir::arith::ArithDialect, mlir::math::MathDialect,
                  mlir::NVVM::NVVMDialect>();
  autodiff::registerRules(registry);
  mlir::registerBuiltinDialectTranslation(registry);
  mlir::registerLLVMDialectTranslation(registry);
  mlir::registerNVVMDialectTranslation(registry);
}

void mod::buildFusionPipeline(mlir::OpPassManager &passes,
                              const kernel::FusePassOptions &layout) {
  passes.addPass(nn::createDecomposePass());
  passes.addNestedPass<mlir::ModuleOp>(nn::createDecomposePass());
  passes.addPass(createGroupExpertsPass());
  passes.addPass(kernel::createFusePass(layout));
}

void mod::buildLaunchPipeline(mlir::OpPassManager &passes) {
  passes.addNestedPass<mlir::func::FuncOp>(kernel::createElideCopiesPass());
  passes.addPass(kernel::createOutlinePass());
  passes.addNestedPass<mlir::func::FuncOp>(kernel::createPlanMemoryPass());
}

void mod::registerPasses() {
  mlir::registerTransformsPasses();
  nn::registerNNPasses();
  registerModPasses();
  autodiff::registerAutodiffPasses();
  kernel::registerKernelPasses();
  mlir::PassPipelineRegistration<>(
      "mod-to-kernels", "Decomposes, fuses, outlines and plans memory",
      [](mlir::OpPassManager &passes) {
        buildFusionPipeline(passes, {});
        buildLaunchPipeline(passes);
      });
}
