//===- Workbench.cpp - A context, and loading a model into it -------------===//

#include "mod/Pipelines/Workbench.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mod/Dialect/NN/Model.h"
#include "mod/Dialect/NN/Passes.h"
#include "mod/Onnx/Onnx.h"
#include "mod/Pipelines/Pipelines.h"

using namespace mod;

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

std::string Workbench::readMlir(StringRef path) {
  std::shared_ptr<llvm::MemoryBuffer> file = readFile(path);
  if (!mlir::isBytecode(*file))
    checkNesting(file->getBuffer(), path);
  if (path != "-" && llvm::sys::fs::exists(getWeightsPath(path)))
    nn::getWeights(&context) = readSafetensors(getWeightsPath(path));
  return file->getBuffer().str();
}

mlir::OwningOpRef<mlir::ModuleOp> Workbench::load(StringRef path) {
  if (!isOnnxPath(path)) {
    mlir::OwningOpRef<mlir::ModuleOp> module =
        mlir::parseSourceString<mlir::ModuleOp>(readMlir(path), &context, path);
    check(mlir::success(bool(module)));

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
  nn::getWeights(&context) = std::move(used);
  return module;
}
