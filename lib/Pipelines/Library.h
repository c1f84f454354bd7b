//===- Library.h - The parts of a compiled library --------------*- C++ -*-===//

#ifndef MOD_LIB_PIPELINES_LIBRARY_H
#define MOD_LIB_PIPELINES_LIBRARY_H

#include "mod/Pipelines/Pipelines.h"
#include "mod/Runtime/Program.h"
#include "llvm/ADT/MapVector.h"

namespace mod {

/// The geometry of each kernel, as Backend::emit gave it.
using Geometries = llvm::MapVector<StringRef, Shape>;

struct WeightsLayout {
  llvm::DenseMap<mlir::Value, int64_t> offsets;
  int64_t hash = 0, bytes = 0;
};

/// Writes the weights that the launches of `entries` take, packing as it goes.
WeightsLayout writeWeights(ArrayRef<mlir::func::FuncOp> entries,
                           llvm::raw_pwrite_stream &os);

/// The table of launches and sizes that the runtime walks.
runtime::Program buildProgram(ArrayRef<mlir::func::FuncOp> entries,
                              const Geometries &geometries,
                              const WeightsLayout &weights);

/// Links the runtime, `program` and any CPU kernels into the library `path`.
/// Returns its contents.
std::string linkLibrary(runtime::Program &program, StringRef kernelObject,
                        StringRef path);

/// The name of the library's own function, F_program.
std::string getEntryName(StringRef library);
/// The C header of the library `path`.
std::string buildHeader(const runtime::Program &program, StringRef path);

/// Loads `input`, and applies the rewrites that `options` ask for.
mlir::OwningOpRef<mlir::ModuleOp> prepare(Workbench &bench, StringRef input,
                                          const CompileOptions &options);

/// As `compile`, on a model that has been prepared.
void compileModule(Workbench &bench, mlir::ModuleOp module,
                   const CompileOptions &options, StringRef output);
/// Checks `options`, too.
std::unique_ptr<Backend> createBackend(mlir::ModuleOp module,
                                       const CompileOptions &options);

} // namespace mod

#endif // MOD_LIB_PIPELINES_LIBRARY_H
