//===- RoutedClone.h - A block's ops, on routed tokens ----------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTEDCLONE_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTEDCLONE_H

#include "Options.h"
#include "TokenLayout.h"
#include "mod/Dialect/NN/Builder.h"

namespace mod {

/// Views `value`, which broadcasts to `shape`, as B x S x what one token keeps.
/// B and S are 1 where the value does not vary along them.
mlir::Value toTokenMajor(nn::Builder &b, mlir::Value value, ArrayRef<Dim> shape,
                         const TokenLayout &layout);

/// Views a mask as B x H x S x T, even if its attention counts heads as
/// batches.
mlir::Value splitMaskBatch(nn::Builder &b, nn::AttentionOp attention,
                           mlir::Value mask, const Dim &batch);

/// Rebuilds a block's values for the tokens of a route. Every clone has the
/// shape B x K x what one token keeps, whatever layout the exporter chose. An
/// operand from outside that meets the token axis is a function of position,
/// and is gathered.
class RoutedClone {
public:
  /// The `dense` ops stay, for all tokens; their results are gathered.
  RoutedClone(mlir::OpBuilder &builder, const TokenLayouts &layouts,
              RouteOp route, Keys keys, const OpSet &dense)
      : builder(builder), layouts(layouts), route(route), keys(keys),
        dense(dense) {}

  /// Throws if the value mixes tokens.
  mlir::Value get(mlir::Value value);

private:
  using Value = mlir::Value;
  Value clone(nn::Builder &b, mlir::Operation *op);
  Value cloneAlongAxis(nn::Builder &b, mlir::Operation *op);
  Value clone(nn::Builder &b, nn::TransposeOp op);
  Value clone(nn::Builder &b, nn::TakeOp op);
  Value clone(nn::Builder &b, nn::MatMulOp op);
  Value clone(nn::Builder &b, nn::AttentionOp op);
  Value getOperand(nn::Builder &b, Value operand, Value result);
  Value gather(nn::Builder &b, Value value, int64_t axis = 1);
  Shape getClonedShape(Value value);
  int64_t getClonedAxis(Value value, int64_t axis);

  mlir::OpBuilder &builder;
  const TokenLayouts &layouts;
  RouteOp route;
  Keys keys;
  const OpSet &dense;
  llvm::DenseMap<Value, Value> clones;
};

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTEDCLONE_H
