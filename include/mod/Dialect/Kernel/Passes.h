//===- Passes.h - Passes on the kernel dialect ------------------*- C++ -*-===//

#ifndef MOD_DIALECT_KERNEL_PASSES_H
#define MOD_DIALECT_KERNEL_PASSES_H

#include "mlir/Pass/Pass.h"
#include "mod/Dialect/Kernel/KernelOps.h"

namespace mod::kernel {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "mod/Dialect/Kernel/Passes.h.inc"

} // namespace mod::kernel

#endif // MOD_DIALECT_KERNEL_PASSES_H
