//===- Backend.cpp - The targets sm_80 and sm_90a -------------------------===//

#include "Block.h"
#include "Math.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mod/Runtime/Program.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Target/TargetMachine.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

namespace LLVM = mlir::LLVM;
using mlir::NVVM::NVVMDialect;

static constexpr unsigned globalSpace = 1, sharedSpace = 3;
/// As many blocks of four warps as always fit an H100's multiprocessor,
/// whatever their registers and shared memory.
static constexpr int64_t persistentBlocks = 2;

static std::unique_ptr<llvm::TargetMachine>
createGpuMachine(StringRef architecture) {
  // Addresses in shared memory need only 32 bits. LLVM has no other way to say.
  if (llvm::cl::Option *option =
          llvm::cl::getRegisteredOptions().lookup("nvptx-short-ptr"))
    static_cast<llvm::cl::opt<bool> *>(option)->setValue(true);
  return createMachine("nvptx64-nvidia-cuda", architecture, "+ptx80");
}

namespace {
class GpuBackend final : public Backend {
public:
  GpuBackend(StringRef architecture, Precision precision)
      : target{precision, architecture == "sm_90a"},
        machine(createGpuMachine(architecture)) {}

  std::string getTarget() const override {
    return machine->getTargetCPU().str();
  }
  bool isGpu() const override { return true; }
  kernel::FusePassOptions getLayout() const override {
    return {.operandType = target.precision == Precision::BF16  ? "bf16"
                           : target.precision == Precision::F16 ? "f16"
                                                                : "f32",
            .panelDepth = panelDepth,
            .panelWidth = unsigned(getPanelWidth(target.hasWgmma())),
            .words = "",
            .swizzle = target.hasWgmma()};
  }
  llvm::TargetMachine &getMachine() const override { return *machine; }
  Shape emit(mlir::func::FuncOp source, mlir::ModuleOp module) const override;
  void legalize(mlir::ModuleOp module) const override;

private:
  Target target;
  std::unique_ptr<llvm::TargetMachine> machine;
};
} // namespace

/// The dynamic shared memory, which is all that kernels use.
static LLVM::GlobalOp getSharedMemory(Emitter &e, mlir::ModuleOp module) {
  constexpr llvm::StringLiteral name = "shared_memory";
  if (auto known = module.lookupSymbol<LLVM::GlobalOp>(name))
    return known;
  return LLVM::GlobalOp::create(e, LLVM::LLVMArrayType::get(e.getI8Type(), 0),
                                /*isConstant=*/false, LLVM::Linkage::External,
                                name, {}, /*alignment=*/1024, sharedSpace);
}

/// Starts an entry point with the arguments of `source`, and returns those.
static Vals beginEntry(Emitter &e, StringRef name, mlir::func::FuncOp source,
                       int64_t threads) {
  mlir::Type pointer = e.getType<LLVM::LLVMPointerType>(globalSpace);
  auto types = llvm::map_to_vector(source.getArgumentTypes(), [&](auto type) {
    return type.isInteger() ? type : pointer;
  });
  auto entry = LLVM::LLVMFuncOp::create(
      e, name,
      LLVM::LLVMFunctionType::get(e.getType<LLVM::LLVMVoidType>(), types));
  entry->setAttr(NVVMDialect::getKernelFuncAttrName(), e.getUnitAttr());
  entry->setAttr(NVVMDialect::getReqntidAttrName(),
                 e.getDenseI32ArrayAttr({int32_t(threads), 1, 1}));
  // Otherwise ptxas spills registers to make room for more blocks.
  entry->setAttr(NVVMDialect::getMinctasmAttrName(), e.getI32IntegerAttr(1));
  e.setInsertionPointToEnd(entry.addEntryBlock(e));
  return llvm::map_to_vector(entry.getArguments(),
                             [&](mlir::Value value) { return e.wrap(value); });
}

Shape GpuBackend::emit(mlir::func::FuncOp source, mlir::ModuleOp module) const {
  SmallVector<Variant> variants;
  llvm::TypeSwitch<mlir::Operation *>(getKernelOp(source))
      .Case<kernel::MatMulOp, kernel::OuterOp>(
          [&](auto op) { variants = getVariants(op, target); })
      .Case<kernel::RowsOp, kernel::AttentionOp, kernel::SelectOp>(
          [&](auto op) { variants = getVariants(op); })
      .Case([&](kernel::AttentionBackwardOp op) {
        variants = getVariants(op, target.precision);
      });
  Emitter e(mlir::UnknownLoc::get(module.getContext()), module.getContext());
  Shape geometry;
  for (auto [i, variant] : llvm::enumerate(variants)) {
    e.setInsertionPointToEnd(module.getBody());
    LLVM::GlobalOp shared = getSharedMemory(e, module);
    Vals arguments =
        beginEntry(e, runtime::GpuKernel::getEntry(source.getName(), i), source,
                   variant.threads);
    Block block(e, target, source, arguments,
                e.wrap(LLVM::AddressOfOp::create(e, shared)), variant.threads);
    variant.emit(block);
    LLVM::ReturnOp::create(e, mlir::ValueRange());
    geometry.append({variant.blocks, variant.threads, block.sharedBytes,
                     block.isPersistent ? persistentBlocks : 0});
  }
  return geometry;
}

/// LLVM would load the lanes one by one, although they share a guard.
static void branchOnUniformMask(LLVM::MaskedLoadOp op) {
  auto mask = op.getMask().getDefiningOp<mlir::vector::BroadcastOp>();
  if (!mask)
    return;
  Emitter e(op.getLoc(), op);
  Val zeros = e.wrap(op.getPassThru());
  Memory memory{e.wrap(op.getData()), zeros.getElement(), /*isConstant=*/false,
                op.getAlignment()};
  op.replaceAllUsesWith(
      e.when(e.wrap(mask.getSource()), zeros,
             [&]() -> Vals { return {memory.load(zeros.getLanes())}; })[0]
          .value);
  op.erase();
}

void GpuBackend::legalize(mlir::ModuleOp module) const {
  module.walk(branchOnUniformMask);
  expandMath(module);
}

std::unique_ptr<Backend> mod::createGpuBackend(StringRef architecture,
                                               Precision precision) {
  return std::make_unique<GpuBackend>(architecture, precision);
}
