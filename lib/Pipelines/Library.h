//===- Library.h - The parts of a compiled library --------------*- C++ -*-===//

#ifndef MOD_LIB_PIPELINES_LIBRARY_H
#define MOD_LIB_PIPELINES_LIBRARY_H

#include "mod/Dialect/Kernel/KernelOps.h"
#include "mod/Pipelines/Pipelines.h"
#include "mod/Runtime/Program.h"

namespace mod {

/// Checks all that the functions below assume of a lowered `module`.
mlir::LogicalResult verifyProgram(mlir::ModuleOp module);

struct WeightsLayout {
  llvm::DenseMap<mlir::Value, int64_t> offsets;
  int64_t hash = 0, bytes = 0;
};

/// Writes the weights that its launches take, packing as it goes.
WeightsLayout writeWeights(mlir::ModuleOp module, llvm::raw_pwrite_stream &os);

/// The table of launches and sizes that the runtime walks.
runtime::Program buildProgram(mlir::ModuleOp module,
                              const WeightsLayout &weights);

/// Links the runtime, `program` and any CPU kernels into the library `path`.
/// Returns its contents.
std::string linkLibrary(runtime::Program &program, StringRef kernelObject,
                        StringRef path);

/// The name of the library's own function, F_program.
std::string getEntryName(StringRef library);
/// F.h, for the library F.so.
std::string getHeaderPath(StringRef library);
/// The C header of the library `path`.
std::string buildHeader(const runtime::Program &program, StringRef path);

/// Loads `input`, and takes it to the stage `NN` unless it is past that.
/// `usualCpu` holds if neither the options nor the file name one.
mlir::OwningOpRef<mlir::ModuleOp> prepare(CompilerContext &context,
                                          StringRef input,
                                          CompileOptions options,
                                          StringRef usualCpu = "");

/// As `compile`, on a model that has been prepared.
void compileModule(CompilerContext &context, mlir::ModuleOp module,
                   CompileOptions options, StringRef output,
                   OutputFiles &files);

} // namespace mod

#endif // MOD_LIB_PIPELINES_LIBRARY_H
