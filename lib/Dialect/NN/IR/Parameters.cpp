//===- Parameters.cpp - The weights that training changes -----------------===//

#include "mod/Dialect/NN/Parameters.h"

#include "llvm/Support/GlobPattern.h"

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

using ValueSet = llvm::DenseSet<Value>;

/// The values that a product or a norm has had a part in.
static ValueSet findActivations(mlir::func::FuncOp model) {
  ValueSet found;
  for (Operation &op : model.getOps())
    if (llvm::isa<MatMulOp, ConvOp, NormOp>(op) ||
        llvm::any_of(op.getOperands(),
                     [&](Value v) { return isFloat(v) && found.contains(v); }))
      found.insert_range(op.getResults());
  return found;
}

/// Whether `use` takes a function of position, as RoPE does its tables.
static bool takesTable(mlir::OpOperand &use, const ValueSet &activations) {
  Value result = use.getOwner()->getResult(0);
  if (result.getDefiningOp<RopeOp>())
    return use.getOperandNumber() > 0;
  if (activations.contains(use.get()))
    return false;
  if (getMap(result, Fn::Mul))
    return activations.contains(result) &&
           !product(getShape(use.get())).isConstant();
  return getMap(result, Fn::Sin) || getMap(result, Fn::Cos);
}

SmallVector<WeightOp> nn::parametersOf(mlir::func::FuncOp model) {
  // A mask is not learned, except for a bias that it looks up in a table.
  ValueSet activations = findActivations(model), learned, masks;
  learned.insert_range(model.front().getTerminator()->getOperands());
  for (Operation &op : llvm::reverse(model.front().without_terminator())) {
    bool isLearned = learned.contains(op.getResult(0));
    if ((!isLearned && !masks.contains(op.getResult(0))) ||
        llvm::isa<DequantizeOp>(op))
      continue;
    for (mlir::OpOperand &use : op.getOpOperands()) {
      if (!isFloat(use.get()) || takesTable(use, activations))
        continue;
      bool isMask =
          isLearned ? llvm::isa<AttentionOp>(op) && use.getOperandNumber() > 2
                    : !llvm::isa<TakeOp, MatMulOp>(op);
      (isMask ? masks : learned).insert(use.get());
    }
  }
  return llvm::filter_to_vector(model.getOps<WeightOp>(), [&](WeightOp weight) {
    return weight.getName().starts_with("mod.router.") ||
           (isFloat(weight) && learned.contains(weight) &&
            weight.getType().getNumElements() > 1);
  });
}

bool nn::matchesGlob(StringRef glob, StringRef name) {
  std::optional<llvm::GlobPattern> pattern =
      llvm::expectedToOptional(llvm::GlobPattern::create(glob));
  return name == glob || (pattern && pattern->match(name));
}

SmallVector<WeightOp> nn::findParameters(mlir::func::FuncOp model,
                                         StringRef globs) {
  SmallVector<WeightOp> all = parametersOf(model);
  llvm::DenseSet<Operation *> chosen;
  for (StringRef glob : llvm::split(globs, ',')) {
    auto matching = llvm::filter_to_vector(all, [&](WeightOp weight) {
      return matchesGlob(glob, weight.getName());
    });
    require(!matching.empty(), "no parameter matches '", glob, "'");
    chosen.insert_range(matching);
  }
  llvm::erase_if(all, [&](WeightOp w) { return !chosen.contains(w); });
  return all;
}
