//===- Outline.cpp - Kernels as functions ---------------------------------===//

#include "mlir/IR/SymbolTable.h"
#include "mod/Dialect/Kernel/Passes.h"

namespace mod::kernel {
#define GEN_PASS_DEF_OUTLINEPASS
#include "mod/Dialect/Kernel/Passes.h.inc"
} // namespace mod::kernel

using namespace mod;
using namespace mod::kernel;
using mlir::Operation;
using mlir::Value;

using mlir::func::FuncOp;

/// The values that `kernel` uses from outside, in the order of their first use.
static SmallVector<Value> getCaptures(Operation *kernel) {
  llvm::SetVector<Value> captures;
  kernel->walk<mlir::WalkOrder::PreOrder>([&](Operation *op) {
    for (Value operand : op->getOperands())
      if (operand.getParentBlock() == kernel->getBlock())
        captures.insert(operand);
  });
  return llvm::to_vector(captures);
}

/// Moves `kernel` into a new function, and returns what to pass to that.
static SmallVector<Value> outline(Operation *kernel, FuncOp function) {
  SmallVector<Value> arguments;
  mlir::IRMapping mapping;
  auto builder = mlir::OpBuilder::atBlockEnd(function.addEntryBlock());
  for (Value capture : getCaptures(kernel)) {
    if (auto constant = capture.getDefiningOp<mlir::arith::ConstantOp>()) {
      builder.clone(*constant, mapping);
      continue;
    }
    std::ignore = function.insertArgument(arguments.size(), capture.getType(),
                                          {}, capture.getLoc());
    mapping.map(capture, function.getArguments().back());
    arguments.push_back(capture);
  }
  builder.clone(*kernel, mapping);
  mlir::func::ReturnOp::create(builder, kernel->getLoc());
  return arguments;
}

namespace {
struct Outline final : kernel::impl::OutlinePassBase<Outline> {
  void runOnOperation() override {
    mlir::SymbolTable symbols(getOperation());
    SmallVector<FuncOp> distinct;
    for (FuncOp entry : nn::getEntries(getOperation())) {
      for (Operation &op : llvm::make_early_inc_range(entry.getOps())) {
        if (!isKernel(&op))
          continue;
        mlir::OpBuilder builder(&op);
        auto function = FuncOp::create(
            op.getLoc(),
            toText(op.getName().stripDialect(), "_", distinct.size()),
            builder.getFunctionType({}, {}));
        function.setPrivate();
        SmallVector<Value> arguments = outline(&op, function);
        FuncOp *twin = llvm::find_if(distinct, [&](FuncOp other) {
          return mlir::OperationEquivalence::isRegionEquivalentTo(
              &other.getBody(), &function.getBody(),
              mlir::OperationEquivalence::IgnoreLocations);
        });
        if (twin == distinct.end()) {
          symbols.insert(function);
          twin = &distinct.emplace_back(function);
        } else {
          function.erase();
        }
        auto launch =
            mlir::func::CallOp::create(builder, op.getLoc(), *twin, arguments);
        if (auto node = op.getLoc()->findInstanceOf<mlir::NameLoc>())
          launch->setAttr(labelAttr, node.getName());
        op.erase();
      }
      nn::removeDeadOps(entry);
    }
  }
};
} // namespace
