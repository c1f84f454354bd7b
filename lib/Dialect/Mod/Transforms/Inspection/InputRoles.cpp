//===- InputRoles.cpp - What each input is for ----------------------------===//

#include "mod/Dialect/Mod/InputRoles.h"

#include "../Analysis/Causality.h"
#include "../Analysis/Dataflow.h"
#include "../Decoding/DropCache.h"

using namespace mod;
using namespace mod::nn;
using mlir::BlockArgument;
using mlir::Operation;
using mlir::OpOperand;
using mlir::Value;
using mlir::func::FuncOp;

/// Tables of types and of positions are used alike, so only this tells them
/// apart. It is BERT's default number of types.
static constexpr int64_t mostTokenTypes = 16;

static bool isMap(Operation *op, std::initializer_list<Fn> functions) {
  auto map = llvm::dyn_cast<MapOp>(op);
  return map && llvm::is_contained(functions, map.getFn());
}

/// Whether `use` only moves or converts elements.
static bool movesElements(OpOperand &use) {
  Operation *op = use.getOwner();
  if (llvm::isa<GatherOp, TakeOp, TakeAlongOp, TakeRowsOp>(op))
    return use.getOperandNumber() == 0;
  if (isMap(op, {Fn::Select}))
    return use.getOperandNumber() > 0;
  return isView(op) || isMap(op, {Fn::Cast}) || llvm::isa<ConcatOp>(op);
}

static bool isMaskOperand(OpOperand &use) {
  return llvm::TypeSwitch<Operation *, bool>(use.getOwner())
      .Case<AttentionOp, AttentionForwardOp, CachedAttentionOp>(
          [&](auto op) { return llvm::is_contained(op.getMasks(), use.get()); })
      .Default(false);
}

static ValueSet findDependents(mlir::ValueRange roots) {
  return follow(roots, [](OpOperand &) { return true; });
}

static bool anyUse(const ValueSet &values, function_ref<bool(OpOperand &)> is) {
  return llvm::any_of(
      values, [&](Value value) { return llvm::any_of(value.getUses(), is); });
}

namespace {
/// The rows of a table that an input picks.
struct Lookup {
  BlockArgument input;
  Value table, result;
  Dim rows;
};

class RoleFinder {
public:
  explicit RoleFinder(FuncOp model);
  InputRole find(BlockArgument input) const;

private:
  bool hasFixedPartners(OpOperand &use) const;
  bool meetsActivation(OpOperand &use) const;
  ValueSet followNumbers(Value input) const;
  void addLookups(BlockArgument input, OpOperand &use);
  bool isTiedToHead(const Lookup &lookup) const;
  const Lookup *findMainTerm(const Lookup &lookup, OpOperand &use) const;
  InputRole classify(const Lookup &lookup) const;
  InputRole classifyMask(BlockArgument input) const;

  /// `varying` holds whatever depends on an input.
  ValueSet varying, activations;
  SmallVector<Lookup> lookups;
  /// For each lookup, whatever it has had a part in.
  SmallVector<ValueSet> streams;
};
} // namespace

RoleFinder::RoleFinder(FuncOp model)
    : varying(findDependents(model.getArguments())),
      activations(findActivations(model)) {
  for (BlockArgument input : model.getArguments())
    for (Value index : followNumbers(input))
      for (OpOperand &use : index.getUses())
        addLookups(input, use);
  for (const Lookup &lookup : lookups)
    streams.push_back(findDependents(lookup.result));
}

bool RoleFinder::hasFixedPartners(OpOperand &use) const {
  return llvm::all_of(use.getOwner()->getOperands(), [&](Value operand) {
    return operand == use.get() || !varying.contains(operand);
  });
}

bool RoleFinder::meetsActivation(OpOperand &use) const {
  return llvm::any_of(use.getOwner()->getOperands(), [&](Value operand) {
    return operand != use.get() && activations.contains(operand) &&
           varying.contains(operand);
  });
}

/// The input's own numbers: moved, shifted, scaled or clamped, but neither
/// counted nor tested.
ValueSet RoleFinder::followNumbers(Value input) const {
  return follow(input, [&](OpOperand &use) {
    return movesElements(use) ||
           (isMap(use.getOwner(), {Fn::Add, Fn::Sub, Fn::Mul, Fn::Div, Fn::Rem,
                                   Fn::Min, Fn::Max}) &&
            hasFixedPartners(use));
  });
}

void RoleFinder::addLookups(BlockArgument input, OpOperand &use) {
  Operation *op = use.getOwner();
  if (!hasFixedPartners(use))
    return;
  if (auto take = llvm::dyn_cast<TakeOp>(op); take && use.getOperandNumber())
    lookups.push_back({input, take.getInput(), take,
                       getDim(take.getInput(), take.getAxis())});
  if (!isMap(op, {Fn::Eq}))
    return;
  // Some exporters multiply the table by one-hot rows.
  for (Value hot : follow(op->getResults(), [](OpOperand &step) {
         return movesElements(step) || isMap(step.getOwner(), {Fn::Select});
       }))
    for (OpOperand &factor : hot.getUses())
      if (auto matmul = llvm::dyn_cast<MatMulOp>(factor.getOwner());
          matmul && !factor.getOperandNumber() && hasFixedPartners(factor) &&
          !activations.contains(hot))
        lookups.push_back({input, matmul.getRhs(), matmul, getDim(hot, -1)});
}

