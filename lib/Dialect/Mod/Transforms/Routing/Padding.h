//===- Padding.h - Which tokens are real ------------------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_PADDING_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_PADDING_H

#include "../Analysis/Dataflow.h"
#include "mod/Dialect/NN/Builder.h"

namespace mod {

/// The inputs that have a say in which keys `attention` hides.
ValueSet getMaskInputs(nn::AttentionOp attention);

inline bool hasPadding(nn::AttentionOp attention) {
  return !getMaskInputs(attention).empty();
}

/// Whether any of the booleans along `axis` holds. The axis is dropped.
mlir::Value buildAny(nn::Builder &b, mlir::Value marks, int64_t axis);

/// Which of B x S tokens are not padding, or null if all are real. A token is
/// padding if an input hides it from every query, in every head.
mlir::Value buildRealTokens(nn::Builder &b, nn::AttentionOp attention,
                            const Dim &batch);

/// How many real tokens of each sequence lie in the cache, or null without one.
mlir::Value buildEarlierTokens(nn::Builder &b, nn::AttentionOp attention,
                               const Dim &batch);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_PADDING_H
