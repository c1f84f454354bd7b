//===- Routers.cpp - What belongs to a router -----------------------------===//

#include "mod/Dialect/Mod/Routers.h"

#include "Dataflow.h"
#include "mod/Dialect/NN/Evaluate.h"

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;
using mlir::func::FuncOp;

/// The ops that the outputs need, leaving gradients aside.
static OpSet getForwardOps(FuncOp model) {
  SmallVector<Value> outputs;
  for (auto [i, output] :
       llvm::enumerate(model.front().getTerminator()->getOperands()))
    if (!model.getResultAttr(i, gradientAttr))
      outputs.push_back(output);
  return getAncestors(outputs);
}

/// `roots`, and the numbers that they are computed from, short of `limits`. An
/// index or a test ends the search, so an imported mixture's top-k is no
/// router.
static ValueSet traceFloats(ArrayRef<Value> roots, const ValueSet &limits) {
  ValueSet found;
  auto visit = [&](Value value) {
    if (!limits.contains(value))
      found.insert(value);
  };
  llvm::for_each(roots, visit);
  for (size_t next = 0; next < found.size(); ++next)
    if (Operation *op = found[next].getDefiningOp())
      for (Value operand : op->getOperands())
        if (isFloat(operand) || llvm::isa<DequantizeOp>(op))
          visit(operand);
  return found;
}

llvm::MapVector<RouteOp, SmallVector<Value>>
mod::findRouterValues(FuncOp model) {
  llvm::MapVector<RouteOp, SmallVector<Value>> routers;
  for (RouteOp route : model.getOps<RouteOp>()) {
    routers[route] = {route.getScores()};
    if (route.getLogits())
      routers[route].push_back(route.getLogits());
  }
  if (routers.empty())
    return routers;

  SmallVector<Value> tokens;
  for (Operation *op : getForwardOps(model)) {
    // One number for each token is a score, on its way to becoming a gate.
    if (auto gather = llvm::dyn_cast<GatherOp>(op); gather && isFloat(gather))
      (getRank(gather) == 2 ? routers[gather.getRoute()] : tokens)
          .push_back(gather);
    auto scatter = llvm::dyn_cast<ScatterAddOp>(op);
    if (scatter && scatter.getGates())
      routers[scatter.getRoute()].push_back(scatter.getGates());
    if (scatter && getRank(scatter) > 2)
      tokens.push_back(scatter);
  }

  ValueSet decisions;
  for (const auto &[route, values] : routers)
    decisions.insert_range(values);
  ValueSet stream = traceFloats(tokens, decisions);
  for (auto &[route, values] : routers)
    values = llvm::to_vector(traceFloats(values, stream));
  return routers;
}

llvm::DenseSet<Value> mod::findRouterWeights(FuncOp model) {
  llvm::DenseSet<Value> weights;
  for (const auto &[route, values] : findRouterValues(model))
    for (Value value : values)
      if (value.getDefiningOp<WeightOp>())
        weights.insert(value);
  return weights;
}
