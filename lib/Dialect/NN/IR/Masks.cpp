//===- Masks.cpp - What attention's masks mean ----------------------------===//

#include "mod/Dialect/NN/Masks.h"

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

CombinedMasks::CombinedMasks(Builder &b, mlir::ValueRange masks,
                             mlir::Type element) {
  Value isVisible;
  auto conjoin = [&](Value &all, Value condition) {
    all = all ? b.map(Fn::And, {all, condition}) : condition;
  };
  for (Value mask : masks) {
    if (isBool(mask)) {
      conjoin(isVisible, mask);
    } else if (erases(mask)) {
      MapOp cast = getMap(mask, Fn::Cast);
      Value keeps = cast && isBool(cast.getInputs()[0])
                        ? cast.getInputs()[0]
                        : b.cast(mask, b.builder.getI1Type());
      conjoin(isScored, keeps);
      addend = addend ? b.select(keeps, addend, 0.0) : addend;
    } else {
      addend =
          addend ? b.add(addend, b.cast(mask, element)) : b.cast(mask, element);
    }
  }
  if (isVisible)
    addend = b.select(isVisible, addend ? addend : b.scalar(0.0, element),
                      -HUGE_VAL);
}

Value nn::findShift(Builder &b, Value addend) {
  Value best = b.reduce(Reduction::Max, addend, -1);
  return b.select(b.equal(best, -HUGE_VAL), 0.0, b.map(Fn::Min, {best, 0.0}));
}

bool nn::isSharp(Value mask) {
  if (isBool(mask) || erases(mask))
    return isBool(mask);
  if (std::optional<double> addend = getSplat(mask))
    return *addend == 0 || *addend == -HUGE_VAL;
  // ViT's eager attention selects by a condition that always holds.
  if (MapOp select = getMap(mask, Fn::Select))
    return isSharp(select.getInputs()[1]) &&
           (isSharp(select.getInputs()[2]) ||
            getSplat(select.getInputs()[0]).value_or(0) != 0);
  Operation *op = mask.getDefiningOp();
  return isView(op) && isSharp(op->getOperand(0));
}

Value nn::findCondition(Value mask, double most) {
  MapOp select = getMap(mask, Fn::Select);
  bool matches = select && getSplat(select.getInputs()[1]) == 0 &&
                 getSplat(select.getInputs()[2]).value_or(0) <= most;
  return matches ? select.getInputs()[0] : Value();
}

/// Whether `value` is computed from a reduction, along the last axis, of the
/// places where `mask` hides a key.
static bool summarizesRows(Value value, Value mask, bool isReduced = false) {
  Operation *op = value.getDefiningOp();
  if (auto reduce = llvm::dyn_cast_if_present<ReduceOp>(op))
    return !isReduced && reduce.getAxis() == getRank(mask) - 1 &&
           summarizesRows(reduce.getInput(), mask, true);
  auto map = llvm::dyn_cast_if_present<MapOp>(op);
  if (map && map.getFn() == Fn::Eq && map.getInputs()[0] == mask)
    return isReduced &&
           getSplat(map.getInputs()[1]).value_or(0) <= hidingAddend;
  if (!map && !isView(op))
    return false;
  auto tensors = llvm::filter_to_vector(op->getOperands(),
                                        [](Value v) { return !getSplat(v); });
  return tensors.size() == 1 && summarizesRows(tensors[0], mask, isReduced);
}

Value nn::findUnhiddenMask(MapOp op) {
  Value mask = op.getInputs()[0];
  bool unhides = op.getFn() == Fn::Mul && mask.getType() == op.getType() &&
                 getMap(op.getInputs()[1], Fn::Cast) &&
                 summarizesRows(op.getInputs()[1], mask);
  return unhides ? mask : Value();
}

void nn::dropUnhiding(mlir::func::FuncOp model) {
  rewriteEach<MapOp>(model,
                     [](Builder &, MapOp op) { return findUnhiddenMask(op); });
}
