//===- Pipelines.cpp - Dialects, passes and loading a model ---------------===//

#include "mod/Pipelines/Pipelines.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Transforms/Passes.h"
#include "mod/Autodiff/Autodiff.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/NN/Model.h"
#include "mod/Dialect/NN/Passes.h"
#include "mod/Onnx/Onnx.h"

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

Workbench::Workbench() : context(mlir::MLIRContext::Threading::DISABLED) {
  mlir::DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  context.loadAllAvailableDialects();
  context.printOpOnDiagnostic(false);
  context.getDiagEngine().registerHandler([this](mlir::Diagnostic &diagnostic) {
    if (diagnostic.getSeverity() == mlir::DiagnosticSeverity::Warning)
      llvm::errs() << "warning: " << diagnostic << "\n";
    if (diagnostic.getSeverity() != mlir::DiagnosticSeverity::Error)
      return;
    errors += errors.empty() ? "" : "\n";
    if (auto place =
            diagnostic.getLocation()->findInstanceOf<mlir::FileLineColLoc>())
      errors += toText(
          place.getFilename().getValue(),
          place.getLine() ? toText(":", place.getLine(), ":", place.getColumn())
                          : "",
          ": ");
    if (auto node = diagnostic.getLocation()->findInstanceOf<mlir::NameLoc>())
      errors += toText("node '", node.getName().getValue(), "': ");
    errors += diagnostic.str();
  });
}

void Workbench::check(mlir::LogicalResult result) {
  require(succeeded(result), errors);
}

mlir::OwningOpRef<mlir::ModuleOp> Workbench::load(StringRef path) {
  NamedTensors &weights = nn::getWeights(&context);
  if (!isOnnxPath(path)) {
    mlir::OwningOpRef<mlir::ModuleOp> module =
        mlir::parseSourceString<mlir::ModuleOp>(
            readFile(path)->getBuffer().str(), &context, path);
    check(mlir::success(bool(module)));
    if (llvm::sys::fs::exists(getWeightsPath(path)))
      weights = readSafetensors(getWeightsPath(path));
    return module;
  }
  mlir::OwningOpRef<mlir::ModuleOp> module = importOnnx(path, &context);
  check(mlir::verify(*module));
  mlir::PassManager passes(&context);
  passes.addPass(nn::createRaisePass());
  passes.addNestedPass<mlir::ModuleOp>(nn::createRaisePass());
  check(passes.run(*module));

  NamedTensors used;
  module->walk([&](nn::WeightOp weight) {
    used.emplace(weight.getName(), nn::getData(weight));
  });
  weights = std::move(used);
  return module;
}