/// Whether the table is also multiplied, as a language model's head is.
bool RoleFinder::isTiedToHead(const Lookup &lookup) const {
  auto isHead = [&](OpOperand &use) {
    auto matmul = llvm::dyn_cast<MatMulOp>(use.getOwner());
    return matmul && llvm::none_of(lookups, [&](const Lookup &other) {
             return other.result == matmul.getResult();
           });
  };
  auto isViewOrCast = [](OpOperand &use) { return isPassive(use.getOwner()); };
  return anyUse(follow(lookup.table, isViewOrCast), isHead);
}

/// The lookup of another input, if `use` adds `lookup` to it. Of two terms, the
/// main one is tied to the head, or else comes first.
const Lookup *RoleFinder::findMainTerm(const Lookup &lookup,
                                       OpOperand &use) const {
  if (!isMap(use.getOwner(), {Fn::Add}))
    return nullptr;
  Value term = use.getOwner()->getOperand(1 - use.getOperandNumber());
  for (auto [other, stream] : llvm::zip(lookups, streams))
    if (other.input != lookup.input && stream.contains(term) &&
        std::pair(isTiedToHead(other), use.getOperandNumber() == 1) >
            std::pair(isTiedToHead(lookup), use.getOperandNumber() == 0))
      return &other;
  return nullptr;
}

/// Goes by what the rows first meet.
InputRole RoleFinder::classify(const Lookup &lookup) const {
  InputRole role = InputRole::Other;
  auto settle = [&](InputRole found) {
    role = std::max(role, found);
    return false;
  };
  follow(lookup.result, [&](OpOperand &use) {
    Operation *op = use.getOwner();
    if (const Lookup *main = findMainTerm(lookup, use))
      return settle(lookup.rows.isAtMost(mostTokenTypes) ||
                            lookup.table == main->table
                        ? InputRole::TokenTypes
                        : InputRole::Positions);
    if ((llvm::isa<RopeOp>(op) && use.getOperandNumber()) ||
        isMaskOperand(use) || (isMap(op, {Fn::Mul}) && meetsActivation(use)))
      return settle(InputRole::Positions);
    if (movesElements(use) || llvm::isa<MapOp, DequantizeOp, PutOp>(op))
      return true;
    return isFloat(use.get()) && settle(InputRole::Tokens);
  });
  return role;
}

InputRole RoleFinder::classifyMask(BlockArgument input) const {
  ValueSet reached = follow(input, [&](OpOperand &use) {
    return !llvm::isa<MatMulOp, ConvOp, NormOp, RouteOp>(use.getOwner()) &&
           !meetsActivation(use);
  });
  if (!anyUse(reached, isMaskOperand)) {
    // It may still blank activations out, as it does ahead of pooling.
    bool blanks = !isFloat(input) && anyUse(reached, [&](OpOperand &use) {
      return llvm::isa<MapOp, RouteOp>(use.getOwner()) && meetsActivation(use);
    });
    return blanks ? InputRole::Mask : InputRole::Other;
  }
  ValueSet addends = follow(input, [](OpOperand &use) {
    return isFloat(use.get()) &&
           (movesElements(use) || isMap(use.getOwner(), {Fn::Add}));
  });
  bool isAdded = anyUse(addends, [](OpOperand &use) {
    return isFloat(use.get()) && isMaskOperand(use);
  });
  bool onesHide = anyUse(reached, [](OpOperand &use) {
    auto attention = llvm::dyn_cast<AttentionOp>(use.getOwner());
    return attention && isMaskOperand(use) &&
           hidesKey(use.get(), 0, 0, Sizes::getFew(attention));
  });
  return isAdded || onesHide ? InputRole::InvertedMask : InputRole::Mask;
}

InputRole RoleFinder::find(BlockArgument input) const {
  if (input.use_empty())
    return InputRole::Unused;
  ValueSet numbers = followNumbers(input);
  auto isControls = [](OpOperand &use) {
    auto route = llvm::dyn_cast<RouteOp>(use.getOwner());
    return route && route.getControls() == use.get();
  };
  if (anyUse(numbers, isControls))
    return InputRole::Controls;
  if (anyUse(numbers, [](OpOperand &use) {
        return isMap(use.getOwner(), {Fn::DropoutFactor});
      }))
    return InputRole::Seed;

  InputRole role =
      std::max(classifyMask(input),
               isFloat(input) ? InputRole::Features : InputRole::Other);
  if (!isFloat(input) && anyUse(numbers, [](OpOperand &use) {
        return isMap(use.getOwner(), {Fn::Sin, Fn::Cos});
      }))
    role = InputRole::Positions;
  for (const Lookup &lookup : lookups)
    if (lookup.input == input)
      role = std::max(role, classify(lookup));
  return role;
}

StringRef mod::getName(InputRole role) {
  static constexpr StringRef names[] = {
      "unused",    "other",       "features", "mask",     "inverted_mask",
      "positions", "token_types", "tokens",   "controls", "seed",
      "gradient",  "cache",       "condition"};
  return names[size_t(role)];
}

SmallVector<InputRole> mod::findInputRoles(FuncOp model) {
  RoleFinder finder(model);
  CachePorts cache = findCachePorts(model);
  return llvm::map_to_vector(model.getArguments(), [&](BlockArgument input) {
    unsigned number = input.getArgNumber();
    if (cache.inputs[number])
      return cache.condition == number ? InputRole::Condition
                                       : InputRole::Cache;
    return model.getArgAttr(number, gradientAttr) ? InputRole::Gradient
                                                  : finder.find(input);
  });
}

bool mod::countsFromZero(FuncOp model) {
  return llvm::any_of(model.getOps<AttentionOp>(), looksCausal);
}
