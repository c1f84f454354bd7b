//===- RoutedClone.cpp - A block's ops, on routed tokens ------------------===//

#include "RoutedClone.h"

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

Value mod::toTokenMajor(Builder &b, Value value, ArrayRef<Dim> shape,
                        const TokenLayout &layout) {
  value = b.raiseRank(value, int64_t(shape.size()));
  Shape own = getShape(value), split = {1, 1}, result = {1, 1};
  SmallVector<int64_t> order = {0, 1};

  // Split each axis around the places on it. Two leading axes of size 1 stand
  // in for places that the value does not have.
  for (auto [axis, extent] : llvm::enumerate(own)) {
    SmallVector<std::pair<int, Place>> places;
    for (const auto &[which, place] :
         {std::pair(0, layout.batch), {1, layout.token}})
      if (place.axis == int64_t(axis) && extent != 1)
        places.emplace_back(which, place);
    if (places.size() == 2 && !places[0].second.stride.divideExactly(
                                  layout.token.stride * layout.token.size))
      std::swap(places[0], places[1]);
    Dim rest = extent;
    for (auto &[which, place] : places) {
      order.push_back(int64_t(split.size()));
      split.push_back(floorDiv(rest, place.stride * place.size));
      order.push_back(std::exchange(order[which], int64_t(split.size())));
      split.push_back(result[which] = place.size);
      rest = place.stride;
    }
    order.push_back(int64_t(split.size()));
    split.push_back(rest);
  }
  Shape left = layout.getTokenShape(own);
  for (int64_t axis : layout.getKeptAxes(shape))
    result.push_back(left[axis]);

  // Transpose only the axes that hold data.
  Shape filled = llvm::filter_to_vector(split, [](auto &d) { return d != 1; });
  SmallVector<int64_t> permutation;
  for (int64_t axis : order)
    if (split[axis] != 1)
      permutation.push_back(axis -
                            std::count(split.begin(), split.begin() + axis, 1));
  return b.reshape(b.transpose(b.reshape(value, filled), permutation), result);
}

Value mod::splitMaskBatch(Builder &b, AttentionOp attention, Value mask,
                          const Dim &batch) {
  Dim folded = floorDiv(getDim(attention, 0), batch),
      heads = getDim(attention, 2);
  if (folded == 1 || getDim(mask, 0) * getDim(mask, 1) == 1)
    return mask;
  mask = b.broadcast(mask,
                     {batch * folded, heads, getDim(mask, 2), getDim(mask, 3)});
  return b.reshapeAxes(mask, 0, 2, {batch, folded * heads});
}

Value RoutedClone::gather(Builder &b, Value value, int64_t axis) {
  if (getDim(value, axis) == 1)
    return value;
  Value rows = GatherOp::create(builder, b.loc, b.swapAxes(value, 1, axis),
                                route.getRows());
  return b.swapAxes(rows, 1, axis);
}

Shape RoutedClone::getClonedShape(Value value) {
  const TokenLayout &layout = layouts.get(value);
  Shape shape = getShape(route.getRows());
  Shape left = layout.getTokenShape(getShape(value));
  for (int64_t axis : layout.getKeptAxes(getShape(value)))
    shape.push_back(left[axis]);
  return shape;
}

int64_t RoutedClone::getClonedAxis(Value value, int64_t axis) {
  return 2 + llvm::count_if(layouts.get(value).getKeptAxes(getShape(value)),
                            [&](int64_t kept) { return kept < axis; });
}

/// An operand that broadcasts to `result`, as one that broadcasts to its clone.
Value RoutedClone::getOperand(Builder &b, Value operand, Value result) {
  if (layouts.isInside(operand))
    return b.reshapeAxes(get(operand), 2, 2,
                         Shape(getRank(result) - getRank(operand), 1));
  const TokenLayout &layout = layouts.get(result);
  if (std::max(layout.batch.axis, layout.token.axis) <
      getRank(result) - getRank(operand))
    return operand;
  return gather(b, toTokenMajor(b, operand, getShape(result), layout));
}

Value RoutedClone::clone(Builder &b, TransposeOp op) {
  SmallVector<int64_t> permutation = {0, 1};
  for (int64_t axis : layouts.get(op).getKeptAxes(getShape(op.getResult())))
    permutation.push_back(
        getClonedAxis(op.getInput(), op.getPermutation()[axis]));
  return b.transpose(get(op.getInput()), permutation);
}

Value RoutedClone::clone(Builder &b, TakeOp op) {
  if (layouts.isInside(op.getInput()))
    return b.take(get(op.getInput()), op.getIndices(),
                  getClonedAxis(op.getInput(), op.getAxis()));
  Value taken = b.take(op.getInput(), get(op.getIndices()), op.getAxis());
  auto permutation = llvm::to_vector(llvm::seq(getRank(taken)));
  std::rotate(permutation.begin(), permutation.begin() + op.getAxis(),
              permutation.begin() + op.getAxis() + 2);
  return b.transpose(taken, permutation);
}

