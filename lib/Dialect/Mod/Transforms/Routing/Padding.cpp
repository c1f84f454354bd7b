//===- Padding.cpp - Which tokens are real --------------------------------===//

#include "Padding.h"

#include "RoutedClone.h"
#include "mod/Dialect/NN/Masks.h"

using namespace mod;
using namespace mod::nn;
using mlir::Value;

static bool dependsOnInput(Value value) {
  auto isInput = llvm::IsaPred<mlir::BlockArgument>;
  return isInput(value) ||
         llvm::any_of(getAncestors(value), [&](mlir::Operation *op) {
           return llvm::any_of(op->getOperands(), isInput);
         });
}

bool mod::hasPadding(AttentionOp attention) {
  return llvm::any_of(attention.getMasks(), dependsOnInput);
}

/// What one head's `mask` says of each query's own key. With a cache, the
/// queries are the last keys.
static Value getDiagonal(Builder &b, Value mask, const Dim &queries) {
  Dim batch = getDim(mask, 0), keys = getDim(mask, 2);
  if (keys == 1)
    return b.squeeze(mask, 2);
  if (getDim(mask, 1) == 1)
    return b.squeeze(b.slice(mask, 2, keys - queries, queries), 1);
  Value own = b.add(b.iota(queries, 1), keys - queries);
  return b.squeeze(b.takeAlong(mask, b.broadcast(own, {batch, queries, 1}), 2),
                   2);
}

/// Whether every mask that depends on an input shows the keys that `pick` takes
/// from it. Null if there is no such mask.
static Value findVisible(Builder &b, AttentionOp attention, const Dim &batch,
                         function_ref<Value(Value)> pick) {
  Value all;
  for (Value mask : attention.getMasks()) {
    if (!dependsOnInput(mask) || erases(mask))
      continue;
    mask = splitMaskBatch(b, attention, mask, batch);
    Value visible = pick(b.squeeze(b.slice(mask, 1, 0, 1), 1));
    if (isFloat(visible))
      visible = b.less(hidingAddend, visible);
    all = all ? b.map(Fn::And, {all, visible}) : visible;
  }
  return all;
}

Value mod::buildRealTokens(Builder &b, AttentionOp attention,
                           const Dim &batch) {
  Dim length = getDim(attention, 1);
  Value real = findVisible(b, attention, batch, [&](Value mask) {
    return getDiagonal(b, mask, length);
  });
  return real ? b.broadcast(real, {batch, length}) : real;
}

Value mod::buildEarlierTokens(Builder &b, AttentionOp attention,
                              const Dim &batch) {
  Dim length = getDim(attention, 1), keys = getDim(attention.getKey(), 1);
  bool hasCache = false;
  keys.forEachSymbol([&](const Atom *s) { hasCache |= !length.uses(s); });
  if (!hasCache)
    return {};
  Dim past = keys - length;
  Value visible = findVisible(b, attention, batch, [&](Value mask) {
    mask = b.squeeze(b.slice(mask, 1, 0, 1), 1);
    return getDim(mask, 1) == 1 ? mask : b.slice(mask, 1, 0, past);
  });
  if (!visible)
    return b.broadcast(b.sizes(past), batch);
  Value ones = b.toI64(b.broadcast(visible, {batch, past}));
  return b.squeeze(b.reduce(Reduction::Sum, ones, 1), 1);
}
