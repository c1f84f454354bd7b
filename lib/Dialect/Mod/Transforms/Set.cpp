//===- Set.cpp - Changing how a routed model selects and gates ------------===//

#include "Router.h"
#include "mod/Dialect/Mod/Cache.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/NN/Builder.h"

namespace mod {
#define GEN_PASS_DEF_SETPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;

static void setGate(RouteOp route, Gate gate) {
  if (ScatterAddOp scatter = route.getScatter()) {
    mlir::OpBuilder builder(scatter);
    Builder b(builder, route.getLoc());
    scatter.getGatesMutable().assign(buildGates(b, route, gate));
  }
}

namespace {
struct Set final : BranchPass<mod::impl::SetPassBase<Set>> {
  using BranchPass::BranchPass;

  void runOnBranch(mlir::func::FuncOp model) override {
    auto wanted = RoutedUnit(
        OptionText(unit, "block").asChoice({"block", "attention", "mlp"}));
    llvm::MapVector<int64_t, SmallVector<RouteOp>> byBlock;
    for (RouteOp route : getRoutes(model))
      if (!unit.hasValue() || route.getUnit() == wanted)
        byBlock[route.getBlock()].push_back(route);
    require(!byBlock.empty(), "option 'unit': no route has the unit ",
            stringifyRoutedUnit(wanted));

    SmallVector<RouteOp> routes;
    SmallVector<size_t> counts;
    for (int64_t block :
         OptionText(blocks, "all").asBlocks(llvm::to_vector(byBlock.keys()))) {
      routes.append(byBlock[block]);
      counts.push_back(byBlock[block].size());
    }
    SmallVector<Capacity> capacities =
        OptionText(capacity, "1").asCapacities(counts);

    bool anyNew = false;
    for (auto [route, share] : llvm::zip(routes, capacities)) {
      if (capacity.hasValue())
        route.setCapacity(share.str());
      if (select.hasValue())
        anyNew |= setSelection(route, OptionText(select).asSelection());
      if (keepFirst.hasValue())
        route.setKeepFirst(OptionText(keepFirst).asInteger(0));
      if (keepLast.hasValue())
        route.setKeepLast(OptionText(keepLast).asInteger(0));
      if (gate.hasValue())
        setGate(route, OptionText(gate).asGate());
    }
    removeRedundancy(model);
    if (anyNew)
      remarkOnNewPredictors(model);
  }
};
} // namespace