Value RoutedClone::clone(Builder &b, MatMulOp op) {
  if (!layouts.isInside(op.getRhs()) && getRank(op.getRhs()) == 2)
    return b.matmul(get(op.getLhs()), op.getRhs());

  // One product per token, of operands that keep all their axes.
  SmallVector<Value> operands;
  for (auto [operand, contracted] :
       {std::pair<Value, int64_t>(op.getLhs(), 1), {op.getRhs(), 2}}) {
    TokenLayout layout = layouts.get(op);
    for (Place *place : {&layout.batch, &layout.token})
      if (place->axis == getRank(op) - contracted)
        *place = {-1, 1, 1};
    Value raised = b.raiseRank(operand, getRank(op));
    Shape shape = getShape(raised);
    Value rows = layouts.isInside(operand)
                     ? get(operand)
                     : gather(b, toTokenMajor(b, raised, shape, layout));
    operands.push_back(
        b.reshapeAxes(rows, 2, getRank(rows), layout.getTokenShape(shape)));
  }
  return b.reshape(b.matmul(operands[0], operands[1]), getClonedShape(op));
}

Value RoutedClone::clone(Builder &b, AttentionOp op) {
  const TokenLayout &layout = layouts.get(op);
  bool routesKeys = keys == Keys::Routed && layouts.isInside(op.getKey());
  auto prepare = [&](Value x, bool routed) {
    require(!routed || (layouts.isInside(x) && layouts.get(x) == layout),
            "the keys of ", describe(op), " are not its queries' tokens");
    TokenLayout own = {layout.batch, {1, 1, getDim(x, 1)}};
    x = routed ? get(x) : toTokenMajor(b, x, getShape(x), own);
    Shape shape = getShape(x);
    Dim heads = product(ArrayRef(shape).drop_front(2).drop_back());
    return b.reshapeAxes(x, 2, getRank(x) - 1, heads);
  };
  Value q = prepare(op.getQuery(), true);
  Value k = prepare(op.getKey(), routesKeys);
  Value v = prepare(op.getValue(), routesKeys);

  SmallVector<Value> masks;
  for (Value mask : op.getMasks()) {
    mask = gather(b, splitMaskBatch(b, op, mask, layout.batch.size), 2);
    masks.push_back(routesKeys ? gather(b, mask, 3) : mask);
  }
  if (routesKeys) {
    Value counts = b.reshapeAxes(route.getCounts(), 1, 1, {1, 1, 1});
    masks.push_back(b.less(b.iota(route.getSlots()), counts));
  }
  double softcap = op.getSoftcap() ? op.getSoftcap()->convertToDouble() : 0;
  double dropout = op.getDropout() ? op.getDropout()->convertToDouble() : 0;
  Value result = b.attention(q, k, v, masks, op.getScale().convertToDouble(),
                             softcap, dropout);
  return b.reshape(result, getClonedShape(op));
}

Value RoutedClone::cloneAlongAxis(Builder &b, Operation *op) {
  Value result = op->getResult(0);
  Shape shape = getClonedShape(result);
  int64_t axis = getClonedAxis(result, *getActiveAxis(op));
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    Value rows = getOperand(b, operand, result);
    if (!llvm::isa<ConcatOp, TakeAlongOp>(op))
      return rows;
    Shape full = shape;
    full[axis] = getDim(operand, *getActiveAxis(op));
    return b.broadcast(rows, full);
  });
  Operation *copy = builder.clone(*op);
  copy->setOperands(operands);
  copy->getResult(0).setType(getTensorType(shape, getElement(result)));
  if (op->hasAttr("axis"))
    copy->setAttr("axis", builder.getI64IntegerAttr(axis));
  return copy->getResult(0);
}

Value RoutedClone::clone(Builder &b, Operation *op) {
  Value result = op->getResult(0);
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case<TransposeOp, TakeOp, MatMulOp, AttentionOp>(
          [&](auto known) { return clone(b, known); })
      .Case([&](ReshapeOp reshape) {
        return b.reshape(get(reshape.getInput()), getClonedShape(result));
      })
      .Case([&](BroadcastOp broadcast) {
        return b.broadcast(getOperand(b, broadcast.getInput(), result),
                           getClonedShape(result));
      })
      .Case([&](MapOp map) {
        SmallVector<Operand> operands;
        for (Value input : map.getInputs())
          operands.emplace_back(getOperand(b, input, result));
        return map.getFn() == Fn::Cast
                   ? b.cast(operands[0].tensor, getElement(map))
                   : b.map(map.getFn(), operands);
      })
      .Default([&](Operation *) { return cloneAlongAxis(b, op); });
}

Value RoutedClone::get(Value value) {
  if (Value known = clones.lookup(value))
    return known;
  const TokenLayout &layout = layouts.get(value);
  Operation *op = value.getDefiningOp();
  bool isInput = !op || llvm::none_of(op->getOperands(), [&](Value operand) {
    return layouts.isInside(operand);
  });
  Builder b(builder, isInput ? route.getLoc() : op->getLoc());
  Value rows =
      isInput || dense.contains(op)
          ? GatherOp::create(builder, b.loc,
                             toTokenMajor(b, value, getShape(value), layout),
                             route.getRows())
          : clone(b, op);
  return clones[value] = rows;
}
