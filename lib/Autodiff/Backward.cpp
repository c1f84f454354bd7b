//===- Backward.cpp - The gradients that reverse mode has found -----------===//

#include "Backward.h"

using namespace mod;
using namespace mod::nn;
using autodiff::Backward;
using mlir::Value;

void Backward::activateResults(mlir::Operation *op) {
  Value result = op->getResult(0);
  if (isFloat(result) && !getMap(result, Fn::StopGradient) &&
      llvm::any_of(op->getOperands(), [&](Value v) { return wants(v); }))
    activate(result);
}

void Backward::give(Value value, function_ref<Value()> make) {
  if (!wants(value))
    return;
  Value part = cast(sumTo(make(), getShape(value)), getElement(value));
  parts[value].whole.push_back(part);
}

void Backward::giveSlice(Value value, int64_t axis, const Dim &start,
                         Value part) {
  parts[value].slices.push_back({axis, start, part});
}

void Backward::giveRows(Value value, std::function<Value(Value)> addTo) {
  parts[value].rows.push_back(std::move(addTo));
}

/// Takes the first of `slices`, and those that lie side by side with it, as
/// queries, keys and values do in one projection. Zeros fill the rest.
Value Backward::joinSlices(Value value, SmallVector<Slice> &slices) {
  Slice first = slices.pop_back_val();
  int64_t axis = first.axis;
  SmallVector<Value> run = {first.part};
  Dim begin = first.start, end = begin + getDim(first.part, axis);
  auto adjoins = [&](const Slice &slice) {
    return slice.axis == axis &&
           (slice.start == end ||
            slice.start + getDim(slice.part, axis) == begin);
  };
  for (Slice *next = nullptr;
       (next = llvm::find_if(slices, adjoins)) != slices.end();
       slices.erase(next)) {
    run.insert(next->start == end ? run.end() : run.begin(), next->part);
    if (next->start == end)
      end = end + getDim(next->part, axis);
    else
      begin = next->start;
  }
  return pad(concat(run, axis), axis, begin, getDim(value, axis) - end,
             scalar(0.0, getElement(value)));
}

Value Backward::collect(Value value) {
  auto found = parts.find(value);
  if (found == parts.end())
    return {};
  Parts own = std::move(found->second);
  parts.erase(found);
  while (!own.slices.empty())
    own.whole.push_back(joinSlices(value, own.slices));
  Value sum = own.whole.empty() ? zerosLike(value) : own.whole[0];
  for (size_t i = 1; i < own.whole.size(); ++i)
    sum = add(sum, own.whole[i]);
  for (const std::function<Value(Value)> &addTo : own.rows)
    sum = addTo(sum);
  return sum;
}

bool Backward::hasSlots(const Dim &size) const {
  return llvm::any_of(
      builder.getBlock()->getOps<RouteOp>(),
      [&](RouteOp route) { return size.uses(route.getSlots().getSymbol()); });
}

Value Backward::flatten(Value x, int64_t axes) {
  Shape shape = getShape(x);
  ArrayRef<Dim> rows = ArrayRef(shape).take_front(axes);
  // Fusion finds the unused slots in an axis that merges B x K x others.
  require(rows.size() < 3 || !hasSlots(product(rows.drop_front(2))),
          "its gradient is a sum over the slots of ", toString(shape));
  return reshape(x, {product(rows), product(ArrayRef(shape).drop_front(axes))});
}

Value Backward::sumTo(Value x, ArrayRef<Dim> shape) {
  Shape target(getRank(x) - shape.size(), 1);
  llvm::append_range(target, shape);
  int64_t leading =
      llvm::find_if(target, [](auto &d) { return d != 1; }) - target.begin();
  Shape from = getShape(x);
  // Slots are summed first, while the sequences that count them are apart.
  for (int64_t axis = getRank(x) - 1; axis >= 0; --axis)
    if (from[axis] != target[axis] &&
        (axis >= leading || (axis > 1 && hasSlots(from[axis]))))
      x = reduce(Reduction::Sum, x, axis);
  if (product(getShape(x)) != product(target))
    x = reduce(Reduction::Sum, flatten(x, leading), 0);
  return reshape(x, shape);
}
