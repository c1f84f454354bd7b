//===- Formulas.h - Ops as simpler ones -------------------------*- C++ -*-===//

#ifndef MOD_DIALECT_NN_FORMULAS_H
#define MOD_DIALECT_NN_FORMULAS_H

#include "mod/Dialect/NN/Builder.h"

namespace mod::nn {

mlir::Value expandRope(Builder &b, RopeOp op);
/// The formula of `nn.dequantize`, for any number of leading axes. `block` is
/// along the last.
mlir::Value expandCodes(Builder &b, mlir::Value codes, mlir::Value scales,
                        mlir::Value zeros, int64_t bits, int64_t block);
/// `x`, which is B x G x T x d, with each group once for each of its `heads`. A
/// single group stays, to broadcast.
mlir::Value repeatGroups(Builder &b, mlir::Value x, const Dim &heads);

/// The scaled `scores` of an attention `op`, under its softcap and its clamp.
template <typename Op>
mlir::Value capScores(Builder &b, Op op, mlir::Value scores) {
  if (op.getSoftcap()) {
    double cap = op.getSoftcap()->convertToDouble();
    scores = b.mul(b.map(Fn::Tanh, b.div(scores, cap)), cap);
  }
  std::optional<ArrayRef<float>> bounds = op.getClamp();
  return bounds ? b.clamp(scores, bounds->front(), bounds->back()) : scores;
}

/// Expresses every convolution and RoPE by simpler ops.
void decompose(mlir::func::FuncOp model);

} // namespace mod::nn

#endif // MOD_DIALECT_NN_FORMULAS_H
