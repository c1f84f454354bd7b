//===- Probe.cpp - Opening routed units to measurement --------------------===//

#include "../Pruning/Channels.h"
#include "../Routing/Router.h"
#include "../Routing/TokenRows.h"
#include "mod/Dialect/Mod/Branches.h"
#include "mod/Dialect/Mod/Passes.h"

namespace mod {
#define GEN_PASS_DEF_PROBEPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;
using mlir::Value;

static void show(Builder &b, RouteOp route, StringRef kind, Value value) {
  addOutput(route->getParentOfType<mlir::func::FuncOp>(),
            toText("mod.", kind, ".", route.getLabel()),
            b.map(Fn::StopGradient, value));
}

static Value addNudge(RouteOp route, StringRef prefix) {
  return addInput(route->getParentOfType<mlir::func::FuncOp>(),
                  toText(prefix, route.getLabel()),
                  route.getScatter().getType());
}

static void probeChannels(RouteOp route, Value nudge, MatMulOp projection) {
  mlir::OpBuilder builder(projection->getNextNode());
  Builder b(builder, route.getLoc());
  nudge = GatherOp::create(builder, b.loc, nudge, route.getRows());
  Value nudged =
      b.add(projection, b.cast(b.reshape(nudge, getShape(projection)),
                               getElement(projection)));
  projection.getResult().replaceAllUsesExcept(nudged, nudged.getDefiningOp());
  Value hidden = b.map(Fn::StopGradient, toRows(b, projection.getLhs()));
  show(b, route, "hidden", spreadRows(builder, hidden, route));
}

namespace {
struct ProbeUnits final : BranchPass<mod::impl::ProbePassBase<ProbeUnits>> {
  void runOnBranch(mlir::func::FuncOp model) override {
    SmallVector<RouteOp> routes = getRoutes(model);
    for (RouteOp route : routes)
      require(route.getScatter() && route.isDepth(), "router ",
              route.getLabel(), " has no unit to probe");
    SmallVector<std::tuple<RouteOp, Value, MatMulOp>> hiddenLayers;
    for (const TransformerBlock &block : findBlocks(model))
      for (const Channels &channels : findChannels(block))
        for (RouteOp route : block.getRoutes())
          if (route.getUnit() == channels.kind)
            hiddenLayers.emplace_back(route,
                                      addNudge(route, "mod.nudge.hidden."),
                                      channels.projection);
    for (RouteOp route : routes) {
      ScatterAddOp scatter = route.getScatter();
      mlir::OpBuilder builder(scatter->getNextNode());
      Builder b(builder, route.getLoc());
      Value nudged = b.add(scatter, addNudge(route, "mod.nudge."));
      scatter.getResult().replaceAllUsesExcept(nudged, nudged.getDefiningOp());
      show(b, route, "input", findRouterStream(route));
      show(b, route, "update", b.sub(scatter, scatter.getBase()));
    }
    for (auto [route, nudge, projection] : hiddenLayers)
      probeChannels(route, nudge, projection);
  }
};
} // namespace
