//===- Causality.cpp - What looks at later tokens -------------------------===//

#include "Causality.h"

#include "Dataflow.h"
#include "mod/Dialect/NN/Masks.h"

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

void mod::checkCausal(RouteOp route) {
  require(route.getSelect() != Selection::TopK, "router ", route.getLabel(),
          " selects by top-k, which looks at later tokens; use "
          "--mod-set=select=threshold or select=predictor");
}

bool mod::mixesTokens(Operation *op, function_ref<bool(Dim)> hasTokens) {
  if (auto axis = op->getAttrOfType<mlir::IntegerAttr>("axis"))
    return hasTokens(getDim(op->getOperand(0), axis.getInt()));
  if (llvm::isa<MatMulOp, NormOp>(op))
    return hasTokens(getDim(op->getOperand(0), -1));
  return llvm::isa<ConvOp, PutOp>(op) &&
         hasTokens(product(getShape(op->getOperand(0))));
}

/// Whether `mask` is known to hide a key, even if only one of its terms is.
static bool hides(Value mask, ArrayRef<Dim> outer, const Probe &probe) {
  Index index = getBroadcastIndex(mask, outer);

  if (std::optional<Scalar> known = evaluate(mask, index, &probe))
    return isFloat(mask) ? std::get<double>(*known) <= hidingAddend
                         : std::get<Dim>(*known) == 0;
  Operation *op = mask.getDefiningOp();
  if (isView(op))
    return hides(op->getOperand(0), getSourceIndex(op, index), probe);
  if (MapOp floor = getMap(mask, Fn::Max))
    return llvm::all_of(floor.getInputs(),
                        [&](Value term) { return hides(term, index, probe); });
  if (getMap(mask, Fn::Select))
    return hides(op->getOperand(0), index, probe) &&
           hides(op->getOperand(2), index, probe);
  return (getMap(mask, Fn::And) || getMap(mask, Fn::Add)) &&
         llvm::any_of(op->getOperands(),
                      [&](Value term) { return hides(term, index, probe); });
}

bool mod::hidesKey(Value mask, int64_t query, int64_t key, const Sizes &sizes) {
  return !erases(mask) && hides(mask, {0, 0, query, key}, sizes);
}

static bool hidesNextToken(mlir::ValueRange masks, const Sizes &sizes,
                           int64_t length) {
  auto isHiddenFrom = [&](int64_t query) {
    return llvm::any_of(masks, [&](Value mask) {
      return hidesKey(mask, query, query + 1, sizes);
    });
  };
  return isHiddenFrom(0) && (length < Sizes::few || isHiddenFrom(2));
}

bool mod::looksCausal(AttentionOp attention) {
  Sizes sizes = Sizes::getFew(attention);
  return hidesNextToken(attention.getMasks(), sizes,
                        sizes(getDim(attention, 1)));
}

void mod::checkCausal(ArrayRef<Value> masks) {
  Sizes sizes;
  sizes.otherwise = Sizes::few;
  require(hidesNextToken(masks, sizes, Sizes::few),
          "it lets a token see later ones, so the model is not causal; "
          "compile it without --decode");
  // A prefix language model's token types open the mask, for one.
  for (Value input : getInputs(masks))
    for (double fill : {0, 2}) {
      sizes.fills = {{input, fill}};
      auto argument = llvm::cast<mlir::BlockArgument>(input);
      require(hidesNextToken(masks, sizes, Sizes::few), "input '",
              getInputName(llvm::cast<mlir::func::FuncOp>(
                               argument.getOwner()->getParentOp()),
                           argument.getArgNumber()),
              "' can let a token see later ones, so the model is not causal; "
              "compile it without --decode");
      // An input whose zeros hide even a token's own key marks padding. It
      // holds no 2, which would turn GPT-2's (1 - mask) * min into a bonus.
      if (llvm::any_of(masks,
                       [&](Value mask) { return hidesKey(mask, 0, 0, sizes); }))
        break;
    }
}
