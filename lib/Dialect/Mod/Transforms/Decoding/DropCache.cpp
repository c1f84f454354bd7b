//===- DropCache.cpp - A decoder without its cache interface --------------===//
//
// A cache is an input that is joined to new keys or values along an axis of its
// own. Setting that axis to 0 in every type leaves the model of whole
// sequences, whichever way it computes its positions and its mask.
//
//===----------------------------------------------------------------------===//

#include "DropCache.h"

#include "../Analysis/Dataflow.h"
#include "mod/Dialect/Mod/Branches.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/NN/Builder.h"
#include "llvm/ADT/SetOperations.h"

namespace mod {
#define GEN_PASS_DEF_DROPCACHEPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;
using mlir::func::FuncOp;

//===----------------------------------------------------------------------===//
// Finding the cache
//===----------------------------------------------------------------------===//

/// The values whose elements `value` only moves, casts, scales, rotates or
/// blanks out.
static void findSources(Value value, ValueSet &sources) {
  if (getSplat(value))
    return;
  Operation *op = value.getDefiningOp();
  if (auto rope = llvm::dyn_cast_if_present<RopeOp>(op))
    return findSources(rope.getInput(), sources);
  bool scales = getMap(value, Fn::Mul) && getSplat(op->getOperand(1));
  if (!isView(op) && !llvm::isa_and_present<ConcatOp, TakeOp>(op) &&
      !getMap(value, Fn::Cast) && !getMap(value, Fn::Select) && !scales) {
    sources.insert(value);
    return;
  }
  for (Value operand : op->getOperands())
    if (isFloat(operand))
      findSources(operand, sources);
}

namespace {
struct Cache {
  explicit Cache(FuncOp model);

