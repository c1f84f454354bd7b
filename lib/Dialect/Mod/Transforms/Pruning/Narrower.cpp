//===- Narrower.cpp - Computing only part of a tensor ---------------------===//

#include "Narrower.h"

#include "../Weights/NewWeights.h"
#include "Channels.h"
#include "mod/Dialect/NN/WeightView.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

Indices mod::expandRuns(const Indices &indices, int64_t length) {
  Indices expanded;
  for (int64_t index : indices)
    llvm::append_range(expanded,
                       llvm::seq(index * length, (index + 1) * length));
  return expanded;
}

/// The inverse, if the indices are whole runs.
static std::optional<Indices> contractRuns(const Indices &indices,
                                           int64_t length) {
  Indices runs;
  for (size_t i = 0; i < indices.size(); i += length)
    runs.push_back(indices[i] / length);
  return expandRuns(runs, length) == indices ? std::optional(runs)
                                             : std::nullopt;
}

static Shape resize(Value x, int64_t axis, const Indices &indices) {
  Shape shape = getShape(x);
  shape[axis] = std::ssize(indices);
  return shape;
}

static Dim getStride(Value x, int64_t axis) {
  return product(ArrayRef(getShape(x)).drop_front(axis + 1));
}

static std::optional<int64_t> divide(const Dim &a, const Dim &b) {
  std::optional<Dim> quotient = a.divideExactly(b);
  return quotient ? quotient->getConstant() : std::nullopt;
}

HostTensor mod::takeData(Builder &b, Value view, int64_t axis,
                         const Indices &indices) {
  WeightView whole(b.raiseRank(view, 2));
  Matrix source = whole.getMatrix();
  Indices places[] = {expandRuns({0}, whole.shape[0]),
                      expandRuns({0}, whole.shape[1])};
  places[axis + 2 - getRank(view)] = indices;
  std::vector<float> elements;
  elements.reserve(places[0].size() * places[1].size());
  for (int64_t row : places[0])
    for (int64_t column : places[1])
      elements.push_back(source.getFloat(row, column));
  int64_t shape[] = {std::ssize(places[0]), std::ssize(places[1])};
  return HostTensor::ofFloats(ArrayRef(shape).take_back(getRank(view)),
                              elements)
      .convert(getDType(getElement(view)));
}

Value Narrower::take(Value x, int64_t axis, const Indices &indices) {
  Value &result = taken[{x.getAsOpaquePointer(), axis, indices}];
  if (!result && x.getDefiningOp())
    result = pass(x, axis, indices);
  if (!result)
    result = b.take(x, b.sizes(Shape(indices.begin(), indices.end())), axis);
  return result;
}

Value Narrower::takeIfVarying(Value x, int64_t axis, const Indices &indices) {
  return axis < 0 || getDim(x, axis) == 1 ? x : take(x, axis, indices);
}

Value Narrower::pass(Value x, int64_t axis, const Indices &indices) {
  Operation *op = x.getDefiningOp();
  llvm::SaveAndRestore location(b.loc, op->getLoc());
  if (getRank(x) <= 2 && isFloatWeight(x)) {
    std::string name = toText(prefix, WeightView(x).weight.getName());
    if (int earlier = copies[name]++)
      name += toText(".", earlier);
    return addWeight(b, name, takeData(b, x, axis, indices));
  }
  bool isLast = axis == getRank(x) - 1;
  if (auto reshape = llvm::dyn_cast<ReshapeOp>(op))
    return passReshape(reshape, axis, indices);
  if (auto transpose = llvm::dyn_cast<TransposeOp>(op))
    return b.transpose(
        take(transpose.getInput(), transpose.getPermutation()[axis], indices),
        transpose.getPermutation());
  if (auto product = llvm::dyn_cast<MatMulOp>(op); product && isLast)
    return b.matmul(
        product.getLhs(),
        take(product.getRhs(), getRank(product.getRhs()) - 1, indices));
  if (auto attention = llvm::dyn_cast<AttentionOp>(op); attention && axis == 2)
    return passAttention(attention, indices);
  auto slice = llvm::dyn_cast<SliceOp>(op);
  if (slice && slice.getAxis() == axis) {
    std::optional<int64_t> start = slice.getStart().getValue()[0].getConstant();
    Indices shifted = indices;
    for (int64_t &index : shifted)
      index = start.value_or(0) + index * slice.getStep();
    return start ? take(slice.getInput(), axis, shifted) : Value();
  }
  auto concat = llvm::dyn_cast<ConcatOp>(op);
  if (slice || llvm::isa<MapOp, BroadcastOp>(op) ||
      (llvm::isa<NormOp, RopeOp>(op) && !isLast) ||
      (concat && concat.getAxis() != axis))
    return passAlong(op, axis, indices);
  return {};
}

Value Narrower::passAlong(Operation *op, int64_t axis, const Indices &indices) {
  Value old = op->getResult(0);
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value x) {
    return takeIfVarying(x, axis + getRank(x) - getRank(old), indices);
  });
  Operation *copy = b.builder.clone(*op);
  copy->setOperands(operands);
  copy->getResult(0).setType(
      getTensorType(resize(old, axis, indices), getElement(old)));
  return copy->getResult(0);
}

/// The axis must begin where one of the input's does. If it is finer than that
/// one, it must be taken in whole runs.
Value Narrower::passReshape(ReshapeOp op, int64_t axis,
                            const Indices &indices) {
  Value input = op.getInput();
  Dim stride = getStride(op, axis), span = stride * getDim(op, axis);
  for (int64_t own : llvm::seq(getRank(input))) {
    Dim ownStride = getStride(input, own);
    if (getDim(input, own) == 1 || ownStride * getDim(input, own) != span)
      continue;
    std::optional<Indices> same;
    if (std::optional<int64_t> length = divide(stride, ownStride))
      same = expandRuns(indices, *length);
    else if (std::optional<int64_t> run = divide(ownStride, stride))
      same = contractRuns(indices, *run);
    if (same)
      return b.reshape(take(input, own, *same), resize(op, axis, indices));
  }
  return {};
}

Value Narrower::passAttention(AttentionOp op, const Indices &heads) {
  std::optional<int64_t> shared = divide(getDim(op, 2), getDim(op.getKey(), 2));
  std::optional<Indices> groups =
      shared ? contractRuns(heads, *shared) : std::nullopt;
  if (!groups)
    return {};
  Value query = take(op.getQuery(), 2, heads);
  Value key = take(op.getKey(), 2, *groups);
  Value value = take(op.getValue(), 2, *groups);
  auto masks = llvm::map_to_vector(
      op.getMasks(), [&](Value mask) { return takeIfVarying(mask, 1, heads); });
  AttentionOptions options = AttentionOptions::of(op);
  if (options.sinks)
    options.sinks = take(options.sinks, 0, heads);
  return b.attention(query, key, value, masks, options);
}
