//===- Lower.cpp - The pipeline --mod-lower -------------------------------===//

#include "Lower.h"

#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVMPass.h"
#include "mlir/Pass/PassOptions.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Transforms/Passes.h"
#include "mod/Codegen/Passes.h"
#include "mod/Dialect/Kernel/Passes.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/NN/Passes.h"

using namespace mod;
using mlir::func::FuncOp;
namespace cl = llvm::cl;

/// Upstream's conversions to the llvm dialect, in the order that they run.
static constexpr std::unique_ptr<mlir::Pass> (*conversions[])() = {
    mlir::createSCFToControlFlowPass,
    mlir::createConvertVectorToLLVMPass,
    mlir::createConvertMathToLLVMPass,
    mlir::createArithToLLVMConversionPass,
    mlir::createConvertControlFlowToLLVMPass,
    mlir::createUBToLLVMConversionPass,
    mlir::createReconcileUnrealizedCastsPass};

void mod::buildPreparationPipeline(mlir::OpPassManager &passes,
                                   const CompileOptions &options) {
  passes.addPass(kernel::createAttachTargetPass(
      {options.target, options.cpu, options.precision}));
  passes.addPass(kernel::createPrepareModelPass(
      {options.decode, options.train, options.recompute}));
}

void mod::buildLoweringPipeline(mlir::OpPassManager &passes,
                                const CompileOptions &options) {
  if (options.stage == Stage::NN)
    return;
  passes.addPass(
      kernel::createBuildEntriesPass({options.decode, !options.train.empty()}));
  passes.addPass(nn::createDecomposePass());
  passes.addPass(createGroupExpertsPass());
  passes.addPass(kernel::createSeparateOutliersPass());
  passes.addPass(kernel::createQuantizeTablesPass());
  passes.addPass(kernel::createFusePass());
  passes.addPass(kernel::createAssignFormatsPass());
  passes.addNestedPass<FuncOp>(kernel::createElideCopiesPass());
  passes.addPass(kernel::createNarrowOperandsPass());
  passes.addPass(kernel::createSplitTrainingPass());
  passes.addNestedPass<FuncOp>(kernel::createElideCopiesPass());
  passes.addPass(kernel::createAddSamplingPass());
  passes.addPass(kernel::createJoinLaunchesPass());
  passes.addPass(kernel::createOutlinePass());
  passes.addNestedPass<FuncOp>(kernel::createPlanMemoryPass());
  if (options.stage == Stage::Kernel)
    return;
  passes.addPass(codegen::createConvertKernelToCpuPass());
  passes.addPass(codegen::createConvertKernelToGpuPass({options.allVariants}));
  if (options.stage != Stage::Vector)
    buildConversionPipeline(passes);
}

void mod::buildConversionPipeline(mlir::OpPassManager &passes) {
  passes.addPass(codegen::createLegalizePass());
  passes.addPass(mlir::createCSEPass());
  for (auto create : conversions)
    passes.addPass(create());
}

Stage mod::getStage(mlir::ModuleOp module) {
  mlir::Operation *code = codegen::findCodeModule(module);
  if (!code)
    return nn::getEntries(module).empty() ? Stage::NN : Stage::Kernel;
  mlir::WalkResult walk = code->walk([&](mlir::Operation *op) {
    StringRef dialect = op->getName().getDialectNamespace();
    return op == code || dialect == "llvm" || dialect == "nvvm"
               ? mlir::WalkResult::advance()
               : mlir::WalkResult::interrupt();
  });
  return walk.wasInterrupted() ? Stage::Vector : Stage::Lowered;
}

namespace {
struct LowerOptions : mlir::PassPipelineOptions<LowerOptions> {
  Option<std::string> target{*this, "target",
                             cl::desc("cpu (the default), sm_80 or sm_90a")};
  Option<std::string> cpu{
      *this, "cpu",
      cl::desc("any (the default), native, avx2, avx512, or a processor")};
  Option<std::string> precision{*this, "precision",
                                cl::desc("f32, tf32, bf16, f16 or int8")};
  Option<bool> decode{*this, "decode", cl::desc("Add the entries that decode")};
  Option<bool> allVariants{
      *this, "all-variants",
      cl::desc("Keep even the GPU tiles that are too large")};
  Option<std::string> train{*this, "train",
                            cl::desc("Globs of the parameters to train")};
  Option<std::string> recompute{
      *this, "recompute", cl::desc("The blocks that the backward pass reruns")};
  Option<Stage> stage{
      *this, "emit", cl::desc("Where to stop"), cl::init(Stage::Lowered),
      cl::values(clEnumValN(Stage::NN, "nn", "Before fusion"),
                 clEnumValN(Stage::Kernel, "kernel", "After the memory plan"),
                 clEnumValN(Stage::Vector, "vector", "After the emitters"),
                 clEnumValN(Stage::Lowered, "lowered", "At the end"))};
};
} // namespace

void mod::registerLowerPipeline() {
  for (auto create : conversions)
    mlir::registerPass(create);
  mlir::PassPipelineRegistration<LowerOptions>(
      "mod-lower", "Lowers a model to the llvm, gpu and nvvm dialects",
      [](mlir::OpPassManager &passes, const LowerOptions &given) {
        CompileOptions options{.target = given.target,
                               .cpu = given.cpu,
                               .precision = given.precision,
                               .stage = given.stage,
                               .train = given.train,
                               .recompute = given.recompute,
                               .decode = given.decode,
                               .allVariants = given.allVariants};
        buildPreparationPipeline(passes, options);
        buildLoweringPipeline(passes, options);
      });
}
