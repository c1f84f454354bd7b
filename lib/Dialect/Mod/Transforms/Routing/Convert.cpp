//===- Convert.cpp - Routing a transformer's blocks -----------------------===//

#include "../Decoding/DropCache.h"
#include "RouteBlock.h"
#include "mod/Dialect/Mod/Branches.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/NN/Masks.h"

namespace mod {
#define GEN_PASS_DEF_CONVERTPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;

namespace {
struct Settings : RoutingSettings {
  bool keepsPadding;
  int64_t blockCount;
  std::map<int64_t, BlockRouting> blocks;
};
} // namespace

static void routeBlocks(mlir::func::FuncOp model, const Settings &settings) {
  dropUnhiding(model); // It would make padding look real.
  SmallVector<TransformerBlock> found = findBlocks(model);
  require(int64_t(found.size()) == settings.blockCount,
          "the two graphs of the merged decoder have ", settings.blockCount,
          " and ", found.size(), " blocks");
  SmallVector<PaddingReads> reads = findPaddingReads(found, [&](size_t number) {
    return settings.blocks.contains(int64_t(number));
  });
  rewriteApart(model, found, [&] {
    for (auto [number, units] : llvm::reverse(settings.blocks)) {
      units.reads = reads[number];
      units.reads.readsAll |= settings.keepsPadding;
      try {
        routeBlock(model, found[number], number, units, settings);
      } catch (const Error &error) {
        fail("cannot route block ", number, ": ", error.what());
      }
    }
  });
}

namespace {
struct Convert final : ModelPass<mod::impl::ConvertPassBase<Convert>> {
  using ModelPass::ModelPass;

  Settings readOptions(mlir::func::FuncOp model) const {
    bool paper =
        preset.hasValue() && OptionText(preset).asChoice({"paper"}) == 0;
    Settings settings{{OptionText(select, "topk").asSelection(),
                       OptionText(keepFirst, paper ? "0" : "1").asInteger(0),
                       OptionText(keepLast, "0").asInteger(0),
                       OptionText(gate, paper ? "raw" : "one").asGate(),
                       Router(OptionText(router, paper ? "linear" : "normed")
                                  .asChoice({"linear", "normed", "random"})),
                       OptionText(seed, "0").asInteger(0),
                       OptionText(window, "0").asInteger(0)},
                      OptionText(padding, "skip").asChoice({"skip", "keep"}) ==
                          1,
                      int64_t(findBlocks(model).size())};
    SmallVector<int64_t> listed =
        OptionText(blocks, "odd")
            .asBlocks(llvm::to_vector(llvm::seq(settings.blockCount)));
    auto units = OptionText(unit, "block").asUnits(listed.size());
    SmallVector<Capacity> capacities =
        OptionText(capacity, paper ? "0.125" : "0.5")
            .asCapacities(llvm::map_to_vector(
                units, [](const auto &kinds) { return kinds.size(); }));
    SmallVector<size_t> keyChoices =
        OptionText(keys, paper ? "routed" : "all")
            .asChoices({"routed", "all", "router"}, listed.size());
    SmallVector<Capacity> keyCapacities =
        OptionText(keyCapacity, "0.5")
            .asCapacities(SmallVector<size_t>(listed.size(), 1));
    for (const auto *option : {&keyCapacity, &window})
      require(!option->hasValue() ||
                  llvm::is_contained(keyChoices, size_t(Keys::Router)),
              "option '", option->getArgStr(), "' needs keys=router");
    const Capacity *next = capacities.begin();
    for (auto [number, kinds, choice, share] :
         llvm::zip(listed, units, keyChoices, keyCapacities)) {
      settings.blocks[number] = {
          kinds, {next, next + kinds.size()}, Keys(choice), share};
      next += kinds.size();
    }
    return settings;
  }

  void run(mlir::func::FuncOp model) override {
    removeRedundancy(model);
    Settings settings = readOptions(model);
    bool skipsKeys = llvm::any_of(settings.blocks, [](const auto &block) {
      return block.second.keys != Keys::All &&
             block.second.kinds[0] != RoutedUnit::Mlp;
    });
    if (skipsKeys && dropCache(model))
      mlir::emitWarning(getOperation().getLoc())
          << "dropped the inputs and outputs of the cache, which under "
             "keys=routed has no entry for a skipped token; generate with "
             "mod-compile --decode, or keep them with keys=all";
    for (mlir::func::FuncOp branch : getBranches(model))
      routeBlocks(branch, settings);
    if (settings.router != Router::Random)
      mlir::emitRemark(getOperation().getLoc())
          << "routed " << settings.blocks.size() << " of "
          << settings.blockCount
          << " blocks; the new routers are untrained, so train them or load "
             "trained ones with --mod-load-weights";
  }
};
} // namespace
