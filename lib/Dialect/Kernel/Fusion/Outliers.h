//===- Outliers.h - Features that are too large for int8 --------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_KERNEL_FUSION_OUTLIERS_H
#define MOD_LIB_DIALECT_KERNEL_FUSION_OUTLIERS_H

#include "mod/Dialect/NN/Builder.h"

namespace mod::kernel {

/// For a product of a norm's result and a weight: the same, with the few
/// features that the norm's scale blows up multiplied apart, in f32. Null if
/// there are none.
mlir::Value separateOutliers(nn::Builder &b, nn::MatMulOp op);

} // namespace mod::kernel

#endif // MOD_LIB_DIALECT_KERNEL_FUSION_OUTLIERS_H
