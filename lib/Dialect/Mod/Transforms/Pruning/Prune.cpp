//===- Prune.cpp - Removing heads and MLP columns -------------------------===//

#include "../Routing/SplitProjections.h"
#include "../Weights/NewWeights.h"
#include "Channels.h"
#include "Narrower.h"
#include "mod/Dialect/Mod/Branches.h"
#include "mod/Dialect/Mod/Passes.h"

namespace mod {
#define GEN_PASS_DEF_PRUNEPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;
using mlir::Value;

/// The `count` channels of the unit `label`, best first.
static Indices readOrder(const NamedTensors &orders, StringRef label,
                         int64_t count) {
  Indices all = expandRuns({0}, count), order(count);
  auto found = orders.find(label);
  if (found == orders.end())
    return all;
  const HostTensor &data = found->second;
  bool fits = data.getDType() == DType::I64 && data.size() == count;
  if (fits)
    std::memcpy(order.data(), data.getBytes().data(), data.getBytes().size());
  Indices sorted = order;
  llvm::sort(sorted);
  require(fits && sorted == all, "option 'order': expected '", label,
          "' to hold each of 0 to ", count - 1, " once, as i64");
  return order;
}

static void keep(Channels channels, const Indices &kept, StringRef label) {
  MatMulOp projection = channels.projection;
  mlir::OpBuilder builder(projection);
  Builder b(builder, projection.getLoc());
  Value hidden = projection.getLhs(), matrix = projection.getRhs();
  Indices rows =
      expandRuns(kept, *getDim(matrix, 0).getConstant() / channels.count);
  std::string prefix = toText("mod.pruned.", label, ".");
  hidden = Narrower(b, prefix).take(hidden, getRank(hidden) - 1, rows);
  matrix = addWeight(b, prefix + "output", takeData(b, matrix, 0, rows));
  projection->setOperands({hidden, matrix});
}

namespace {
struct Prune final : BranchPass<mod::impl::PrunePassBase<Prune>> {
  using BranchPass::BranchPass;

  void pruneUnits(ArrayRef<TransformerBlock> blocks, RoutedUnit kind,
                  const ListOption<int64_t> &counts,
                  const NamedTensors &orders) const {
    StringRef option = counts.getArgStr();
    if (counts.empty())
      return;
    require(counts.size() == 1 || counts.size() == blocks.size(), "option '",
            option, "': expected one value or ", blocks.size(), ", got ",
            counts.size());
    for (auto [number, block] : llvm::enumerate(blocks)) {
      int64_t count = counts[number % counts.size()];
      if (count == 0)
        continue;
      if (kind == RoutedUnit::Attention)
        splitProjections(block);
      SmallVector<Channels, 2> all = findChannels(block);
      const Channels *found = llvm::find_if(
          all, [&](const Channels &each) { return each.kind == kind; });
      require(found != all.end(), "block ", number, " has no ", option,
              " to remove: it needs a projection by float weights",
              kind == RoutedUnit::Attention ? ", and no cache" : "");
      require(count > 0 && count <= found->count, "option '", option,
              "': expected 0 to ", found->count, " for block ", number,
              ", got ", count);
      std::string label = toText(number, ".", stringifyRoutedUnit(kind));
      Indices kept = readOrder(orders, label, found->count);
      kept.resize(count);
      keep(*found, kept, label);
    }
  }

  void runOnBranch(mlir::func::FuncOp model) override {
    require(!heads.empty() || !columns.empty(),
            "expected the option 'heads' or 'columns'");
    require(model.getOps<RouteOp>().empty(),
            "the model is routed; prune it before converting");
    removeRedundancy(model);
    SmallVector<TransformerBlock> blocks = findBlocks(model);
    NamedTensors orders =
        order.empty() ? NamedTensors() : readSafetensors(order);
    for (StringRef name : llvm::make_first_range(orders)) {
      auto [block, kind] = name.split('.');
      size_t number = 0;
      require(llvm::to_integer(block, number, 10) && number < blocks.size() &&
                  (kind == "attention" || kind == "mlp"),
              "option 'order': expected names such as 0.attention or ",
              blocks.size() - 1, ".mlp, got '", name, "'");
    }
    pruneUnits(blocks, RoutedUnit::Attention, heads, orders);
    pruneUnits(blocks, RoutedUnit::Mlp, columns, orders);
    removeRedundancy(model);
  }
};
} // namespace
