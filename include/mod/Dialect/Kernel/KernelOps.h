//===- KernelOps.h - The kernel dialect -------------------------*- C++ -*-===//

#ifndef MOD_DIALECT_KERNEL_KERNELOPS_H
#define MOD_DIALECT_KERNEL_KERNELOPS_H

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mod/Dialect/Mod/ModOps.h"

#include "mod/Dialect/Kernel/KernelDialect.h.inc"
#define GET_OP_CLASSES
#include "mod/Dialect/Kernel/KernelOps.h.inc"

namespace mod::kernel {

/// Attributes of the model's arguments: a tensor type, and a mark on outputs.
inline constexpr llvm::StringLiteral tensorAttr = "kernel.tensor";
inline constexpr llvm::StringLiteral outputAttr = "kernel.output";
/// Attributes of the model: what each reported index was for, and a size.
inline constexpr llvm::StringLiteral checksAttr = "kernel.checks";
inline constexpr llvm::StringLiteral workspaceAttr = "kernel.workspace";

/// The side of an attention tile, and what the tile map says of one.
inline constexpr int64_t attentionTile = 64;
enum TileState : uint8_t { Hidden, Visible, Mixed };

inline bool isKernel(mlir::Operation *op) {
  return llvm::isa<RowsOp, MatMulOp, OuterOp, AttentionOp, AttentionBackwardOp,
                   SelectOp>(op);
}

/// The type that scalar code holds an element in.
mlir::Type getScalarType(mlir::Type element);

} // namespace mod::kernel

#endif // MOD_DIALECT_KERNEL_KERNELOPS_H
