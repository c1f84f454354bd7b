//===- Blocks.cpp - Finding a transformer's blocks ------------------------===//

#include "Blocks.h"

#include "mod/Dialect/NN/Evaluate.h"

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

OpSet TransformerBlock::getOps() const { return getOpsBetween(input, output); }

/// The scatter that defines `value`, if that is a routed unit's output.
static ScatterAddOp findUnitScatter(Value value) {
  auto scatter = value.getDefiningOp<ScatterAddOp>();
  if (!scatter || getSplat(scatter.getBase()))
    return {};
  RouteOp route = scatter.getRoute();
  return route.isDepth() || route.getUnit() == RoutedUnit::Taken
             ? scatter
             : ScatterAddOp();
}

SmallVector<RouteOp> TransformerBlock::getRoutes() const {
  SmallVector<RouteOp> routes;
  for (Operation *op : getOps())
    if (ScatterAddOp scatter = findUnitScatter(op->getResult(0)))
      routes.push_back(scatter.getRoute().getDecider());
  return routes;
}

SmallVector<RouteOp> TransformerBlock::getRoutes(RoutedUnit unit) const {
  SmallVector<RouteOp> routes;
  for (Operation *op : getOps())
    if (auto gather = llvm::dyn_cast<GatherOp>(op))
      if (gather.getRoute().getUnit() == unit &&
          !llvm::is_contained(routes, gather.getRoute()))
        routes.push_back(gather.getRoute());
  return routes;
}

/// A constant factor is part of the connection only if the stream forks ahead
/// of it.
Value mod::getResidualSource(Value value) {
  Operation *op = value.getDefiningOp();
  if (isPassive(op) || llvm::isa_and_present<GatherOp>(op))
    return getResidualSource(op->getOperand(0));
  if (MapOp scaled = getMap(value, Fn::Mul); scaled && value.hasOneUse())
    for (int side = 0; side < 2; ++side)
      if (getSplat(scaled.getInputs()[side]) &&
          !scaled.getInputs()[1 - side].hasOneUse())
        return getResidualSource(scaled.getInputs()[1 - side]);
  return value;
}

static bool feeds(Value from, Value to) {
  return from == to || !getOpsBetween(from, to).empty();
}

/// Where the stream forks ahead of `attention`: what the first addition after
/// it adds back. Null for cross-attention.
static Value findFork(AttentionOp attention) {
  for (Operation *op = attention; op->getNumResults(); op = op->getNextNode()) {
    if (!getMap(op->getResult(0), Fn::Add) ||
        !feeds(attention, op->getResult(0)))
      continue;
    for (Value operand : op->getOperands()) {
      Value x = getResidualSource(operand);
      if (operand.getType() != op->getResultTypes()[0] || getSplat(x) ||
          x.getDefiningOp<WeightOp>() || !feeds(x, attention.getQuery()))
        continue;
      if (!feeds(x, attention.getValue()))
        return {};
      // Of the views of the stream, take the last that nothing goes around.
      while (x.hasOneUse() && isPassive(*x.user_begin()))
        x = x.user_begin()->getResult(0);
      return x;
    }
  }
  return {};
}

/// Whether the unit whose updates `scatter` adds is post-norm.
static bool endsWithNorm(ScatterAddOp scatter) {
  MapOp update = getMap(getResidualSource(scatter.getUpdates()), Fn::Sub);
  return update &&
         getResidualSource(update.getInputs()[0]).getDefiningOp<NormOp>();
}

