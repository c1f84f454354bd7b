//===- ConvertKernelToGpu.cpp - Kernels for sm_80 and sm_90a --------------===//

#include "Hopper/Hopper.h"

#include "../Common/Conversion.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mod/Codegen/Translate.h"
#include "mod/Runtime/Program.h"

namespace mod::codegen {
#define GEN_PASS_DEF_CONVERTKERNELTOGPUPASS
#include "mod/Codegen/Passes.h.inc"
} // namespace mod::codegen

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

namespace LLVM = mlir::LLVM;
using mlir::func::FuncOp;
using mlir::gpu::GPUDialect;
using mlir::gpu::GPUModuleOp;
using mlir::NVVM::NVVMDialect;

static constexpr unsigned globalSpace = 1, sharedSpace = 3;

/// The dynamic shared memory, which is all that kernels use.
static LLVM::GlobalOp getSharedMemory(Emitter &e, GPUModuleOp module) {
  constexpr llvm::StringLiteral name = "shared_memory";
  if (auto known = module.lookupSymbol<LLVM::GlobalOp>(name))
    return known;
  return LLVM::GlobalOp::create(e, LLVM::LLVMArrayType::get(e.getI8Type(), 0),
                                /*isConstant=*/false, LLVM::Linkage::External,
                                name, {}, /*alignment=*/1024, sharedSpace);
}

/// Starts an entry point with the arguments of `source`, and returns those.
static Vals beginEntry(Emitter &e, StringRef name, FuncOp source,
                       const Variant &variant) {
  mlir::Type pointer = e.getType<LLVM::LLVMPointerType>(globalSpace);
  auto types = llvm::map_to_vector(source.getArgumentTypes(), [&](auto type) {
    return type.isInteger() ? type : pointer;
  });
  auto entry = LLVM::LLVMFuncOp::create(
      e, name,
      LLVM::LLVMFunctionType::get(e.getType<LLVM::LLVMVoidType>(), types));
  entry->setAttr(GPUDialect::getKernelFuncAttrName(), e.getUnitAttr());
  entry->setAttr(NVVMDialect::getKernelFuncAttrName(), e.getUnitAttr());
  entry->setAttr(NVVMDialect::getReqntidAttrName(),
                 e.getDenseI32ArrayAttr({int32_t(variant.threads), 1, 1}));
  // Otherwise ptxas spills registers to make room for more blocks.
  entry->setAttr(NVVMDialect::getMinctasmAttrName(),
                 e.getI32IntegerAttr(int32_t(variant.together)));
  // The emulator has no brx.idx.
  entry.setPassthroughAttr(
      e.getArrayAttr(e.getStrArrayAttr({"no-jump-tables", "true"})));
  e.setInsertionPointToEnd(entry.addEntryBlock(e));
  return llvm::map_to_vector(entry.getArguments(),
                             [&](mlir::Value value) { return e.wrap(value); });
}

/// The runtime lets a kernel start while the one before it runs. So it waits
/// for that to end, and then lets the next one start in turn.
static void followEarlierKernel(Emitter &e) {
  using mlir::NVVM::GridDepActionKind;
  for (auto action :
       {GridDepActionKind::wait, GridDepActionKind::launch_dependents})
    mlir::NVVM::GriddepcontrolOp::create(e, action);
}

static SmallVector<Variant> chooseVariants(mlir::Operation *op,
                                           TargetAttr target) {
  if (auto product = llvm::dyn_cast<kernel::MatMulOp>(op);
      product && product.getFormat() && product.getFormat()->getBits())
    return getCodedVariants(product);
  if (SmallVector<Variant> own = hopper::getVariants(op, target); !own.empty())
    return own;
  return llvm::TypeSwitch<mlir::Operation *, SmallVector<Variant>>(op)
      .Case<kernel::MatMulOp, kernel::OuterOp, kernel::AttentionOp,
            kernel::AttentionBackwardOp>(
          [&](auto tiled) { return getVariants(tiled, target); })
      .Case<kernel::RowsOp, kernel::AttentionStepOp, kernel::SelectOp,
            kernel::JoinOp, kernel::ExpandOp, kernel::SampleOp>(
          [](auto other) { return getVariants(other); });
}

static mlir::Attribute describe(const Variant &variant, const Block &block) {
  Emitter &e = block.e;
  return e.getAttr<kernel::GpuVariantAttr>(
      e.getAttr<nn::DimsAttr>(Shape{variant.blocks}), variant.threads,
      block.sharedBytes, block.isPersistent ? variant.together : 0,
      variant.estimate.empty() ? nn::DimsAttr()
                               : e.getAttr<nn::DimsAttr>(variant.estimate),
      block.scratchBytes,
      block.maps.empty() ? mlir::ArrayAttr() : e.getArrayAttr(block.maps));
}

static SmallVector<mlir::Attribute> emit(FuncOp source, TargetAttr target,
                                         bool keepsAll, GPUModuleOp module) {
  SmallVector<Variant> variants = chooseVariants(getKernelOp(source), target);
  if (!keepsAll)
    llvm::erase_if(variants,
                   [](const Variant &each) { return each.isOversized; });
  Emitter e(mlir::UnknownLoc::get(module.getContext()), module.getContext());
  SmallVector<mlir::Attribute> launches;
  for (auto [i, variant] : llvm::enumerate(variants)) {
    e.setInsertionPointToEnd(module.getBody());
    LLVM::GlobalOp shared = getSharedMemory(e, module);
    Vals arguments = beginEntry(
        e, runtime::GpuKernel::getEntry(source.getName(), i), source, variant);
    if (target.getArchitecture() == kernel::Architecture::Sm90a)
      followEarlierKernel(e);
    Block block(e, target, source, arguments,
                e.wrap(LLVM::AddressOfOp::create(e, shared)), variant.threads);
    variant.emit(block);
    LLVM::ReturnOp::create(e, mlir::ValueRange());
    launches.push_back(describe(variant, block));
  }
  return launches;
}

namespace {
struct ConvertKernelToGpu final
    : kernel::ModulePass<
          codegen::impl::ConvertKernelToGpuPassBase<ConvertKernelToGpu>> {
  using ModulePass::ModulePass;
  void run(mlir::ModuleOp module) override {
    TargetAttr target = kernel::getTarget(module);
    if (!target.isGpu() || findCodeModule(module))
      return markAllAnalysesPreserved();
    auto b = mlir::OpBuilder::atBlockEnd(module.getBody());
    mlir::Attribute chip = b.getAttr<mlir::NVVM::NVVMTargetAttr>(
        /*optLevel=*/2, gpuTriple, stringifyEnum(target.getArchitecture()),
        ptxVersion);
    auto code = GPUModuleOp::create(b, module.getLoc(), kernel::codeModuleName,
                                    ArrayRef(chip));
    module->setAttr(GPUDialect::getContainerModuleAttrName(), b.getUnitAttr());
    if (failed(convertKernels(module, [&](FuncOp source) {
          return emit(source, target, allVariants, code);
        })))
      signalPassFailure();
  }
};
} // namespace
