//===- NarrowOperands.h - Second buffers, in the products' type -*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_KERNEL_FUSION_NARROWOPERANDS_H
#define MOD_LIB_DIALECT_KERNEL_FUSION_NARROWOPERANDS_H

#include "Host.h"

namespace mod::kernel {

/// Makes the products in the host's function read rounded twins of their f32
/// operands. See test/Dialect/Kernel/narrow-operands.mlir.
void narrowOperands(Host &host);

} // namespace mod::kernel

#endif // MOD_LIB_DIALECT_KERNEL_FUSION_NARROWOPERANDS_H
