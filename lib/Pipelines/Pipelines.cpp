//===- Pipelines.cpp - Our dialects, passes and pipelines -----------------===//

#include "mod/Pipelines/Pipelines.h"

#include "Lower.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/GPU/GPUToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Transforms/Passes.h"
#include "mod/Autodiff/Autodiff.h"
#include "mod/Codegen/Passes.h"
#include "mod/Dialect/Kernel/Passes.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/NN/Passes.h"

using namespace mod;

void mod::registerDialects(mlir::DialectRegistry &registry) {
  registry.insert<nn::NNDialect, ModDialect, kernel::KernelDialect,
                  mlir::func::FuncDialect, mlir::scf::SCFDialect,
                  mlir::vector::VectorDialect, mlir::LLVM::LLVMDialect,
                  mlir::arith::ArithDialect, mlir::math::MathDialect,
                  mlir::cf::ControlFlowDialect, mlir::ub::UBDialect,
                  mlir::gpu::GPUDialect, mlir::NVVM::NVVMDialect>();
  autodiff::registerRules(registry);
  mlir::registerBuiltinDialectTranslation(registry);
  mlir::registerGPUDialectTranslation(registry);
  mlir::registerLLVMDialectTranslation(registry);
  mlir::registerNVVMDialectTranslation(registry);
}

void mod::registerPasses() {
  mlir::registerTransformsPasses();
  nn::registerNNPasses();
  registerModPasses();
  autodiff::registerAutodiffPasses();
  kernel::registerKernelPasses();
  codegen::registerCodegenPasses();
  registerLowerPipeline();
}
