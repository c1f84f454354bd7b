//===- Sizes.cpp - Numbers for a model's symbols --------------------------===//

#include "Sizes.h"

#include "mod/Dialect/Mod/ModOps.h"

using namespace mod;
using namespace mod::nn;

Sizes Sizes::getFew(AttentionOp attention) {
  SmallVector<mlir::Value> tensors = {attention.getQuery()};
  for (RouteOp route : attention->getBlock()->getOps<RouteOp>())
    tensors.append({route.getScores(), route.getRows()});
  Sizes sizes;
  for (mlir::Value tensor : tensors)
    product(getShape(tensor)).forEachSymbol([&](const Atom *symbol) {
      sizes.values[symbol] = few;
    });
  return sizes;
}

int64_t Sizes::operator()(const Dim &dim) const {
  Dim number = dim.substitute([&](const Atom *symbol) {
    return Dim(values.lookup_or(symbol, otherwise));
  });
  return *number.getConstant();
}

std::optional<Scalar> Sizes::guess(mlir::Operation *op,
                                   ArrayRef<Dim> index) const {
  if (auto gather = llvm::dyn_cast<GatherOp>(op))
    return evaluate(gather.getSource(), index, this);
  auto route = llvm::dyn_cast<RouteOp>(op);
  return route ? std::optional(bind(route.getSlots())) : std::nullopt;
}
