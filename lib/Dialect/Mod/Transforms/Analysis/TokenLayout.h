//===- TokenLayout.h - Where a tensor keeps its tokens ----------*- C++ -*-===//
//
// Exporters merge and transpose the batch and token axes freely: B*S rows for a
// Gemm, S x B*H for an attention. Sizes cannot tell axes apart, so a layout
// follows them from the block's input, op by op.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_TOKENLAYOUT_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_TOKENLAYOUT_H

#include "Blocks.h"

namespace mod {

/// A factor of an axis: coordinate `c` on `axis` has `c / stride % size` here.
struct AxisFactor {
  int64_t axis;
  Dim stride, size;
  bool operator==(const AxisFactor &) const = default;
};

struct TokenLayout {
  /// A static size of 1 is nowhere in particular, and has axis -1.
  AxisFactor batch, token;
  bool operator==(const TokenLayout &) const = default;

  bool isOn(int64_t axis) const {
    return batch.axis == axis || token.axis == axis;
  }
  /// The layout after `count` axes are inserted at `axis`.
  TokenLayout insertAxes(int64_t axis, int64_t count) const;
  /// What is left of each axis of `shape` for one token.
  Shape getTokenShape(ArrayRef<Dim> shape) const;
  /// The axes that one token keeps: not those that are only batch and token.
  SmallVector<int64_t> getKeptAxes(ArrayRef<Dim> shape) const;
};

/// The layouts of a block's values.
class TokenLayouts {
public:
  /// Refuses if the input's layout cannot be found.
  static llvm::Expected<TokenLayouts> find(const TransformerBlock &block,
                                           const OpSet &ops);

  /// Whether `value` depends on the block's input.
  bool isInside(mlir::Value value) const { return entries.contains(value); }
  /// Refuses, naming the node at fault, if `value` mixes tokens.
  llvm::Error checkApart(mlir::Value value) const;
  /// Throws in that case.
  const TokenLayout &get(mlir::Value value) const;

  /// The layout of the results of `op`, unless it mixes tokens.
  std::optional<TokenLayout> infer(mlir::Operation *op) const;
  void record(mlir::Value value, TokenLayout layout) {
    entries[value] = {std::move(layout)};
  }

private:
  struct Entry {
    std::optional<TokenLayout> layout;
    mlir::Operation *culprit = nullptr;
  };
  void propagate(const OpSet &ops);
  std::optional<TokenLayout> inferBroadcast(mlir::Operation *op) const;
  bool readsOnly(mlir::Value value, ArrayRef<Dim> index,
                 ArrayRef<Dim> tokens) const;
  bool isRoutableMask(nn::AttentionOp attention, mlir::Value mask) const;

  nn::AttentionOp selfAttention;
  llvm::DenseMap<mlir::Value, Entry> entries;
};

/// The axis that `op` slices, joins, indexes or reduces, if there is one.
std::optional<int64_t> getActiveAxis(mlir::Operation *op);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_TOKENLAYOUT_H
