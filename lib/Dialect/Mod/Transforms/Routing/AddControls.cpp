//===- AddControls.cpp - Capacities and thresholds as an input ------------===//

#include "mod/Dialect/Mod/Branches.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/NN/Builder.h"

namespace mod {
#define GEN_PASS_DEF_ADDCONTROLSPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;

namespace {
struct AddControls final
    : BranchPass<mod::impl::AddControlsPassBase<AddControls>> {
  void runOnBranch(mlir::func::FuncOp model) override {
    SmallVector<std::string> labels;
    for (RouteOp route : getRoutes(model)) {
      require(!route.getControls(), "the model has controls already");
      if (route.isDepth())
        labels.push_back(route.getLabel());
    }
    require(!labels.empty(),
            "the model routes only experts, which have no controls");
    mlir::Value controls =
        addInput(model, controlsName,
                 getTensorType({std::ssize(labels), 2},
                               mlir::Float32Type::get(&getContext())));
    // The loss of a router may have given it a second route.
    for (RouteOp route : model.getOps<RouteOp>()) {
      if (!route.isDepth())
        continue;
      mlir::OpBuilder builder(route);
      Builder b(builder, route.getLoc());
      int64_t row = llvm::find(labels, route.getLabel()) - labels.begin();
      route.getControlsMutable().assign(
          b.squeeze(b.slice(controls, 0, row, 1), 0));
    }
  }
};
} // namespace
