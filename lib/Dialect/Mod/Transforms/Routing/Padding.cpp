//===- Padding.cpp - Which tokens are real --------------------------------===//

#include "Padding.h"

#include "../Analysis/Causality.h"
#include "RoutedClone.h"
#include "mod/Dialect/NN/Masks.h"

#include "mlir/Analysis/TopologicalSortUtils.h"
#include "mlir/IR/IRMapping.h"

using namespace mod;
using namespace mod::nn;
using mlir::Value;

/// The masks that an input can hide some keys with.
static SmallVector<Value> getPaddingMasks(AttentionOp attention) {
  return llvm::filter_to_vector(attention.getMasks(), [&](Value mask) {
    return !erases(mask) && !getInputs(mask).empty() &&
           getDim(mask, 3) == getDim(attention.getKey(), 1);
  });
}

ValueSet mod::getMaskInputs(AttentionOp attention) {
  return getInputs(getPaddingMasks(attention));
}

Value mod::buildAny(Builder &b, Value marks, int64_t axis) {
  if (getDim(marks, axis) != 1)
    marks = b.less(0, b.reduce(Reduction::Sum, b.toI64(marks), axis));
  return b.squeeze(marks, axis);
}

static Value isShown(Builder &b, Value mask) {
  return isFloat(mask) ? b.less(hidingAddend, mask) : mask;
}

/// Whether `mask` shows a token to itself when the inputs are all ones, all
/// zeros or full lengths, at the few places that are tried. It may be unknown.
static std::optional<bool> showsOwnKey(AttentionOp attention, Value mask) {
  if (getDim(mask, 2) == 1)
    return true;
  Sizes sizes = Sizes::getFew(attention);
  int64_t last = std::min(sizes(getDim(attention, 1)), Sizes::few) - 1;
  for (double fill : {int64_t(1), int64_t(0), Sizes::few}) {
    for (Value input : getInputs(mask))
      sizes.fills[input] = fill;
    auto isHidden = [&](int64_t token) {
      return hidesKey(mask, token, token, sizes);
    };
    if (isHidden(0) || isHidden(last))
      continue;
    if (evaluate(mask, getBroadcastIndex(mask, {0, 0, last, last}), &sizes))
      return true;
    return std::nullopt;
  }
  return false;
}

/// What one head's `mask` says of each query's own key. With a cache, the
/// queries are the last keys.
static Value getDiagonal(Builder &b, Value mask, const Dim &queries) {
  Dim batch = getDim(mask, 0), keys = getDim(mask, 2);
  if (getDim(mask, 1) == 1)
    return b.squeeze(b.slice(mask, 2, keys - queries, queries), 1);
  Value own = b.add(b.iota(queries, 1), keys - queries);
  return b.squeeze(b.takeAlong(mask, b.broadcast(own, {batch, queries, 1}), 2),
                   2);
}

/// `mask`, were every input filled with `number`.
static Value fillInputs(Builder &b, Value mask, double number) {
  mlir::IRMapping copies;
  for (Value input : getInputs(mask))
    copies.map(input, b.fill(number, getShape(input), getElement(input)));
  for (mlir::Operation *op : mlir::topologicalSort(getAncestors(mask)))
    b.builder.clone(*op, copies);
  return copies.lookup(mask);
}

/// Which of the queries' own tokens `mask` does not make padding.
static Value findReal(Builder &b, AttentionOp attention, Value mask,
                      const Dim &batch) {
  Dim length = getDim(attention, 1);
  // If the inputs say one thing of each token, it is enough to ask the token.
  // A bias that is computed from the tokens hides nothing itself.
  bool isBias = llvm::any_of(getAncestors(mask), llvm::IsaPred<MatMulOp>);
  std::optional<bool> seesItself = isBias ? true : showsOwnKey(attention, mask);
  auto isPerToken = [](Value input) { return getRank(input) <= 2; };
  bool asksOne = isBias || (seesItself.value_or(true) &&
                            llvm::all_of(getInputs(mask), isPerToken));
  auto findSeen = [&](Value shows) {
    shows = splitMaskBatch(b, attention, shows, batch);
    if (asksOne)
      return isShown(
          b, getDiagonal(b, b.squeeze(b.slice(shows, 1, 0, 1), 1), length));
    shows = isShown(b, b.slice(shows, 3, getDim(shows, 3) - length, length));
    return buildAny(b, buildAny(b, shows, 2), 1);
  };
  if (asksOne && seesItself.has_value())
    return findSeen(mask);
  // What no input shows is hidden by the model's own structure.
  Value canBeSeen = b.map(Fn::Or, {findSeen(fillInputs(b, mask, 0)),
                                   findSeen(fillInputs(b, mask, 1))});
  Value real = b.map(Fn::Or, {findSeen(mask), b.map(Fn::Not, canBeSeen)});
  if (seesItself.value_or(true))
    return real;
  // A real query may then see no key, and so weigh the padded ones too.
  Value shows = isShown(b, splitMaskBatch(b, attention, mask, batch));
  Value isBlind = b.map(Fn::Not, buildAny(b, shows, 3));
  return b.map(Fn::Or,
               {real, b.unsqueeze(buildAny(b, buildAny(b, isBlind, 2), 1), 1)});
}

/// Whether what `find` gives holds for every padding mask. Null if there is
/// none.
static Value findForAll(Builder &b, AttentionOp attention,
                        function_ref<Value(Value)> find) {
  Value all;
  for (Value mask : getPaddingMasks(attention))
    all = all ? b.map(Fn::And, {all, find(mask)}) : find(mask);
  return all;
}

Value mod::buildRealTokens(Builder &b, AttentionOp attention,
                           const Dim &batch) {
  Value real = findForAll(b, attention, [&](Value mask) {
    return findReal(b, attention, mask, batch);
  });
  return real ? b.broadcast(real, {batch, getDim(attention, 1)}) : real;
}

Value mod::buildEarlierTokens(Builder &b, AttentionOp attention,
                              const Dim &batch) {
  Dim length = getDim(attention, 1), keys = getDim(attention.getKey(), 1);
  bool hasCache = false;
  keys.forEachSymbol([&](const Atom *s) { hasCache |= !length.uses(s); });
  if (!hasCache)
    return {};
  Dim past = keys - length;
  Value visible = findForAll(b, attention, [&](Value mask) {
    mask = splitMaskBatch(b, attention, mask, batch);
    mask = b.slice(b.slice(b.slice(mask, 1, 0, 1), 2, 0, 1), 3, 0, past);
    return isShown(b, b.reshape(mask, {getDim(mask, 0), past}));
  });
  if (!visible)
    return b.broadcast(b.sizes(past), batch);
  Value ones = b.toI64(b.broadcast(visible, {batch, past}));
  return b.squeeze(b.reduce(Reduction::Sum, ones, 1), 1);
}