/// How many of `cuts` lie in a block that has no neighbour to go by: those up
/// to its first residual sublayer without attention, and that one's norm if the
/// first has one.
static size_t countCutsAlone(Value input, ArrayRef<Value> cuts) {
  auto isNorm = [&](size_t i) {
    return i < cuts.size() && cuts[i].getDefiningOp<NormOp>();
  };
  auto isResidual = [&](size_t i) {
    if (i >= cuts.size())
      return false;
    if (cuts[i].getDefiningOp<ScatterAddOp>())
      return true;
    MapOp sum = getMap(cuts[i], Fn::Add);
    if (!sum)
      return false;
    OpSet inside = getDescendants(cuts[i - 1]);
    for (int side = 0; side < 2; ++side)
      if (getResidualSource(sum.getInputs()[side]) == cuts[i - 1] &&
          inside.contains(sum.getInputs()[1 - side].getDefiningOp()))
        return true;
    return false;
  };
  ScatterAddOp first = findUnitScatter(cuts[0]);
  if (first && first.getRoute().getDecider().getUnit() != RoutedUnit::Attention)
    return 1;
  // Without a second sublayer, a norm is the block's unless one came first.
  bool isPreNorm = llvm::any_of(input.getUsers(), llvm::IsaPred<NormOp>);
  bool isPostNorm =
      first ? endsWithNorm(first) : isNorm(1) && (isResidual(2) || !isPreNorm);
  size_t count = 1 + (isPostNorm && !first);
  for (bool attends = true; attends && isResidual(count);) {
    if (findUnitScatter(cuts[count]))
      return count + 1;
    attends = llvm::any_of(getOpsBetween(cuts[count - 1], cuts[count]),
                           llvm::IsaPred<AttentionOp>);
    count += isPostNorm && isNorm(count + 1) ? 2 : 1;
  }
  return count;
}

/// The outputs that follow `attention`, less any that show how the MLP after it
/// is routed.
static SmallVector<Value> findOutputsAfter(AttentionOp attention) {
  auto follow = [&](Operation *op) {
    OpSet after = getDescendants(op->getResult(0));
    after.insert(op);
    return llvm::filter_to_vector(
        op->getBlock()->getTerminator()->getOperands(),
        [&](Value output) { return after.contains(output.getDefiningOp()); });
  };
  for (Operation *op = attention; op->getNumResults(); op = op->getNextNode())
    if (ScatterAddOp scatter = findUnitScatter(op->getResult(0));
        scatter &&
        scatter.getRoute().getDecider().getUnit() == RoutedUnit::Mlp &&
        feeds(attention, scatter))
      return follow(op);
  return follow(attention);
}

/// The end of a block that no other follows.
static Value findLastOutput(const TransformerBlock &block,
                            const TransformerBlock *previous) {
  SmallVector<Value> cuts =
      findCuts(block.input, findOutputsAfter(block.attention));
  if (cuts.empty())
    return {};
  bool isAlike = previous && previous->getRoutes().empty() &&
                 llvm::none_of(cuts, findUnitScatter);
  size_t count = isAlike ? findCuts(previous->input, previous->output).size()
                         : countCutsAlone(block.input, cuts);
  Value end = cuts[std::clamp<size_t>(count, 1, cuts.size()) - 1];
  while (end.getType() != block.input.getType() && end.hasOneUse() &&
         end.user_begin()->getNumResults() && isPassive(*end.user_begin()))
    end = end.user_begin()->getResult(0);
  return end;
}

/// Whether the way to the block's output leads through a cross-attention's
/// keys.
static bool entersAnotherStack(const TransformerBlock &block) {
  OpSet ops = block.getOps();
  return llvm::any_of(ops, [&](Operation *op) {
    auto attention = llvm::dyn_cast<AttentionOp>(op);
    return attention && attention.getQuery() != block.input &&
           !ops.contains(attention.getQuery().getDefiningOp());
  });
}

llvm::Expected<SmallVector<TransformerBlock>>
mod::lookForBlocks(mlir::func::FuncOp model) {
  SmallVector<TransformerBlock> blocks;
  for (AttentionOp attention : model.getOps<AttentionOp>()) {
    Value fork = findFork(attention);
    if (fork && llvm::none_of(blocks, [&](auto &b) { return b.input == fork; }))
      blocks.push_back({fork, {}, attention});
  }
  for (auto [i, block] : llvm::enumerate(blocks)) {
    // A model can hold several stacks, such as an encoder and a decoder.
    for (TransformerBlock &next : llvm::drop_begin(blocks, i + 1))
      if (!block.output && !getOpsBetween(block.attention, next.input).empty())
        block.output = next.input;
    if (block.output && block.output.getType() == block.input.getType() &&
        !entersAnotherStack(block))
      continue;
    auto *previous =
        llvm::find_if(blocks, [&](auto &b) { return b.output == block.input; });
    block.output =
        findLastOutput(block, previous == blocks.end() ? nullptr : previous);
    if (!block.output)
      return refuse("cannot find the end of the block around ",
                    describe(block.attention));
  }
  if (blocks.empty())
    return refuse("the model has no transformer blocks: expected a "
                  "self-attention inside a residual connection");
  return blocks;
}
