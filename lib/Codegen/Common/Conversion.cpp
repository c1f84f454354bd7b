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

/// Whether the target's matmul can read the packed matrix of `op`.
static bool hasFormatOf(MatMulOp op, TargetAttr target) {
  FormatAttr format = op.getFormatAttr(), floats = target.getFloatFormat();
  Type element = nn::getElement(op.getPacked());
  if (format == floats)
    return element == target.getOperandType();
  return format && !target.isGpu() &&
         format.getColumns() == floats.getColumns() &&
         (format.getBits() ||
          (element.isBF16() && format.getInterleave() == 2 &&
           format.getRows() == 2 * floats.getRows()));
}

static LogicalResult checkKernel(func::FuncOp function, TargetAttr target) {
  if (!isOutlinedKernel(function))
    return function.emitError("expected @")
           << function.getName()
           << " to be an entry, or one kernel on sizes and buffers";
  auto product = dyn_cast<MatMulOp>(codegen::getKernelOp(function));
  if (product && product.getPacked() && !hasFormatOf(product, target))
    return product.emitOpError("expected a format that ")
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
