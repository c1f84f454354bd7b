//===- ScalarFunctions.h - nn.map on scalars --------------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_KERNEL_FUSION_SCALARFUNCTIONS_H
#define MOD_LIB_DIALECT_KERNEL_FUSION_SCALARFUNCTIONS_H

#include "mod/Dialect/Kernel/Val.h"
#include "mod/Dialect/NN/NNOps.h"

namespace mod::kernel {

/// One element of `op`, from one of each operand.
Val applyFunction(nn::MapOp op, ArrayRef<Val> operands);

/// `x` as the scalar that holds an `element`. Halves keep f32's precision.
Val castScalar(Val x, mlir::Type element);
/// The nearest float `element` to such a scalar.
Val roundTo(Val x, mlir::Type element);

} // namespace mod::kernel

#endif // MOD_LIB_DIALECT_KERNEL_FUSION_SCALARFUNCTIONS_H
