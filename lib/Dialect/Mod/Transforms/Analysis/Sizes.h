//===- Sizes.h - Numbers for a model's symbols ------------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_SIZES_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_SIZES_H

#include "mod/Dialect/NN/Evaluate.h"

namespace mod {

/// Values for a model's symbols, under which its masks can be evaluated.
struct Sizes final : nn::Probe {
  /// Enough for a mask to show its pattern.
  static constexpr int64_t few = 4;
  /// A few sequences of a few tokens for `attention`, and an empty cache.
  static Sizes getFew(nn::AttentionOp attention);

  int64_t operator()(const Dim &dim) const;
  Dim bind(const Dim &size) const override { return (*this)(size); }
  double getFill(mlir::Value input) const override {
    return fills.lookup_or(input, 1);
  }
  /// As if every token were selected.
  std::optional<nn::Scalar> guess(mlir::Operation *op,
                                  ArrayRef<Dim> index) const override;

  llvm::DenseMap<const Atom *, int64_t> values;
  /// That of any other symbol, such as a cache's length.
  int64_t otherwise = 0;
  /// Any other input is all ones.
  llvm::DenseMap<mlir::Value, double> fills;
};

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_SIZES_H