  /// The lengths of the past, and of the tokens that follow it.
  Shape pasts, lengths;
  llvm::BitVector inputs, outputs;
};
} // namespace

Cache::Cache(FuncOp model)
    : inputs(model.getNumArguments()), outputs(model.getNumResults()) {
  SmallVector<Value> attended;
  for (AttentionOp attention : model.getOps<AttentionOp>())
    attended.append({attention.getKey(), attention.getValue()});
  ValueSet cached;
  for (Value value : attended)
    findSources(value, cached);

  for (Operation *op : getAncestors(attended)) {
    auto join = llvm::dyn_cast<ConcatOp>(op);
    if (!join || !isFloat(join) || join.getInputs().size() != 2)
      continue;
    ValueSet sources;
    findSources(join.getInputs()[0], sources);
    Dim past = getDim(join.getInputs()[0], join.getAxis());
    Dim length = getDim(join.getInputs()[1], join.getAxis());
    auto input = sources.size() == 1
                     ? llvm::dyn_cast<mlir::BlockArgument>(sources[0])
                     : mlir::BlockArgument();
    if (!input || !cached.contains(input) || past.isConstant() ||
        past == length || !llvm::is_contained(getShape(input), past))
      continue;
    inputs.set(input.getArgNumber());
    pasts.push_back(past);
    lengths.push_back(length);
  }

  for (auto [i, output] :
       llvm::enumerate(model.front().getTerminator()->getOperands())) {
    ValueSet sources;
    findSources(output, sources);
    outputs[i] = isFloat(output) && !sources.empty() &&
                 llvm::set_is_subset(sources, cached);
  }
  if (outputs.all())
    outputs.reset();
}

/// Adds the inputs that only a merged decoder's second graph reads, and the
/// condition.
static CachePorts getPorts(FuncOp model, const Cache &cache) {
  CachePorts ports{cache.inputs, cache.outputs, std::nullopt};
  auto branches = getBranches(model);
  if (branches.size() == 1)
    return ports;
  StringRef condition =
      branches[1]->getParentOp()->getAttrOfType<mlir::StringAttr>(
          ModDialect::conditionAttr);
  for (unsigned i = 0; i < model.getNumArguments(); ++i) {
    if (!model.getArgument(i).use_empty())
      continue;
    if (getInputName(model, i) == condition)
      ports.condition = i;
    ports.inputs[i] =
        ports.condition == i || !branches[1].getArgument(i).use_empty();
  }
  return ports;
}

CachePorts mod::findCachePorts(FuncOp model) {
  return getPorts(model, Cache(model));
}

//===----------------------------------------------------------------------===//
// Emptying it
//===----------------------------------------------------------------------===//

static void substitute(FuncOp model, const Dim &symbol, const Dim &value) {
  for (Value input : model.getArguments())
    replaceSymbolIn(input, symbol, value);
  for (Operation &op : model.getOps())
    replaceSymbolIn(&op, symbol, value);

  Shape assumptions = replaceSymbol(getAssumptions(model), symbol, value);
  model->removeAttr(assumeAttr);
  for (const Dim &slack : assumptions) {
    require(!slack.isAtMost(-1), "the model needs a cache that is not empty");
    assumeNonNegative(model, slack);
  }
}

/// Makes `dim` 0 by the value of one symbol that `length` does not use.
static void cancel(FuncOp model, const Dim &dim, const Dim &length) {
  const Atom *free = nullptr;
  dim.forEachSymbol([&](const Atom *symbol) {
    if (!length.uses(symbol) && !(dim - Dim(symbol)).uses(symbol))
      free = symbol;
  });
  if (free)
    substitute(model, Dim(free), Dim(free) - dim);
}

/// What `op` comes to, where that is simpler now that the past is empty.
static Value simplify(Builder &b, Operation *op) {
  Value result = op->getResult(0);
  Shape shape = getShape(result);

  if (product(shape) == 0)
    return b.zerosLike(result);
  if (auto join = llvm::dyn_cast<ConcatOp>(op))
    return b.concat(join.getInputs(), join.getAxis());
  if (auto sum = llvm::dyn_cast<ReduceOp>(op))
    if (sum.getKind() == Reduction::Sum &&
        product(getShape(sum.getInput())) == 0)
      return b.zerosLike(result);
  if (auto map = llvm::dyn_cast<MapOp>(op); map && !isFloat(map)) {
    for (int side = 0; side < 2; ++side) {
      if (map.getFn() == Fn::Mul && getSplat(map.getInputs()[side]) == 0)
        return b.zerosLike(result);
      if (map.getFn() == Fn::Add && getSplat(map.getInputs()[side]) == 0)
        return b.broadcast(map.getInputs()[1 - side], shape);
    }
  }
  if (std::optional<SmallVector<Scalar>> elements = evaluateAll(result))
    if (!llvm::isa<IotaOp>(op))
      return b.constant(*elements, shape, getElement(result));
  SmallVector<mlir::OpFoldResult> folded;
  return succeeded(op->fold(folded)) && !folded.empty()
             ? llvm::cast<Value>(folded[0])
             : Value();
}

/// The lengths of masks that only have to be long enough for `length` tokens,
/// since the model slices them or looks each key up.
static Shape findMaskLengths(FuncOp model, const Dim &length) {
  llvm::DenseSet<const Atom *> attended;
  Shape lengths;
  SmallVector<Value> masks;
  for (AttentionOp attention : model.getOps<AttentionOp>()) {
    product(getShape(attention.getKey())).forEachSymbol([&](const Atom *s) {
      attended.insert(s);
    });
    llvm::append_range(masks, attention.getMasks());
  }
  for (const Dim &slack : getAssumptions(model))
    lengths.push_back(slack + length);
  for (Operation *op : getAncestors(masks))
    for (Value operand : op->getOperands())
      if (!operand.getDefiningOp() && getRank(operand) > 1)
        lengths.push_back(getDim(operand, -1));
  return llvm::filter_to_vector(lengths, [&](const Dim &dim) {
    return dim.getSymbol() && !attended.contains(dim.getSymbol());
  });
}

static void empty(FuncOp model, const Cache &cache) {
  for (auto [past, length] : llvm::zip(cache.pasts, cache.lengths)) {
    require(length != 1,
            "the model takes one token at a time, so it needs its "
            "cache; use the export without one, or the merged one");
    cancel(model, past, length);
  }
  for (const Dim &total : findMaskLengths(model, cache.lengths[0]))
    cancel(model, total - cache.lengths[0], cache.lengths[0]);

  for (Operation *op : llvm::to_vector(
           llvm::make_pointer_range(model.front().without_terminator()))) {
    mlir::OpBuilder builder(op);
    Builder b(builder, op->getLoc());
    if (Value simpler = simplify(b, op))
      op->getResult(0).replaceAllUsesWith(simpler);
  }
}

bool mod::dropCache(FuncOp model) {
  Cache cache(model);
  llvm::BitVector inputs = getPorts(model, cache).inputs;
  if (auto branches = getBranches(model); branches.size() > 1)
    branches[1]->getParentOp()->erase();
  if (inputs.none() && cache.outputs.none())
    return false;

  Operation *terminator = model.front().getTerminator();
  terminator->eraseOperands(cache.outputs);
  std::ignore = model.eraseResults(cache.outputs);
  if (cache.inputs.any())
    empty(model, cache);
  removeRedundancy(model);
  for (unsigned i : inputs.set_bits())
    require(model.getArgument(i).use_empty(), "cannot remove the cache '",
            getInputName(model, i), "', since its length is not a symbol");
  std::ignore = model.eraseArguments(inputs);
  model.setType(mlir::FunctionType::get(model.getContext(),
                                        model.front().getArgumentTypes(),
                                        terminator->getOperandTypes()));
  return true;
}

namespace {
struct DropCache final : ModelPass<mod::impl::DropCachePassBase<DropCache>> {
  void run(FuncOp model) override { dropCache(model); }
};
} // namespace
