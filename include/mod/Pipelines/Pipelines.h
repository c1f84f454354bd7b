//===- Pipelines.h - From a model file to a library -------------*- C++ -*-===//
//
// Everything here throws on bad input.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_PIPELINES_PIPELINES_H
#define MOD_PIPELINES_PIPELINES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "mlir/Pass/PassManager.h"
#include "mod/Codegen/Backend.h"
#include "mod/Pipelines/Workbench.h"

namespace mod {

void registerDialects(mlir::DialectRegistry &registry);
/// Registers our passes and pipelines, and upstream's general ones.
void registerPasses();

/// From `nn` and `mod` ops to kernels.
void buildFusionPipeline(mlir::OpPassManager &passes,
                         const kernel::FusePassOptions &layout);
/// From there to launches of outlined kernels, with a memory plan.
void buildLaunchPipeline(mlir::OpPassManager &passes);

/// The stages, in order.
enum class Stage : uint8_t { NN, Kernel, Vector, LLVM, Assembly, Ptx, Library };

struct CompileOptions {
  /// cpu, or a GPU architecture.
  std::string target = "cpu";
  std::string cpu = "native";
  /// By default, that of the model's own products.
  std::optional<Precision> precision;
  Stage stage = Stage::Library;
  /// A pipeline to run first, in MLIR's textual form.
  std::string passes;
  /// Globs of the parameters to train, and the blocks to recompute for that.
  std::string train, recompute;
  /// Whether to add the entries that continue sequences from their caches.
  bool decode = false;
};

/// Writes `output`. For a library F.so, also F.h and F.so.weights.
void compile(StringRef input, const CompileOptions &options, StringRef output);

/// Compiles `input` into the cache, unless it is there, and returns the
/// library.
std::string compileJustInTime(StringRef input, const CompileOptions &options);

} // namespace mod

#endif // MOD_PIPELINES_PIPELINES_H
