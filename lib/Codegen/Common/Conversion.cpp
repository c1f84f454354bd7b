//===- Conversion.cpp - What the targets' conversions share ---------------===//

#include "Conversion.h"

using namespace mlir;
using namespace mod;
using namespace mod::kernel;

Operation *codegen::findCodeModule(ModuleOp module) {
  Operation *code = module.lookupSymbol(codeModuleName);
  return code && code->hasTrait<OpTrait::SymbolTable>() ? code : nullptr;
}

Operation *codegen::getKernelOp(func::FuncOp kernel) {
  return kernel.front().getTerminator()->getPrevNode();
}

static bool isOutlinedKernel(func::FuncOp function) {
  auto isArgument = [](Type type) {
    return type.isSignlessInteger(64) || isa<MemRefType>(type);
  };
  Operation *kernel = codegen::getKernelOp(function);
  return function.getBody().hasOneBlock() && kernel && isKernel(kernel) &&
         !function.getNumResults() &&
         llvm::all_of(function.getArgumentTypes(), isArgument) &&
         std::all_of(function.front().begin(), Block::iterator(kernel),
                     llvm::IsaPred<arith::ConstantOp>);
}

static bool isGpuCodeFormat(FormatAttr format) {
  return format && format.getColumns() == 32 && !format.getCentered() &&
         format.getRows() * format.getBits() >= 128 &&
         llvm::isPowerOf2_64(format.getRows());
}

/// Whether the target's matmul can read the packed matrix of `op`.
static bool hasFormatOf(MatMulOp op, TargetAttr target) {
  FormatAttr format = op.getFormatAttr(), floats = target.getFloatFormat();
  Type element = nn::getElement(op.getPacked());
  if (format == floats)
    return element == target.getOperandType();
  if (target.isGpu())
    return op.getNarrow() && isGpuCodeFormat(format);
  return format && format.getColumns() == floats.getColumns() &&
         (format.getBits() ||
          (element.isBF16() && format.getInterleave() == 2 &&
           format.getRows() == 2 * floats.getRows()));
}

static LogicalResult checkKernel(func::FuncOp function, TargetAttr target) {
  if (!isOutlinedKernel(function))
    return function.emitError("expected @")
           << function.getName()
           << " to be an entry, or one kernel on sizes and buffers";
  Operation *kernel = codegen::getKernelOp(function);
  if (!target.isGpu() && isa<JoinOp, ExpandOp, SampleOp>(kernel))
    return kernel->emitOpError("needs a GPU, but the target is ") << target;
  auto product = dyn_cast<MatMulOp>(kernel);
  auto expand = dyn_cast<ExpandOp>(kernel);
  if ((product && product.getPacked() && !hasFormatOf(product, target)) ||
      (expand &&
       (!isGpuCodeFormat(expand.getCodeFormat()) ||
        expand.getFloatFormat() != target.getFloatFormat() ||
        nn::getElement(expand.getFloats()) != target.getOperandType())))
    return kernel->emitOpError("expected a format that ")
           << target << " reads; run --kernel-assign-formats first";
  return success();
}

LogicalResult codegen::convertKernels(ModuleOp module, EmitKernel emit) {
  TargetAttr target = getTarget(module);
  for (func::FuncOp function : module.getOps<func::FuncOp>()) {
    if (nn::getEntry(function) || function.isExternal()) {
      if (!function.getOps<KernelOpInterface>().empty())
        return function.emitError("expected @")
               << function.getName()
               << " to launch its kernels; run --kernel-outline first";
      continue;
    }
    SmallVector<Attribute> variants;
    if (failed(checkKernel(function, target)) ||
        failed(diagnose(function.getLoc(), [&] { variants = emit(function); })))
      return failure();
    function.eraseBody();
    function->setAttr(variantsAttr,
                      ArrayAttr::get(module.getContext(), variants));
  }
  return success();
}
