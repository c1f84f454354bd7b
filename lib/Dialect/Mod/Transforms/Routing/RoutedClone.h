//===- RoutedClone.h - A block's ops, on routed tokens ----------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_ROUTEDCLONE_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_ROUTEDCLONE_H

#include "TokenRows.h"

namespace mod {

/// Views a mask as B x H x S x T, even if its attention counts heads as
/// batches.
mlir::Value splitMaskBatch(nn::Builder &b, nn::AttentionOp attention,
                           mlir::Value mask, const Dim &batch);

/// One mask from two: for `recent` keys, and then for `kept` ones.
mlir::Value joinMasks(nn::Builder &b, mlir::Value first, const Dim &recent,
                      mlir::Value second, const Dim &kept);

/// The keys of a self-attention: all tokens if there is no route.
struct KeyRouting {
  RouteOp route;
  /// For the values, or null.
  mlir::Value gates;
};

/// Rebuilds a block's values for the tokens of a route. Every clone has the
/// shape B x K x what one token keeps, whatever layout the exporter chose. An
/// operand from outside that meets the token axis is a function of position,
/// and is gathered.
class RoutedClone {
public:
  /// The `dense` ops stay, for all tokens; their results are gathered.
  RoutedClone(mlir::OpBuilder &builder, const TokenLayouts &layouts,
              RouteOp route, const OpSet &dense, KeyRouting keys = {})
      : builder(builder), layouts(layouts), route(route), dense(dense),
        keys(keys) {}

  /// Throws if the value mixes tokens.
  mlir::Value get(mlir::Value value);

private:
  using Value = mlir::Value;
  Value clone(nn::Builder &b, mlir::Operation *op);
  Value cloneAlongAxis(nn::Builder &b, mlir::Operation *op);
  Value clone(nn::Builder &b, nn::TransposeOp op);
  Value clone(nn::Builder &b, nn::TakeOp op);
  Value clone(nn::Builder &b, nn::MatMulOp op);
  Value clone(nn::Builder &b, ScatterAddOp op);
  Value cloneForExpert(nn::Builder &b, Value value);
  Value getByToken(nn::Builder &b, Value value);
  Value getOperand(nn::Builder &b, Value operand, Value result);
  Value gather(nn::Builder &b, Value value, int64_t axis = 1);
  Shape getClonedShape(Value value);
  int64_t getClonedAxis(Value value, int64_t axis);

  // RoutedAttention.cpp
  Value clone(nn::Builder &b, nn::AttentionOp op);

  mlir::OpBuilder &builder;
  const TokenLayouts &layouts;
  RouteOp route;
  const OpSet &dense;
  KeyRouting keys;
  llvm::DenseMap<Value, Value> clones;
};

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_ROUTEDCLONE_H
