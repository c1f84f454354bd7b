//===- Limits.cpp - What a graph may not exceed ---------------------------===//

#include "Limits.h"

using namespace mod;
using importer::Limits;

static constexpr int64_t mostAxes = 32, mostNodes = 500000, longestChain = 4000;

void Limits::checkRank(size_t rank) {
  require(rank <= mostAxes, "expected at most ", mostAxes, " axes, got ", rank);
}

void Limits::addNode(StringRef type, ArrayRef<mlir::Value> inputs,
                     ArrayRef<mlir::Value> results) {
  require(++nodes <= mostNodes, "expected at most ", mostNodes,
          " nodes, with those of every function call");
  int64_t chain = 1;
  for (mlir::Value input : inputs)
    chain = std::max(chain, chains.lookup(input) + 1);
  require(chain <= longestChain, "expected at most ", longestChain,
          " nodes in a row that are not products");
  bool endsChain = type.contains("MatMul") ||
                   llvm::is_contained({"Conv", "Gemm", "Shape", "Size"}, type);
  for (mlir::Value result : results) {
    if (!result || llvm::is_contained(inputs, result))
      continue;
    if (auto tensor = llvm::dyn_cast<mlir::RankedTensorType>(result.getType()))
      checkRank(tensor.getRank());
    chains[result] = endsChain ? 0 : chain;
  }
}
