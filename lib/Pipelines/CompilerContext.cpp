//===- CompilerContext.cpp - A context that loads models ------------------===//

#include "mod/Pipelines/CompilerContext.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mod/Dialect/Mod/ModOps.h"
#include "mod/Dialect/NN/Model.h"
#include "mod/Dialect/NN/Passes.h"
#include "mod/Onnx/Onnx.h"
#include "mod/Pipelines/Pipelines.h"

using namespace mod;

CompilerContext::CompilerContext() : MLIRContext(Threading::DISABLED) {
  mlir::DialectRegistry registry;
  registerDialects(registry);
  appendDialectRegistry(registry);
  loadDialect<mlir::func::FuncDialect, nn::NNDialect, ModDialect>();
  printOpOnDiagnostic(false);
  getDiagEngine().registerHandler([this](mlir::Diagnostic &diagnostic) {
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

void CompilerContext::check(mlir::LogicalResult result) {
  require(succeeded(result), errors);
}

std::string CompilerContext::readMlir(StringRef path) {
  std::shared_ptr<llvm::MemoryBuffer> file = readFile(path);
  if (!mlir::isBytecode(*file))
    checkNesting(file->getBuffer(), path);
  if (path != "-" && llvm::sys::fs::exists(getWeightsPath(path)))
    nn::getWeights(this) = readSafetensors(getWeightsPath(path));
  return file->getBuffer().str();
}

void CompilerContext::writeMlir(StringRef contents, StringRef path,
                                OutputFiles &files) {
  const NamedTensors &weights = nn::getWeights(this);
  if (!weights.empty() && OutputFiles::isRegular(path))
    writeSafetensors(weights, files.open(getWeightsPath(path)));
  files.open(path) << contents;
}

mlir::OwningOpRef<mlir::ModuleOp>
CompilerContext::load(StringRef path, const InputShapes &shapes) {
  if (!isOnnxPath(path)) {
    require(shapes.empty(), "option '--shape': expected an ONNX file, got ",
            path);
    mlir::OwningOpRef<mlir::ModuleOp> module =
        mlir::parseSourceString<mlir::ModuleOp>(readMlir(path), this, path);
    check(mlir::success(bool(module)));
    return module;
  }
  mlir::OwningOpRef<mlir::ModuleOp> module = importOnnx(path, this, shapes);
  check(mlir::verify(*module));
  mlir::PassManager passes(this);
  passes.addPass(nn::createRaisePass());
  passes.addNestedPass<mlir::ModuleOp>(nn::createRaisePass());
  check(passes.run(*module));

  NamedTensors used;
  module->walk([&](nn::WeightOp weight) {
    used.emplace(weight.getName(), nn::getData(weight));
  });
  nn::getWeights(this) = std::move(used);
  return module;
}
