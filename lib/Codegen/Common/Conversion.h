//===- Conversion.h - What the targets' conversions share -------*- C++ -*-===//

#ifndef MOD_LIB_CODEGEN_COMMON_CONVERSION_H
#define MOD_LIB_CODEGEN_COMMON_CONVERSION_H

#include "mod/Codegen/Passes.h"
#include "mod/Dialect/Kernel/Passes.h"

namespace mod::codegen {

/// The kernel op of an outlined function.
mlir::Operation *getKernelOp(mlir::func::FuncOp kernel);

/// Adds the code of an outlined kernel to the module `@kernels`, and returns
/// its variants.
using EmitKernel =
    function_ref<SmallVector<mlir::Attribute>(mlir::func::FuncOp)>;

/// Checks that `module` is as emitters assume, and then replaces the body of
/// each kernel by the variants that `emit` gives.
mlir::LogicalResult convertKernels(mlir::ModuleOp module, EmitKernel emit);

} // namespace mod::codegen

#endif // MOD_LIB_CODEGEN_COMMON_CONVERSION_H
