//===- Set.cpp - Changing how a routed model selects and gates ------------===//

#include "Router.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/NN/Builder.h"

namespace mod {
#define GEN_PASS_DEF_SETPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;

static void setGate(RouteOp route, Gate gate) {
  for (mlir::Operation *user : llvm::to_vector(route.getRows().getUsers())) {
    if (auto scatter = llvm::dyn_cast<ScatterAddOp>(user)) {
      mlir::OpBuilder builder(scatter);
      Builder b(builder, route.getLoc());
      scatter.getGatesMutable().assign(buildGates(b, route, gate));
    }
  }
}

namespace {
struct Set final : ModelPass<mod::impl::SetPassBase<Set>> {
  using ModelPass::ModelPass;

  void run(mlir::func::FuncOp model) override {
    llvm::MapVector<int64_t, RouteOp> routes;
    for (RouteOp route : getRoutes(model))
      routes[route.getBlock()] = route;
    SmallVector<int64_t> listed =
        OptionText(blocks, "all").asBlocks(llvm::to_vector(routes.keys()));
    SmallVector<Capacity> capacities =
        OptionText(capacity, "1").asCapacities(listed.size());

    for (auto [block, share] : llvm::zip(listed, capacities)) {
      RouteOp route = routes[block];
      if (capacity.hasValue())
        route.setCapacity(share.str());
      if (select.hasValue())
        route.setSelect(OptionText(select).asSelection());
      if (keepFirst.hasValue())
        route.setKeepFirst(OptionText(keepFirst).asInteger(0));
      if (gate.hasValue())
        setGate(route, OptionText(gate).asGate());
    }
    removeRedundancy(model);
  }
};
} // namespace
