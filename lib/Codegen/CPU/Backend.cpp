//===- Backend.cpp - The CPU target ---------------------------------------===//

#include "Cpu.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mod/Codegen/Backend.h"
#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/X86TargetParser.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

namespace LLVM = mlir::LLVM;

// 24 of 32 registers, and 12 of 16. Eight rows divide common lengths, and 48
// columns most widths; attention's tiles of 64 queries need a power of two.
static constexpr Isa avx512 = {"avx512", "x86-64-v4", 16, {8, 3}, {6, 4}};
static constexpr Isa avx2 = {"avx2", "x86-64-v3", 8, {4, 3}, {6, 2}};

Memory Function::allocate(mlir::Type element, const Dim &count) {
  Memory memory =
      Memory{scratch, e.getI8Type()} + scratchBytes.getConstant().value_or(0);
  scratchBytes =
      scratchBytes + ceilDiv(count * element.getIntOrFloatBitWidth(), 512) * 64;
  return memory.as(element);
}

void Function::prefetch(Memory memory) {
  LLVM::Prefetch::create(e, memory.pointer, /*rw=*/0, /*hint=*/2, /*cache=*/1);
}

void Function::copyRow(mlir::Region &region, SmallVector<Lanes> leading,
                       Val start, Val count, Memory to) {
  leading.emplace_back();
  e.loopVectors(count, isa.lanes, [&](Val i, Val mask) {
    leading.back() = Lanes::from(start + i, isa.lanes);
    Val elements = run(region, leading, isa.lanes, mask)[0];
    (to + i).store(mask ? select(mask, elements, 0) : elements);
  });
}

namespace {
class CpuBackend final : public Backend {
public:
  CpuBackend(const Isa &isa, StringRef tuning,
             std::optional<Precision> precision)
      : isa(isa), tuning(tuning), precision(precision),
        machine(createMachine(hostTriple, isa.level, "")) {}

  std::string getTarget() const override { return isa.name.str(); }
  std::vector<std::string>
  getExtensions(const llvm::Module &code) const override;
  bool isGpu() const override { return false; }
  kernel::FusePassOptions getLayout() const override {
    return {"f32", depthUnroll, unsigned(isa.getPanelWidth()), /*step=*/false,
            !precision                     ? "codes"
            : precision == Precision::BF16 ? "bf16"
            : precision == Precision::Int8 ? "int8"
                                           : ""};
  }
  llvm::TargetMachine &getMachine() const override { return *machine; }
  Shape emit(mlir::func::FuncOp source, mlir::ModuleOp module) const override;
  void legalize(mlir::ModuleOp module) const override;

private:
  /// Starts a function whose first parameter is the array of the kernel's
  /// arguments. Returns those, and then the other parameters.
  Vals beginFunction(Emitter &e, StringRef name, mlir::func::FuncOp source,
                     ArrayRef<mlir::Type> others) const;

  Isa isa;
  std::string tuning;
  std::optional<Precision> precision;
  std::unique_ptr<llvm::TargetMachine> machine;
};
} // namespace

/// Only the kernels that use an extension may have it, so that an f32 library
/// runs without.
std::vector<std::string>
CpuBackend::getExtensions(const llvm::Module &code) const {
  std::set<std::string> names;
  for (const llvm::Function &function : code)
    if (StringRef feature =
            function.getFnAttribute("target-features").getValueAsString();
        feature.consume_front("+"))
      names.insert(feature.str());
  return {names.begin(), names.end()};
}

Vals CpuBackend::beginFunction(Emitter &e, StringRef name,
                               mlir::func::FuncOp source,
                               ArrayRef<mlir::Type> others) const {
  mlir::Type pointer = e.getType<LLVM::LLVMPointerType>();
  SmallVector<mlir::Type> types = {pointer};
  llvm::append_range(types, others);
  auto function = LLVM::LLVMFuncOp::create(
      e, name, LLVM::LLVMFunctionType::get(e.getI64Type(), types));
  function.setVisibility_(LLVM::Visibility::Hidden);
  function.setTuneCpu(tuning);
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

Shape CpuBackend::emit(mlir::func::FuncOp source, mlir::ModuleOp module) const {
  std::unique_ptr<Kernel> kernel;
  llvm::TypeSwitch<mlir::Operation *>(getKernelOp(source))
      .Case([&](kernel::AttentionOp op) {
        // The backward pass recomputes in f32 the scores that `statistics` sum
        // up.
        kernel = createKernel(op, precision == Precision::BF16 && isa.hasBf16 &&
                                      op.getStatistics().empty() &&
                                      op.getDropout().empty());
      })
      .Case<kernel::RowsOp, kernel::MatMulOp, kernel::OuterOp,
            kernel::AttentionBackwardOp, kernel::SelectOp>(
          [&](auto op) { kernel = createKernel(op); });
  Emitter e(mlir::UnknownLoc::get(module.getContext()), module.getContext());

  e.setInsertionPointToEnd(module.getBody());
  Function counter(
      e, isa, source,
      beginFunction(e, getCountFunctionName(source.getName()), source, {}));
  LLVM::ReturnOp::create(e, kernel->countItems(counter).value);

  e.setInsertionPointToEnd(module.getBody());
  Vals values = beginFunction(
      e, source.getName(), source,
      {e.getI64Type(), e.getI64Type(), e.getType<LLVM::LLVMPointerType>()});
  Val scratch = values.pop_back_val(), end = values.pop_back_val(),
      begin = values.pop_back_val();
  Function runner(e, isa, source, values, scratch);
  LLVM::ReturnOp::create(e, kernel->run(runner, begin, end).value);
  if (!runner.extension.empty())
    llvm::cast<LLVM::LLVMFuncOp>(module.getBody()->back())
        .setTargetFeaturesAttr(LLVM::TargetFeaturesAttr::get(
            e.getContext(), toText("+", runner.extension)));
  return {kernel->serialItems, kernel->grain, runner.scratchBytes};
}

/// sin, cos and pow go to libm: upstream's sine loses the large angles of RoPE.
void CpuBackend::legalize(mlir::ModuleOp module) const {
  approximateMath(module, {"math.exp", "math.log", "math.tanh", "math.erf"});
}

std::unique_ptr<Backend>
mod::createCpuBackend(StringRef cpu, std::optional<Precision> precision) {
  if (cpu == avx512.name || cpu == avx2.name)
    return std::make_unique<CpuBackend>(cpu == avx2.name ? avx2 : avx512,
                                        "generic", precision);
  SmallVector<StringRef> features;
  llvm::StringMap<bool> host = llvm::sys::getHostCPUFeatures();
  if (cpu == "native") {
    llvm::copy_if(host.keys(), std::back_inserter(features),
                  [&](StringRef f) { return host[f]; });
    cpu = llvm::sys::getHostCPUName();
  } else {
    require(llvm::X86::parseArchX86(cpu, /*Only64Bit=*/true) !=
                llvm::X86::CK_None,
            "option '--cpu': expected native, avx2, avx512 or a processor such "
            "as znver4, got '",
            cpu, "'");
    llvm::X86::getFeaturesForCPU(cpu, features);
  }
  require(llvm::is_contained(features, "avx2"), "option '--cpu': ", cpu,
          " lacks AVX2");
  Isa isa = llvm::is_contained(features, "avx512vl") ? avx512 : avx2;
  isa.hasVnni = llvm::is_contained(features, "avx512vnni");
  isa.hasBf16 = llvm::is_contained(features, "avx512bf16");
  return std::make_unique<CpuBackend>(isa, cpu, precision);
}
