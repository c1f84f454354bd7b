//===- Positions.cpp - Functions of position, apart from activations ------===//

#include "Positions.h"

#include "../Analysis/Causality.h"
#include "../Analysis/Dataflow.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

Value mod::takeRowsAlong(Builder &b, Value x, int64_t axis, Value positions) {
  return b.swapAxes(b.takeRows(b.swapAxes(x, 1, axis), positions), 1, axis);
}

//===----------------------------------------------------------------------===//
// Telling the two apart
//===----------------------------------------------------------------------===//

/// RoPE's angles are such a product, and a map is computed only where needed.
static Value expandOuterProduct(Builder &b, MatMulOp op) {
  return getDim(op.getLhs(), -1) == 1 ? b.mul(op.getLhs(), op.getRhs())
                                      : Value();
}

void Positions::findActivations(mlir::func::FuncOp model) {
  // Of the inputs, only those with one number per token are kept as a history.
  llvm::DenseSet<Value> given(llvm::from_range, model.getArguments());
  for (Value input : model.getArguments())
    if (usesSymbol(input, length) && getShape(input) != Shape{batch, length})
      activations.insert(input);
  Shape slots;
  for (Operation &op : model.front().without_terminator()) {
    auto takesAny = [&](const llvm::DenseSet<Value> &values) {
      return llvm::any_of(op.getOperands(),
                          [&](Value v) { return values.contains(v); });
    };
    if (auto route = llvm::dyn_cast<RouteOp>(op))
      slots.push_back(route.getSlots());
    if (takesAny(given))
      given.insert_range(op.getResults());
    if (takesAny(activations) || llvm::isa<AttentionOp>(op) ||
        (takesAny(given) && llvm::isa<NormOp, MatMulOp, ConvOp>(op)) ||
        llvm::any_of(slots, [&](const Dim &k) {
          return usesSymbol(op.getResult(0), k);
        }))
      activations.insert_range(op.getResults());
  }
}

/// Whether `value` only ends up, through sums and views, as indices.
static bool isOffset(Value value) {
  return llvm::all_of(value.getUses(), [](mlir::OpOperand &use) {
    Operation *user = use.getOwner();
    if (llvm::isa<TakeOp>(user))
      return use.getOperandNumber() == 1;
    return user->getNumResults() == 1 &&
           (isView(user) || getMap(user->getResult(0), Fn::Add)) &&
           isOffset(user->getResult(0));
  });
}

/// Whether `op` is only the stride of a flattened tensor's rows.
static bool isStride(Operation &op) {
  return llvm::isa<ConstantOp>(op) &&
         llvm::all_of(op.getUsers(), [](Operation *user) {
           auto map = llvm::dyn_cast<MapOp>(user);
           return map && map.getFn() == Fn::Mul && isOffset(map);
         });
}

/// Whether `op` sums an input, whose history is 0 past a sequence's own length.
static bool sumsInput(Operation &op) {
  auto sum = llvm::dyn_cast<ReduceOp>(op);
  if (!sum || sum.getKind() != Reduction::Sum)
    return false;
  Value x = sum.getInput();
  while (x.getDefiningOp() && isPassive(x.getDefiningOp()))
    x = x.getDefiningOp()->getOperand(0);
  return !x.getDefiningOp();
}

/// Whether `op` has `length` as a number, or combines that many elements.
static bool takesLength(Operation &op, const Dim &length) {
  auto usesLength = [&](const Dim &d) { return d.uses(length.getSymbol()); };
  if (llvm::isa<ReduceOp, SoftmaxOp, ArgSortOp, MatMulOp, NormOp>(op))
    return mixesTokens(&op, usesLength);
  return llvm::any_of(op.getAttrs(), [&](mlir::NamedAttribute attribute) {
    auto dims = llvm::dyn_cast<DimsAttr>(attribute.getValue());
    return dims && llvm::any_of(dims.getValue(), usesLength);
  });
}

bool mod::readsSize(Operation &op, const Dim &size) {
  return takesLength(op, size) && !isStride(op) && !sumsInput(op);
}

Positions::Positions(mlir::func::FuncOp model, const Dim &batch,
                     const Dim &length, const Dim &total)
    : batch(batch), length(length), total(total) {
  rewriteEach(model, expandOuterProduct);
  findActivations(model);
  replaceSymbolIn(model, length, total);
  for (Value input : model.getArguments())
    if (!isActivation(input))
      replaceSymbolIn(input, length, total);
  for (Operation &op : model.front().without_terminator())
    if (!isActivation(op.getResult(0))) {
      isLengthRead |= readsSize(op, length);
      replaceSymbolIn(&op, length, total);
    }
}

//===----------------------------------------------------------------------===//
// Masks
//===----------------------------------------------------------------------===//

