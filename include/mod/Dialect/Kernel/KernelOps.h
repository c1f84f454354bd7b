//===- KernelOps.h - The kernel dialect -------------------------*- C++ -*-===//

#ifndef MOD_DIALECT_KERNEL_KERNELOPS_H
#define MOD_DIALECT_KERNEL_KERNELOPS_H

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mod/Dialect/Mod/ModOps.h"

#include "mod/Dialect/Kernel/KernelDialect.h.inc"
#include "mod/Dialect/Kernel/KernelEnums.h.inc"
#include "mod/Dialect/Kernel/KernelInterfaces.h.inc"
#define GET_ATTRDEF_CLASSES
#include "mod/Dialect/Kernel/KernelAttrs.h.inc"
#define GET_OP_CLASSES
#include "mod/Dialect/Kernel/KernelOps.h.inc"

namespace mod::kernel {

// The dialect's description says what these attributes hold.
inline constexpr llvm::StringLiteral targetAttr = "kernel.target";
inline constexpr llvm::StringLiteral checksAttr = "kernel.checks";
inline constexpr llvm::StringLiteral workspaceAttr = "kernel.workspace";
inline constexpr llvm::StringLiteral tensorAttr = "kernel.tensor";
inline constexpr llvm::StringLiteral outputAttr = "kernel.output";
inline constexpr llvm::StringLiteral labelAttr = "kernel.label";
inline constexpr llvm::StringLiteral variantsAttr = "kernel.variants";

/// The input that `--kernel-add-sampling` adds.
inline constexpr llvm::StringLiteral drawsName = "mod.draws";

/// The name of the module that holds the kernels' code.
inline constexpr llvm::StringLiteral codeModuleName = "kernels";

/// The side of an attention tile, and what the tile map says of one.
inline constexpr int64_t attentionTile = 64;
enum TileState : uint8_t { Hidden, Visible, Mixed, Causal };

/// One group of rows in a panel of codes: the codes, and then each column's
/// scale as an f32 and its zero as a byte. A 32-bit word has four rows of a
/// column. At 4 bits, the high halves of its bytes have the next four.
struct CodedPanel {
  int64_t getScalesOffset() const { return rows * width * bits / 8; }
  int64_t getZerosOffset() const { return getScalesOffset() + 4 * width; }
  int64_t getBytes() const {
    return int64_t(
        llvm::alignTo(getZerosOffset() + (isCentered ? 0 : width), 64));
  }

  int64_t rows, width, bits;
  /// Whether the zeros are left out.
  bool isCentered = false;
};

/// The `partials` of a `kernel.attention_step`. Each sequence has a part for
/// each span of its bound and each head: the sum of its weighted values, its
/// largest score, and the sum of its weights. `counters` has an element for
/// each sequence and group.
struct StepLayout {
  static constexpr int64_t shortestSpan = 32;
  int64_t getLargestOffset() const { return valueWidth; }
  int64_t getTotalOffset() const { return valueWidth + 1; }
  int64_t getPartSize() const { return valueWidth + 4; }

  int64_t valueWidth;
};

/// Whether `use` of a buffer may change it.
bool isWrite(mlir::OpOperand &use);

inline bool isKernel(mlir::Operation *op) {
  return llvm::isa<KernelOpInterface>(op);
}

/// Throws if `module` has none.
TargetAttr getTarget(mlir::ModuleOp module);

/// Stands for the value of a kernel's size argument, in its variants.
inline Dim getArgumentSymbol(unsigned number) {
  return Dim::symbol(toText("arg", number));
}

/// The tensor type of an argument of a fused entry. Throws if it has none.
mlir::ShapedType getPortType(mlir::BlockArgument port);
/// Whether a fused entry takes or gives gradients.
bool hasGradientPorts(mlir::func::FuncOp entry);

inline mlir::MemRefType getBufferType(mlir::Type element) {
  return mlir::MemRefType::get(mlir::ShapedType::kDynamic, element);
}
/// A constant or a `kernel.size`.
mlir::Value getSize(mlir::ImplicitLocOpBuilder &builder, const Dim &size);
/// The type that scalar code holds an element in.
mlir::Type getScalarType(mlir::Type element);

} // namespace mod::kernel

#endif // MOD_DIALECT_KERNEL_KERNELOPS_H
