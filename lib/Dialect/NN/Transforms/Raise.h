//===- Raise.h - The rules of --nn-raise ------------------------*- C++ -*-===//
//
// A rule gets the last op of a decomposed form, and returns its replacement or
// null. A form that no rule knows still compiles, only more slowly.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_DIALECT_NN_TRANSFORMS_RAISE_H
#define MOD_LIB_DIALECT_NN_TRANSFORMS_RAISE_H

#include "mod/Dialect/NN/Builder.h"

namespace mod::nn {

mlir::Value raiseActivation(Builder &b, MapOp op);
mlir::Value raiseNorm(Builder &b, MapOp op);
mlir::Value absorbAffine(Builder &b, MapOp op);
mlir::Value raiseRope(Builder &b, MapOp op);
mlir::Value widenRope(Builder &b, ConcatOp op);
mlir::Value dropUnhiding(Builder &b, MapOp op);
mlir::Value raiseAttention(Builder &b, MatMulOp op);
mlir::Value dropRepeatedHeads(Builder &b, AttentionOp op);

/// Looks through casts from one float type to another.
mlir::Value skipCasts(mlir::Value value);

/// `coefficient` times the product of `factors`, divided by `divisors`.
struct Product {
  /// Opens products, quotients, small powers and float casts.
  explicit Product(mlir::Value value) { multiply(value, /*inverse=*/false, 0); }

  /// Whether this is `scale * x^power`, to the precision of half floats.
  bool is(double scale, mlir::Value x, unsigned power = 1) const;

  double coefficient = 1;
  SmallVector<mlir::Value> factors, divisors;

private:
  void multiply(mlir::Value value, bool inverse, unsigned depth);
};

/// If `value` is `fn` of a splat and a tensor in either order: both.
std::optional<std::pair<mlir::Value, double>> matchWithSplat(mlir::Value value,
                                                             Fn fn);

} // namespace mod::nn

#endif // MOD_LIB_DIALECT_NN_TRANSFORMS_RAISE_H