/// A coordinate along one of a mask's four axes, as in `getGeneralIndex`.
static Dim getCoordinate(int64_t axis, const Dim &extent) {
  return Dim::variable(toText("#", axis), extent);
}

/// Which axis that was.
static int64_t getAxis(const Dim &coordinate) {
  require(coordinate.getSymbol(), "its mask mixes its axes after routing");
  return coordinate.getSymbol()->name.back() - '0';
}

/// `value` at `index`, laid out as a mask, with each slot taken for a position.
Value Positions::unroute(Builder &b, Value value, Index index,
                         unsigned run) const {
  if (!isActivation(value)) {
    auto order = llvm::to_vector(llvm::seq(getRank(value)));
    auto getPlace = [&](int64_t i) {
      return index[i] == 0 ? -1 : getAxis(index[i]);
    };
    llvm::sort(order, [&](int64_t i, int64_t j) {
      return std::pair(getPlace(i), i) < std::pair(getPlace(j), j);
    });
    Shape shape(4, 1);
    for (int64_t i : order)
      if (index[i] != 0)
        shape[getPlace(i)] = getDim(value, i);
    return b.reshape(b.transpose(value, order), shape);
  }
  Operation *op = value.getDefiningOp();
  if (isView(op))
    return unroute(b, op->getOperand(0), getSourceIndex(op, index), run);
  if (auto gather = llvm::dyn_cast_if_present<GatherOp>(op)) {
    index[1] = getCoordinate(getAxis(index[1]), length);
    return unroute(b, gather.getSource(),
                   getBroadcastIndex(gather.getSource(), index), run);
  }
  if (auto runs = llvm::dyn_cast_if_present<ConcatOp>(op);
      runs && op->getNumOperands() == 2 &&
      getAxis(index[runs.getAxis()]) == 3) {
    Value part = op->getOperand(run);
    index[runs.getAxis()] = getCoordinate(3, getDim(part, runs.getAxis()));
    return unroute(b, part, index, run);
  }
  // Every cached key is in use, so `slot < count` holds.
  if (llvm::isa_and_present<IotaOp, RouteOp>(op))
    return b.raiseRank(b.scalar(Dim(llvm::isa<RouteOp>(op)), getElement(value)),
                       4);
  auto map = llvm::dyn_cast_if_present<MapOp>(op);
  require(bool(map), "its mask is not a function of position");
  SmallVector<Operand> operands;
  for (Value input : map.getInputs())
    operands.emplace_back(
        unroute(b, input, getBroadcastIndex(input, index), run));
  return b.mapLike(map, operands);
}

Value Positions::getWholeMask(Builder &b, Value mask, unsigned run) const {
  return unroute(b, mask, getGeneralIndex(getShape(mask)), run);
}

//===----------------------------------------------------------------------===//
// Everything else
//===----------------------------------------------------------------------===//

Value Positions::read(Builder &b, mlir::OpOperand &use, Value positions) const {
  // Each sequence has positions of its own, so the result needs a batch axis.
  // Where the value broadcasts, its user says which axis that is.
  Value x = use.get();
  Operation *user = use.getOwner();
  Shape frame = replaceSymbol(getShape(x), total, length);
  if (std::optional<double> number = getSplat(x); number && isFloat(x))
    return b.fill(*number, frame, getElement(x));
  if (llvm::isa<MapOp, RopeOp>(user))
    frame = getShape(user->getResult(0));
  if (llvm::isa<GatherOp>(user))
    frame[0] = batch;
  x = b.raiseRank(x, std::ssize(frame));
  Shape shape = getShape(x);
  const Dim *sequences = llvm::find_if(frame, [&](const Dim &size) {
    return batch != 1 && size.uses(batch.getSymbol());
  });
  require(batch == 1 || sequences != frame.end(),
          "it treats all sequences' positions alike");
  int64_t axis = batch == 1 ? 0 : sequences - frame.begin();

  // That axis may hold heads or tokens too.
  Dim inner = floorDiv(frame[axis].replace(length, total), batch);
  if (batch == 1 || inner != 1) {
    Dim merged = batch == 1 ? shape[axis] : batch * inner;
    x = b.broadcast(x, withAxis(shape, axis, merged));
    x = b.reshapeAxes(x, axis, axis + 1, {batch, floorDiv(merged, batch)});
    shape[axis] = merged;
  } else {
    shape[axis] = batch;
  }
  x = b.swapAxes(x, 0, axis);
  Shape split = getShape(x);
  int64_t tokens = llvm::find(split, total) - split.begin();
  require(tokens < getRank(x) &&
              !product(withAxis(split, tokens, 1)).uses(total.getSymbol()),
          "it takes a function of position of shape ", toString(shape));
  x = b.swapAxes(takeRowsAlong(b, x, tokens, positions), 0, axis);
  return b.reshape(x, replaceSymbol(shape, total, length));
}
