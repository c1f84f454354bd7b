//===- Fuse.cpp - Grouping ops into kernels -------------------------------===//

#include "KernelBuilder.h"
#include "mlir/IR/Iterators.h"
#include "mod/Dialect/Kernel/Passes.h"
#include "mod/Dialect/NN/Model.h"

namespace mod::kernel {
#define GEN_PASS_DEF_FUSEPASS
#include "mod/Dialect/Kernel/Passes.h.inc"
} // namespace mod::kernel

using namespace mod;
using namespace mod::kernel;
using mlir::Operation;
using mlir::Value;

/// Makes kernels write straight to the caller's memory, where they can.
static void bindOutputs(Host &host, mlir::ValueRange outputs) {
  llvm::DenseMap<Value, Value> moved;
  for (auto [i, output] : llvm::enumerate(outputs)) {
    Value buffer = host.findBuffer(skipReshapes(output));
    if (!buffer || !buffer.getDefiningOp<AllocOp>() ||
        !moved.try_emplace(buffer, host.getOutput(i)).second)
      buildCopy(host, output, host.getOutput(i));
  }
  for (auto [buffer, output] : moved)
    buffer.replaceAllUsesWith(output);
}

namespace {
struct Fuse final : nn::ModelPass<kernel::impl::FusePassBase<Fuse>> {
  using ModelPass::ModelPass;

  void run(mlir::func::FuncOp model) override {
    nn::removeRedundancy(model);
    checkSlotsStayApart(model);
    Plan plan = planFusion(model);
    Host host(model, {operandType, panelDepth, panelWidth});
    TileMaps tileMaps;
    for (Operation &op : model.front())
      if (auto group = plan.find(&op); group != plan.end())
        buildKernel(host, group->second, tileMaps);
    bindOutputs(host, model.front().getTerminator()->getOperands());
    model.erase();

    host.getFunction().walk<mlir::WalkOrder::PostOrder, mlir::ReverseIterator>(
        [](Operation *op) {
          if (mlir::isOpTriviallyDead(op))
            op->erase();
        });
  }
};
} // namespace
