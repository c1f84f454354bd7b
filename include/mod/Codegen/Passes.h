//===- Passes.h - From kernels to a target's ops ----------------*- C++ -*-===//

#ifndef MOD_CODEGEN_PASSES_H
#define MOD_CODEGEN_PASSES_H

#include "mlir/Pass/Pass.h"
#include "mod/Dialect/Kernel/KernelOps.h"

namespace mod::codegen {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "mod/Codegen/Passes.h.inc"

/// The module `@kernels`, or null before the kernels are converted.
mlir::Operation *findCodeModule(mlir::ModuleOp module);

/// A variant of a CPU kernel is two functions, as runtime::CpuKernel describes.
inline std::array<std::string, 2> getCpuFunctionNames(StringRef kernel,
                                                      size_t variant) {
  std::string name = variant ? toText(kernel, "_v", variant) : kernel.str();
  return {name + "_count", name};
}

} // namespace mod::codegen

#endif // MOD_CODEGEN_PASSES_H
