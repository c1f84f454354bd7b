//===- Units.cpp - The parts of a block that can be routed ----------------===//

#include "Units.h"

#include "mod/Dialect/NN/Builder.h"

using namespace mod;
using namespace mod::nn;
using mlir::Value;

/// Where each sublayer begins: the cuts that a product follows before the next.
static SmallVector<Value> findSublayers(const TransformerBlock &block) {
  SmallVector<Value> starts;
  Value start = block.input;
  for (Value cut : findCuts(block.input, block.output)) {
    if (llvm::any_of(getOpsBetween(start, cut),
                     llvm::IsaPred<MatMulOp, AttentionOp>))
      starts.push_back(start);
    start = cut;
  }
  return starts;
}

/// The addends of `value` that depend on the block's input, each with its bias.
static void findAddends(Value value, const TransformerBlock &block,
                        const OpSet &ops, SmallVector<Value> &addends) {
  MapOp sum = getMap(value, Fn::Add);
  if (!sum || !ops.contains(sum) ||
      !llvm::all_of(sum.getInputs(), [&](Value operand) {
        return operand == block.input || ops.contains(operand.getDefiningOp());
      }))
    return addends.push_back(value);
  for (Value operand : sum.getInputs())
    findAddends(operand, block, ops, addends);
}

/// Rewrites a block that sums x, attention(x) and mlp(x) in any order so that
/// the MLP comes last. Returns the sum of the other two, or null.
static Value addInTurn(TransformerBlock &block) {
  SmallVector<Value> addends;
  findAddends(block.output, block, block.getOps(), addends);
  OpSet after = getDescendants(block.attention);
  Value stream, attention, mlp;
  for (Value addend : addends)
    (getResidualSource(addend) == block.input ? stream
     : after.contains(addend.getDefiningOp()) ? attention
                                              : mlp) = addend;
  if (addends.size() != 3 || !stream || !attention || !mlp)
    return {};
  mlir::OpBuilder builder(block.output.getDefiningOp());
  Builder b(builder, block.output.getLoc());
  Value partial = b.add(stream, attention);
  Value old = std::exchange(block.output, b.add(partial, mlp));
  old.replaceAllUsesWith(block.output);
  return partial;
}

SmallVector<Unit> mod::findUnits(TransformerBlock &block,
                                 ArrayRef<RoutedUnit> kinds, StringRef remedy) {
  if (kinds[0] == RoutedUnit::Block)
    return {{RoutedUnit::Block, block.input, block.input, block.output}};

  SmallVector<Value> starts = findSublayers(block);
  Value partial = starts.size() == 1 ? addInTurn(block) : Value();
  SmallVector<Unit> units;
  for (RoutedUnit kind : kinds) {
    if (kind == RoutedUnit::Attention) {
      Value end = starts.size() > 1 ? starts[1] : block.output;
      units.push_back(
          {kind, block.input, block.input, partial ? partial : end});
    } else if (partial) {
      units.push_back({kind, block.input, partial, block.output});
    } else {
      require(starts.size() > 1 &&
                  llvm::none_of(getOpsBetween(starts.back(), block.output),
                                llvm::IsaPred<AttentionOp>),
              "it does not end with a residual MLP", remedy);
      units.push_back({kind, starts.back(), starts.back(), block.output});
    }
  }
  return units;
}
