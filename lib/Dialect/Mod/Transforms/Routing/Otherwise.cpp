//===- Otherwise.cpp - A cheap update for the tokens that skip ------------===//

#include "Otherwise.h"

#include "../Analysis/Dataflow.h"
#include "../Weights/NewWeights.h"
#include "mod/Dialect/Mod/InputRoles.h"
#include "llvm/Support/xxhash.h"

using namespace mod;
using namespace mod::nn;
using mlir::Value;

/// The lookup of the embeddings that the tokens of `x` began as.
static TakeOp findEmbedding(Value x) {
  auto model =
      llvm::cast<mlir::func::FuncOp>(x.getParentBlock()->getParentOp());
  SmallVector<InputRole> roles = findInputRoles(model);
  auto holdsTokens = [&](Value input) {
    return roles[llvm::cast<mlir::BlockArgument>(input).getArgNumber()] ==
           InputRole::Tokens;
  };
  OpSet ancestors = getAncestors(x);
  TakeOp found;
  for (TakeOp take : model.getOps<TakeOp>()) {
    Value ids = take.getIndices();
    Dim rows = getDim(take.getInput(), take.getAxis());
    if (ancestors.contains(take) && rows.isConstant() &&
        product(getShape(ids)) == getDim(x, 0) * getDim(x, 1) &&
        llvm::any_of(getInputs(ids), holdsTokens) &&
        llvm::none_of(getAncestors(ids),
                      llvm::IsaPred<CumSumOp, MatMulOp, ReduceOp>) &&
        getInputs(take.getInput()).empty())
      found = take;
  }
  require(bool(found),
          "its tokens have no ids to look up; use otherwise=linear");
  return found;
}

Value mod::buildCheapUpdate(Builder &b, Value x, Otherwise kind, int64_t rank,
                            const RouterId &id) {
  std::string name = "mod.otherwise." + id.label;
  std::mt19937_64 engine(llvm::xxh3_64bits(name) + id.seed);
  int64_t width = getWidth(x);
  require(rank <= width, "option 'rank': expected at most ", width, ", got ",
          rank);
  Value few;
  if (kind == Otherwise::Linear) {
    few = b.matmul(b.toF32(x), addWeight(b, name + ".down",
                                         drawWeights(engine, {width, rank})));
  } else {
    TakeOp embedding = findEmbedding(x);
    int64_t ids =
        *getDim(embedding.getInput(), embedding.getAxis()).getConstant();
    // Each row has a length of about 1.
    HostTensor drawn = drawWeights(engine, {rank, ids});
    Value table =
        addWeight(b, name + ".table",
                  HostTensor(DType::F32, {ids, rank}, drawn.getBytes().str()));
    few = b.take(
        table, b.reshape(embedding.getIndices(), {getDim(x, 0), getDim(x, 1)}),
        0);
  }
  return b.matmul(few, addWeight(b, name + ".up", makeZeros({rank, width})));
}
