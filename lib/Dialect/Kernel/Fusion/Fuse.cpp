//===- Fuse.cpp - Grouping ops into kernels -------------------------------===//

#include "KernelBuilder.h"
#include "NarrowOperands.h"
#include "Outliers.h"
#include "mlir/IR/Iterators.h"
#include "mod/Dialect/Kernel/Passes.h"
#include "mod/Dialect/Mod/Branches.h"
#include "mod/Dialect/NN/Builder.h"

namespace mod::kernel {
#define GEN_PASS_DEF_FUSEPASS
#include "mod/Dialect/Kernel/Passes.h.inc"
} // namespace mod::kernel

using namespace mod;
using namespace mod::kernel;
using mlir::Operation;
using mlir::Value;

namespace {
/// Makes kernels write straight to the caller's memory, where they can.
class Outputs {
public:
  Outputs(Host &host, mlir::func::FuncOp model)
      : host(host), outputs(model.front().getTerminator()->getOperands()),
        hasGradients(nn::hasGradients(model)) {}

  /// Takes care of the outputs that are among `values`, which are in memory.
  void bind(mlir::ValueRange values) {
    for (auto [i, output] : llvm::enumerate(outputs)) {
      if (!llvm::is_contained(values, skipReshapes(output)))
        continue;
      Value buffer = host.findBuffer(skipReshapes(output));
      // A caller may change an output before it asks for the backward pass.
      if (!buffer.getDefiningOp<AllocOp>() ||
          (hasGradients && isRead(output)) ||
          !moved.try_emplace(buffer, host.getOutput(i)).second)
        buildCopy(host, output, host.getOutput(i));
    }
  }
  void finish() {
    for (auto [buffer, output] : moved)
      buffer.replaceAllUsesWith(output);
  }

private:
  static bool isRead(Value output) {
    auto reshape = output.getDefiningOp<nn::ReshapeOp>();
    return !output.hasOneUse() || (reshape && isRead(reshape.getInput()));
  }

  Host &host;
  mlir::ValueRange outputs;
  bool hasGradients;
  llvm::DenseMap<Value, Value> moved;
};
} // namespace

/// Whether the kernel of `op` leaves out the unused slots that it sums over.
static bool stopsAtCounts(Operation *op) {
  auto sum = llvm::dyn_cast<nn::ReduceOp>(op);
  return sum ? sum.getKind() == nn::Reduction::Sum
             : llvm::isa<nn::MatMulOp>(op) && !isDotProduct(op) &&
                   nn::getRank(op->getResult(0)) == 2;
}

namespace {
struct Fuse final : nn::ModelPass<kernel::impl::FusePassBase<Fuse>> {
  using ModelPass::ModelPass;

  /// A merged decoder's second graph becomes the entry after the first.
  void run(mlir::func::FuncOp model) override {
    auto branches = getBranches(model);
    mlir::func::FuncOp first = fuse(model);
    if (branches.size() == 1)
      return;
    mlir::func::FuncOp second = branches[1];
    Operation *nested = second->getParentOp();
    second->moveAfter(first);
    second.setName(toText(first.getName(), ".cached"));
    second->setAttr(ModDialect::conditionAttr,
                    nested->getAttr(ModDialect::conditionAttr));
    if (mlir::Attribute checks = first->getAttr(checksAttr))
      second->setAttr(checksAttr, checks);
    nested->erase();
    fuse(second);
  }

  mlir::func::FuncOp fuse(mlir::func::FuncOp model) {
    simplifySelection(model);
    nn::removeRedundancy(model);
    checkSlotsStayApart(model, stopsAtCounts);

    if (words == "int8" ||
        (words == "codes" && !model.getOps<nn::DequantizeOp>().empty()))
      nn::rewriteEach(model, separateOutliers);
    Plan plan = planFusion(model);
    Host host(model,
              {operandType, panelDepth, panelWidth, step, words, swizzle});
    TileMaps tileMaps;
    Outputs outputs(host, model);
    outputs.bind(model.getArguments());
    for (Operation &op : model.front()) {
      if (auto group = plan.find(&op); group != plan.end()) {
        KernelBuilder(host, group->second, tileMaps).build();
        outputs.bind(op.getResults());
      }
    }
    outputs.finish();
    if (operandType != "f32" && nn::hasGradients(model))
      narrowOperands(host);
    model.erase();

    host.getFunction().walk<mlir::WalkOrder::PostOrder, mlir::ReverseIterator>(
        [](Operation *op) {
          if (mlir::isOpTriviallyDead(op))
            op->erase();
        });
    return host.getFunction();
  }
};
} // namespace
