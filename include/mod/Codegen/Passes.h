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

/// A CPU kernel `name` is two functions, as runtime::CpuKernel describes.
inline std::string getCountFunctionName(StringRef name) {
  return toText(name, "_count");
}

} // namespace mod::codegen

#endif // MOD_CODEGEN_PASSES_H
