//===- KernelOps.cpp - The kernel dialect ---------------------------------===//

#include "mod/Dialect/Kernel/KernelOps.h"

using namespace mod;
using namespace mod::kernel;

#include "mod/Dialect/Kernel/KernelDialect.cpp.inc"
#define GET_OP_CLASSES
#include "mod/Dialect/Kernel/KernelOps.cpp.inc"

void KernelDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "mod/Dialect/Kernel/KernelOps.cpp.inc"
      >();
}

mlir::ShapedType kernel::getPortType(mlir::BlockArgument port) {
  auto model = llvm::cast<mlir::func::FuncOp>(port.getOwner()->getParentOp());
  return llvm::cast<mlir::ShapedType>(
      model.getArgAttrOfType<mlir::TypeAttr>(port.getArgNumber(), tensorAttr)
          .getValue());
}

mlir::Type kernel::getScalarType(mlir::Type element) {
  mlir::Builder builder(element.getContext());
  if (element.isFloat())
    return builder.getF32Type();
  return element.isInteger(1) ? element : builder.getI64Type();
}
