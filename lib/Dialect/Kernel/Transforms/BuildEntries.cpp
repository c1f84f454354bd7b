//===- BuildEntries.cpp - A function for each entry of a library ----------===//

#include "mod/Dialect/Kernel/Passes.h"
#include "mod/Dialect/Mod/Branches.h"
#include "mod/Dialect/Mod/InputRoles.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/Mod/Source.h"

namespace mod::kernel {
#define GEN_PASS_DEF_BUILDENTRIESPASS
#include "mod/Dialect/Kernel/Passes.h.inc"
} // namespace mod::kernel

using namespace mod;
using namespace mod::kernel;
using mlir::ModuleOp;
using mlir::func::FuncOp;
using nn::EntryKind;

static void appendEntry(ModuleOp module, FuncOp function, StringRef name,
                        EntryKind kind) {
  module.push_back(function);
  function.setName(name);
  nn::setEntry(function, kind);
}

/// A merged decoder's second graph leaves its nested module.
static void addCachedEntry(ModuleOp module, FuncOp second) {
  mlir::Operation *nested = second->getParentOp();
  second->moveBefore(module.getBody(), module.getBody()->end());
  second.setName("run.cached");
  second->setAttr(nn::entryAttr,
                  nn::EntryAttr::get(module.getContext(), EntryKind::Cached,
                                     nested->getAttrOfType<mlir::StringAttr>(
                                         ModDialect::conditionAttr)));
  nested->erase();
}

/// An input that the runtime could only guess at gets no role.
static void recordRoles(ModuleOp module, FuncOp model) {
  mlir::Builder builder(module);
  mlir::NamedAttrList roles;
  for (auto [i, role] : llvm::enumerate(findInputRoles(model)))
    if (role != InputRole::Positions || countsFromZero(model))
      roles.set(nn::getInputName(model, i),
                builder.getStringAttr(getName(role)));
  module->setAttr(rolesAttr, roles.getDictionary(module.getContext()));
}

/// bf16 has the range of f32, and as many bits as a product of bytes keeps.
static std::string getCacheType(TargetAttr target) {
  return llvm::is_contained({Precision::BF16, Precision::Int8},
                            target.getPrecision())
             ? "bf16"
             : toText(target.getOperandType());
}

namespace {
/// Functions in no module. Only cross-attention has a source.
struct Decoder {
  mlir::OwningOpRef<FuncOp> model, source;
};

struct BuildEntries final
    : ModulePass<kernel::impl::BuildEntriesPassBase<BuildEntries>> {
  using ModulePass::ModulePass;

  void checkAgreement(ArrayRef<FuncOp> entries) const {
    auto has = [&](EntryKind kind) {
      return llvm::any_of(entries, [&](FuncOp entry) {
        return nn::getEntry(entry).getKind() == kind;
      });
    };
    require(!decode || has(EntryKind::Step),
            "option '--decode': the IR has been lowered without it");
    require(!train || has(EntryKind::Training) || has(EntryKind::Backward),
            "option '--train': the IR has been lowered without it");
  }

  /// A copy of the model that decodes. It is null after a failure.
  Decoder buildDecoder(ModuleOp module, EntryKind kind) {
    DecodePassOptions options;
    options.cacheType = getCacheType(getTarget(module));
    options.skipsUnwanted = kind == EntryKind::Prefill;
    ModuleOp copy = module.clone();
    module.push_back(copy);
    if (!runPass(createDecodePass(options), copy))
      return {};
    auto take = [](FuncOp function) {
      if (function)
        function->remove();
      return function;
    };
    Decoder decoder{take(nn::getModel(copy)),
                    take(copy.lookupSymbol<FuncOp>(sourceName))};
    copy.erase();
    return decoder;
  }

  void run(ModuleOp module) override {
    if (SmallVector<FuncOp> known = nn::getEntries(module); !known.empty()) {
      checkAgreement(known);
      return markAllAnalysesPreserved();
    }
    require(!train || nn::hasGradients(nn::getModel(module)),
            "the model has no gradients; use --mod-grad first");
    if (FuncOp model = nn::getModel(module); !nn::hasGradients(model))
      recordRoles(module, model);
    Decoder prefill, step;
    if (decode) {
      step = buildDecoder(module, EntryKind::Step);
      if (step.model)
        prefill = buildDecoder(module, EntryKind::Prefill);
    }
    if ((decode && !prefill.model) ||
        !runPass(createSkipUnreadPass(), module) ||
        !runPass(createSkipPaddingPass(), module))
      return;

    auto branches = getBranches(nn::getModel(module));
    nn::setEntry(branches[0], train ? EntryKind::Training : EntryKind::Run);
    if (branches.size() > 1)
      addCachedEntry(module, branches[1]);
    if (step.source) {
      step.source->setPublic();
      appendEntry(module, step.source.release(), sourceName,
                  EntryKind::Prefill);
    }
    if (decode) {
      appendEntry(module, prefill.model.release(), "prefill",
                  EntryKind::Prefill);
      appendEntry(module, step.model.release(), "step", EntryKind::Step);
    }
  }
};
} // namespace
