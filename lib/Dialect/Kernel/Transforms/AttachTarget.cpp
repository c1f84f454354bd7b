//===- AttachTarget.cpp - What to compile for -----------------------------===//

#include "mod/Dialect/Kernel/Passes.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/X86TargetParser.h"

namespace mod::kernel {
#define GEN_PASS_DEF_ATTACHTARGETPASS
#include "mod/Dialect/Kernel/Passes.h.inc"
} // namespace mod::kernel

using namespace mod;
using namespace mod::kernel;

/// The type that most of the model's matrix products have.
static Precision getOwnPrecision(mlir::ModuleOp module) {
  std::map<Precision, int64_t> counts = {{Precision::F32, 0}};
  module.walk([&](mlir::Operation *op) {
    int64_t products =
        llvm::TypeSwitch<mlir::Operation *, int64_t>(op)
            .Case([](nn::MatMulOp product) {
              return nn::isFloat(product) && nn::getDim(product, -1) != 1;
            })
            .Case([](nn::ConvOp) { return 1; })
            .Case<nn::AttentionOp, nn::AttentionForwardOp,
                  nn::CachedAttentionOp>([](auto) { return 2; })
            .Default(int64_t(0));
    if (!products)
      return;
    mlir::Type element = nn::getElement(op->getResult(0));
    counts[element.isF16()    ? Precision::F16
           : element.isBF16() ? Precision::BF16
                              : Precision::F32] += products;
  });
  return llvm::max_element(counts, llvm::less_second())->first;
}

static TargetAttr getCpuTarget(mlir::MLIRContext *context, StringRef cpu,
                               Precision precision) {
  require(
      precision != Precision::TF32 && precision != Precision::F16,
      "option '--precision': the CPU computes products in f32, bf16 or int8");
  if (cpu.empty() || cpu == "any")
    return TargetAttr::get(context, Architecture::Avx2, precision, "generic",
                           /*vnni=*/false, /*bf16=*/false, /*portable=*/true);
  llvm::StringMap<bool> features;
  if (cpu == "avx2" || cpu == "avx512") {
    features = {{"avx2", true}, {"avx512vl", cpu == "avx512"}};
    cpu = "generic";
  } else if (cpu == "native") {
    features = llvm::sys::getHostCPUFeatures();
    cpu = llvm::sys::getHostCPUName();
  } else {
    require(llvm::X86::parseArchX86(cpu, /*Only64Bit=*/true) !=
                llvm::X86::CK_None,
            "option '--cpu': expected any, native, avx2, avx512 or a processor "
            "such as znver4, got '",
            cpu, "'");
    SmallVector<StringRef> listed;
    llvm::X86::getFeaturesForCPU(cpu, listed);
    for (StringRef feature : listed) {
      features[feature] = true;
      llvm::X86::updateImpliedFeatures(feature, /*Enabled=*/true, features);
    }
  }
  auto has = [&](StringRef name) { return features.lookup(name); };
  require(has("avx2"), "option '--cpu': ", cpu, " lacks AVX2");
  bool isWide = has("avx512vl");
  return TargetAttr::get(context,
                         isWide ? Architecture::Avx512 : Architecture::Avx2,
                         precision, cpu, has(isWide ? "avx512vnni" : "avxvnni"),
                         isWide && has("avx512bf16"), /*portable=*/false);
}

namespace {
struct AttachTarget final : kernel::impl::AttachTargetPassBase<AttachTarget> {
  using AttachTargetPassBase::AttachTargetPassBase;

  std::optional<Precision> getPrecision() const {
    std::optional<Precision> given = symbolizePrecision(precision);
    require(
        precision.empty() || (given && given != Precision::Stored),
        "option '--precision': expected f32, tf32, bf16, f16 or int8, got '",
        precision, "'");
    return given;
  }

  TargetAttr choose(mlir::ModuleOp module) {
    std::optional<Precision> given = getPrecision();
    if (target.empty() || target == "cpu")
      return getCpuTarget(&getContext(), cpu,
                          given.value_or(Precision::Stored));
    require(target == "sm_80" || target == "sm_90a",
            "option '--target': expected cpu or sm_80 or sm_90a, got '", target,
            "'");
    require(cpu.empty() || cpu == "native",
            "option '--cpu' needs --target=cpu");
    require(given != Precision::Int8,
            "option '--precision': int8 needs --target=cpu");
    return TargetAttr::get(&getContext(), *symbolizeArchitecture(target),
                           given ? *given : getOwnPrecision(module), "generic",
                           /*vnni=*/false, /*bf16=*/false, /*portable=*/false);
  }

  void checkAgreement(TargetAttr known) {
    auto check = [&](StringRef name, StringRef value, auto agrees) {
      require(value.empty() || agrees(), "option '--", name, "=", value,
              "': the IR has been lowered for ", known);
    };
    check("target", target, [&] {
      return target ==
             (known.isGpu() ? stringifyEnum(known.getArchitecture()) : "cpu");
    });
    check("cpu", cpu, [&] {
      return known.isGpu() ? cpu == "native"
                           : known == getCpuTarget(&getContext(), cpu,
                                                   known.getPrecision());
    });
    check("precision", precision,
          [&] { return getPrecision() == known.getPrecision(); });
  }

  void runOnOperation() override {
    mlir::ModuleOp module = getOperation();
    // A bad option is no fault of the file's.
    if (failed(diagnose(mlir::UnknownLoc::get(&getContext()), [&] {
          if (auto known = module->getAttrOfType<TargetAttr>(targetAttr))
            checkAgreement(known);
          else
            module->setAttr(targetAttr, choose(module));
        })))
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};
} // namespace
