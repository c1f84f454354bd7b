//===- RoutedClone.cpp - A block's ops, on routed tokens ------------------===//

#include "RoutedClone.h"

#include "Router.h"

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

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
    for (AxisFactor *factor : {&layout.batch, &layout.token})
      if (factor->axis == getRank(op) - contracted)
        *factor = {-1, 1, 1};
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

/// The clone of a B x S x ... tensor, with just those other axes.
Value RoutedClone::getByToken(Builder &b, Value value) {
  Value rows = layouts.isInside(value)
                   ? get(value)
                   : GatherOp::create(builder, b.loc, value, route.getRows());
  return b.reshape(rows, withAxis(withAxis(getShape(value), 0, getDim(rows, 0)),
                                  1, route.getSlots()));
}

/// An expert chooses among the routed tokens instead of all. Its route keeps
/// its symbol, so whatever lies between its gather and its scatter keeps its
/// type.
Value RoutedClone::cloneForExpert(Builder &b, Value value) {
  if (!layouts.isInside(value) || clones.contains(value))
    return clones.lookup_or(value, value);
  Operation *op = value.getDefiningOp();
  auto expert = llvm::dyn_cast<RouteOp>(op);
  mlir::IRMapping operands;
  for (mlir::OpOperand &use : op->getOpOperands()) {
    bool hasTokens =
        expert ? layouts.isInside(use.get())
               : llvm::isa<GatherOp>(op) && use.getOperandNumber() == 0;
    operands.map(use.get(), hasTokens ? getByToken(b, use.get())
                                      : cloneForExpert(b, use.get()));
  }
  Value isUsed = expert ? buildUsedSlots(b, route) : Value();
  Operation *copy = builder.clone(*op, operands);
  if (expert)
    llvm::cast<RouteOp>(copy).getRealMutable().assign(isUsed);
  for (auto [old, fresh] : llvm::zip(op->getResults(), copy->getResults()))
    clones[old] = fresh;
  return clones[value];
}

Value RoutedClone::clone(Builder &b, ScatterAddOp op) {
  Value base = getByToken(b, op.getBase());
  Value rows = cloneForExpert(b, op.getRows());
  Value gates = op.getGates() ? cloneForExpert(b, op.getGates()) : Value();
  Value updates = cloneForExpert(b, op.getUpdates());
  Value sum = ScatterAddOp::create(builder, b.loc, updates, base, rows, gates);
  return b.reshape(sum, getClonedShape(op));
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
      .Case<TransposeOp, TakeOp, MatMulOp, AttentionOp, ScatterAddOp>(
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
        return b.mapLike(map, operands);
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
