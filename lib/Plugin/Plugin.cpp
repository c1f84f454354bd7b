//===- Plugin.cpp - The mod dialect, for a stock mlir-opt -----------------===//

#include "mlir/Tools/Plugins/DialectPlugin.h"
#include "mlir/Tools/Plugins/PassPlugin.h"
#include "mod/Conversion/Passes.h"
#include "mod/Dialect/Mod/ModOps.h"
#include "llvm/Support/CommandLine.h"

namespace cl = llvm::cl;

/// mlir-opt makes the flags of passes before it loads plugins, so that ours
/// could only be named in `--pass-pipeline`. This flag stands for an upstream
/// pass that runs a pipeline, and takes its place in the order of the others.
static void registerFlag() {
  static constexpr llvm::StringLiteral runner = "composite-fixed-point-pass";
  static cl::Option *passes = cl::getRegisteredOptions().lookup(runner);
  if (!passes)
    return;
  static cl::opt<bool> flag(
      "convert-mod-to-linalg", cl::ValueDisallowed,
      cl::desc("Lowers the routing ops on builtin tensors to linalg"),
      cl::callback([](const bool &) {
        passes->addOccurrence(
            flag.getPosition(), runner,
            "name=ConvertModToLinalg pipeline=convert-mod-to-linalg");
      }));
}

extern "C" mlir::DialectPluginLibraryInfo mlirGetDialectPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "mod", MOD_VERSION,
          [](mlir::DialectRegistry *registry) {
            registry->insert<mod::ModDialect, mod::nn::NNDialect>();
          }};
}

extern "C" mlir::PassPluginLibraryInfo mlirGetPassPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "mod", MOD_VERSION, [] {
            mod::registerConvertModToLinalgPass();
            registerFlag();
          }};
}
