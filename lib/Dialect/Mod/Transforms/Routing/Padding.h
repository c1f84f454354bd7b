//===- Padding.h - Which tokens are real ------------------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_PADDING_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_PADDING_H

#include "mod/Dialect/NN/Builder.h"

namespace mod {

/// Whether a mask of `attention` depends on an input.
bool hasPadding(nn::AttentionOp attention);

/// Which of B x S tokens are not padding, or null if all are real. A token is
/// padding if a mask that depends on an input hides it from itself.
mlir::Value buildRealTokens(nn::Builder &b, nn::AttentionOp attention,
                            const Dim &batch);

/// How many real tokens of each sequence lie in the cache, or null without one.
mlir::Value buildEarlierTokens(nn::Builder &b, nn::AttentionOp attention,
                               const Dim &batch);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_PADDING_H
