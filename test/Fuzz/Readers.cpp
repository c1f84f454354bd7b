//===- Readers.cpp - Fuzzing the importer and the tensor files' readers ---===//
//
// Every reader gets every input, and may only accept it or throw mod::Error.
//
//===----------------------------------------------------------------------===//

#include "mlir/IR/Verifier.h"
#include "mod/Dialect/NN/Passes.h"
#include "mod/Onnx/Onnx.h"
#include "mod/Pipelines/Pipelines.h"
#include "mod/Support/Error.h"

using namespace mod;

/// So that the sanitizers see a tensor that claims more bytes than it has.
static void touch(const HostTensor &tensor) {
  llvm::raw_null_ostream nowhere;
  writeNpy(tensor, nowhere);
  std::ignore = llvm::hash_value(tensor.getBytes());
}

static void importAndRaise(StringRef path) {
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  context.getDiagEngine().registerHandler([](mlir::Diagnostic &) {});
  context.printOpOnDiagnostic(false);
  mlir::OwningOpRef<mlir::ModuleOp> module = importOnnx(path, &context);
  mlir::PassManager passes(&context);
  passes.addPass(nn::createRaisePass());
  require(succeeded(mlir::verify(*module)) && succeeded(passes.run(*module)),
          "the model is not valid");
}

static constexpr void (*readers[])(StringRef) = {
    importAndRaise,
    [](StringRef path) { touch(readNpy(path)); },
    [](StringRef path) { touch(readOnnxTensor(path).second); },
    [](StringRef path) {
      for (const auto &[name, tensor] : readSafetensors(path))
        touch(tensor);
    },
};

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  static const TemporaryFolder folder;
  std::string path = folder.write("input", {data, size});
  for (auto read : readers) {
    try {
      read(path);
    } catch (const Error &) {
      continue;
    }
  }
  return 0;
}
