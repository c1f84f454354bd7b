//===- SkipPadding.cpp - Dense blocks, on real tokens only ----------------===//

#include "Padding.h"
#include "RouteBlock.h"
#include "mod/Dialect/Mod/Passes.h"

namespace mod {
#define GEN_PASS_DEF_SKIPPADDINGPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;

/// Whether the block is a plain one, without a cache, that can meet padding.
static bool wastesWork(const TransformerBlock &block) {
  nn::AttentionOp attention = block.attention;
  return hasPadding(attention) &&
         nn::getDim(attention.getKey(), 1) == nn::getDim(attention, 1) &&
         llvm::none_of(block.getOps(), llvm::IsaPred<GatherOp, nn::ArgSortOp>);
}

/// Throws if any block cannot be routed.
static void skipPadding(mlir::func::FuncOp model) {
  Capacity all = Capacity::parse("1");
  BlockRouting whole{{RoutedUnit::Block}, {all}, Keys::Routed, all};
  RoutingSettings everyToken{Selection::Threshold, 0, 0, Gate::One,
                             Router::None};
  SmallVector<TransformerBlock> blocks = findBlocks(model);
  rewriteApart(model, blocks, [&] {
    for (int64_t number : llvm::reverse(llvm::seq(std::ssize(blocks))))
      if (wastesWork(blocks[number]))
        routeBlock(model, blocks[number], number, whole, everyToken);
  });
}

namespace {
struct SkipPadding final
    : nn::ModelPass<mod::impl::SkipPaddingPassBase<SkipPadding>> {
  void run(mlir::func::FuncOp model) override {
    auto routes = model.getOps<RouteOp>();
    if (nn::hasGradients(model) ||
        llvm::none_of(routes, [](RouteOp r) { return r.isDepth(); }))
      return;
    mlir::OwningOpRef<mlir::func::FuncOp> original = model.clone();
    try {
      skipPadding(model);
    } catch (const Error &) {
      model.getBody().takeBody(original->getBody());
    }
  }
};
} // namespace
