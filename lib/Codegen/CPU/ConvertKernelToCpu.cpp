//===- ConvertKernelToCpu.cpp - Kernels as functions for threads ----------===//

#include "Cpu.h"

#include "../Common/Conversion.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace mod::codegen {
#define GEN_PASS_DEF_CONVERTKERNELTOCPUPASS
#include "mod/Codegen/Passes.h.inc"
} // namespace mod::codegen

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

namespace LLVM = mlir::LLVM;

using kernel::TargetAttr;
using mlir::func::FuncOp;

/// Whether to round floats that no pack has rounded, where that is faster.
static bool roundsToBf16(mlir::Operation *op, kernel::Precision precision) {
  using kernel::Precision;
  constexpr int64_t shallow = 15;
  return llvm::TypeSwitch<mlir::Operation *, bool>(op)
      .Case([&](kernel::AttentionOp attention) {
        // The backward pass recomputes in f32 the scores that `statistics` sum
        // up.
        return (precision == Precision::BF16 || precision == Precision::Int8) &&
               attention.getStatistics().empty() &&
               attention.getDropout().empty();
      })
      .Case([&](kernel::MatMulOp product) {
        // A shallow one would gain nothing, and may be of positions.
        return precision == Precision::BF16 &&
               !getExtent(product.getDepth()).isAtMost(shallow);
      })
      .Default(precision == Precision::BF16);
}

static std::unique_ptr<Kernel>
chooseEmitter(mlir::Operation *op, const Isa &isa, TargetAttr target) {
  bool inBf16 = isa.hasBf16 && roundsToBf16(op, target.getPrecision());
  return llvm::TypeSwitch<mlir::Operation *, std::unique_ptr<Kernel>>(op)
      .Case<kernel::MatMulOp, kernel::OuterOp, kernel::AttentionOp>(
          [&](auto product) { return createKernel(product, isa, inBf16); })
      .Case([&](kernel::AttentionBackwardOp backward) {
        return createKernel(backward, isa);
      })
      .Case<kernel::RowsOp, kernel::AttentionStepOp, kernel::SelectOp>(
          [](auto other) { return createKernel(other); });
}

/// Starts a function whose first parameter is the array of the kernel's
/// arguments. Returns those, and then the other parameters.
static Vals beginFunction(Emitter &e, StringRef name, FuncOp source,
                          const Isa &isa, TargetAttr target,
                          ArrayRef<mlir::Type> others) {
  mlir::Type pointer = e.getType<LLVM::LLVMPointerType>();
  SmallVector<mlir::Type> types = {pointer};
  llvm::append_range(types, others);
  auto function = LLVM::LLVMFuncOp::create(
      e, name, LLVM::LLVMFunctionType::get(e.getI64Type(), types));
  function.setVisibility_(LLVM::Visibility::Hidden);
  function.setTargetCpu(isa.isWide() ? "x86-64-v4" : "x86-64-v3");
  function.setTuneCpu(target.getTune());
  e.setInsertionPointToEnd(function.addEntryBlock(e));

  Vals values;
  for (auto [i, type] : llvm::enumerate(source.getArgumentTypes())) {
    Val word =
        (Memory{e.wrap(function.getArgument(0)), e.getI64Type()} + i).load();
    values.push_back(type.isInteger() ? word
                                      : e.wrap(LLVM::IntToPtrOp::create(
                                            e, pointer, word.value)));
  }
  for (mlir::Value parameter : function.getArguments().drop_front())
    values.push_back(e.wrap(parameter));
  return values;
}

/// Emits the variant of that number.
static kernel::CpuVariantAttr emit(FuncOp source, size_t number, const Isa &isa,
                                   TargetAttr target, mlir::ModuleOp module) {
  std::unique_ptr<Kernel> kernel =
      chooseEmitter(getKernelOp(source), isa, target);
  Emitter e(mlir::UnknownLoc::get(module.getContext()), module.getContext());
  auto [countName, runName] = getCpuFunctionNames(source.getName(), number);

  e.setInsertionPointToEnd(module.getBody());
  Function counter(e, isa, source,
                   beginFunction(e, countName, source, isa, target, {}));
  LLVM::ReturnOp::create(e, kernel->countItems(counter).value);

  e.setInsertionPointToEnd(module.getBody());
  Vals values = beginFunction(
      e, runName, source, isa, target,
      {e.getI64Type(), e.getI64Type(), e.getType<LLVM::LLVMPointerType>()});
  Val scratch = values.pop_back_val(), end = values.pop_back_val(),
      begin = values.pop_back_val();
  Function runner(e, isa, source, values, scratch);
  LLVM::ReturnOp::create(e, kernel->run(runner, begin, end).value);
  if (!runner.extension.empty())
    llvm::cast<LLVM::LLVMFuncOp>(module.getBody()->back())
        .setTargetFeaturesAttr(LLVM::TargetFeaturesAttr::get(
            e.getContext(), toText("+", runner.extension)));
  auto wrap = [&](const Dim &size) {
    return e.getAttr<nn::DimsAttr>(Shape{size});
  };
  StringRef plain = isa.isWide() ? "avx512" : "avx2";
  return e.getAttr<kernel::CpuVariantAttr>(
      runner.extension.empty() ? plain : runner.extension,
      wrap(kernel->serialItems), wrap(kernel->grain),
      wrap(runner.scratchBytes));
}

/// For a portable target, each width has a variant, and another without the
/// extension if that one has used any.
static SmallVector<mlir::Attribute>
emitVariants(FuncOp source, TargetAttr target, mlir::ModuleOp module) {
  SmallVector<mlir::Attribute> variants;
  auto add = [&](const Isa &isa) {
    kernel::CpuVariantAttr variant =
        emit(source, variants.size(), isa, target, module);
    variants.push_back(variant);
    return variant.getNeeds();
  };
  if (!target.getPortable()) {
    bool isWide = target.getArchitecture() == kernel::Architecture::Avx512;
    add({isWide ? 16 : 8, target.getVnni(), target.getBf16()});
    return variants;
  }
  if (add({16, /*hasVnni=*/true, /*hasBf16=*/true}) != "avx512")
    add({16});
  if (add({8, /*hasVnni=*/true}) != "avx2")
    add({8});
  return variants;
}

namespace {
struct ConvertKernelToCpu final
    : kernel::ModulePass<
          codegen::impl::ConvertKernelToCpuPassBase<ConvertKernelToCpu>> {
  void run(mlir::ModuleOp module) override {
    TargetAttr target = kernel::getTarget(module);
    if (target.isGpu() || findCodeModule(module))
      return markAllAnalysesPreserved();
    auto code = mlir::ModuleOp::create(module.getLoc(), kernel::codeModuleName);
    module.push_back(code);
    if (failed(convertKernels(module, [&](FuncOp source) {
          return emitVariants(source, target, code);
        })))
      signalPassFailure();
  }
};
} // namespace
