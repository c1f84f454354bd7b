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

/// One group of rows in a panel of codes: the codes, and then each column's
/// scale as an f32 and its zero as a byte. A 32-bit word has four rows of a
/// column. At 4 bits, the high halves of its bytes have the next four.
struct CodedPanel {
  int64_t getScalesOffset() const { return rows * width * bits / 8; }
  int64_t getZerosOffset() const { return getScalesOffset() + 4 * width; }
  int64_t getBytes() const {
    return int64_t(llvm::alignTo(getZerosOffset() + width, 64));
  }

  int64_t rows, width, bits;
};

inline bool isKernel(mlir::Operation *op) {
  return llvm::isa<RowsOp, MatMulOp, OuterOp, AttentionOp, AttentionBackwardOp,
                   SelectOp>(op);
}

/// The tensor type of an argument of a fused model.
mlir::ShapedType getPortType(mlir::BlockArgument port);

/// The type that scalar code holds an element in.
mlir::Type getScalarType(mlir::Type element);

} // namespace mod::kernel

#endif // MOD_DIALECT_KERNEL_KERNELOPS_H
