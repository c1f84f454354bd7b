//===- PrepareModel.cpp - The model, ready to decode or to train ----------===//

#include "mod/Autodiff/Autodiff.h"
#include "mod/Dialect/Kernel/Passes.h"
#include "mod/Dialect/Mod/Parameters.h"
#include "mod/Dialect/Mod/Passes.h"

namespace mod::kernel {
#define GEN_PASS_DEF_PREPAREMODELPASS
#include "mod/Dialect/Kernel/Passes.h.inc"
} // namespace mod::kernel

using namespace mod;
using namespace mod::kernel;
using mlir::func::FuncOp;

/// Whether `model` is what `--mod-grad` makes to train those `globs`.
static bool trains(FuncOp model, StringRef globs) {
  llvm::StringSet<> inputs;
  for (unsigned i = 0; i < model.getNumArguments(); ++i)
    inputs.insert(nn::getInputName(model, i));
  auto all = llvm::to_vector(llvm::split(globs, ',')), unmatched = all;
  for (unsigned i = 0; i < model.getNumResults(); ++i) {
    if (!model.getResultAttr(i, nn::gradientAttr))
      continue;
    std::string output = nn::getOutputName(model, i);
    StringRef name = StringRef(output).rsplit('.').first;
    auto matches = [&](StringRef glob) { return matchesGlob(glob, name); };
    if (!inputs.contains(name) || llvm::none_of(all, matches))
      return false;
    llvm::erase_if(unmatched, matches);
  }
  return unmatched.empty();
}

namespace {
struct PrepareModel final
    : ModulePass<kernel::impl::PrepareModelPassBase<PrepareModel>> {
  using ModulePass::ModulePass;

  mlir::LogicalResult initialize(mlir::MLIRContext *context) override {
    return diagnose(mlir::UnknownLoc::get(context), [&] {
      require(recompute.empty() || !train.empty(),
              "option '--recompute' needs --train");
      require(!decode || train.empty(),
              "options '--decode' and '--train' need a library each");
    });
  }

  void run(mlir::ModuleOp module) override {
    if (!nn::getEntries(module).empty())
      return markAllAnalysesPreserved();

    FuncOp model = nn::getModel(module);
    auto target = module->getAttrOfType<TargetAttr>(targetAttr);
    require(!target || target.getPrecision() != Precision::Int8 ||
                (train.empty() && !nn::hasGradients(model)),
            "option '--precision': int8 is too coarse for gradients");
    for (FuncOp other : llvm::to_vector(module.getOps<FuncOp>()))
      if (other != model)
        other.erase();
    model.setName("run");

    bool needsGradients = !train.empty() && !trains(model, train);
    if ((decode || needsGradients) && !runPass(createDropCachePass(), module))
      return;
    if (needsGradients)
      runPass(autodiff::createGradPass({train, recompute, /*train=*/true}),
              module);
  }
};
} // namespace
