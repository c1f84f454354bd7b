//===- Legalize.cpp - What a target has its own way to do -----------------===//

#include "../CPU/Math.h"
#include "../NVPTX/Math.h"
#include "Conversion.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace mod::codegen {
#define GEN_PASS_DEF_LEGALIZEPASS
#include "mod/Codegen/Passes.h.inc"
} // namespace mod::codegen

using namespace mod;
using namespace mod::codegen;

namespace arith = mlir::arith;

/// For a GPU, LLVM would load the lanes one by one, although they share a
/// guard.
static void branchOnUniformMask(mlir::LLVM::MaskedLoadOp op) {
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

/// On the CPU sin, cos and pow go to libm: upstream's sine loses the large
/// angles of RoPE.
static mlir::LogicalResult approximateMath(mlir::Operation *code) {
  mlir::RewritePatternSet patterns(code->getContext());
  mlir::populateMathPolynomialApproximationPatterns(
      patterns, [](StringRef name) {
        return llvm::is_contained(
            {"math.exp", "math.log", "math.tanh", "math.erf"}, name);
      });
  // Emitters leave no regions to simplify, and looking takes long.
  return mlir::applyPatternsGreedily(
      code, std::move(patterns),
      mlir::GreedyRewriteConfig().setRegionSimplificationLevel(
          mlir::GreedySimplifyRegionLevel::Disabled));
}

static void allowContraction(arith::ArithFastMathInterface op) {
  // On a conversion, the flag would let a rounding be skipped.
  if (llvm::isa<arith::TruncFOp, arith::ExtFOp>(op))
    return;
  op->setAttr(op.getFastMathAttrName(),
              arith::FastMathFlagsAttr::get(op->getContext(),
                                            arith::FastMathFlags::contract));
}

/// Only those inside upstream's polynomials lack flags by now.
static void approximateNewDivision(arith::DivFOp op) {
  if (op.getFastmath() != arith::FastMathFlags::none)
    return;
  Emitter e(op.getLoc(), op);
  op.replaceAllUsesWith(
      gpu::divideApproximately(e.wrap(op.getLhs()), e.wrap(op.getRhs())).value);
  op.erase();
}

namespace {
struct Legalize final
    : kernel::ModulePass<codegen::impl::LegalizePassBase<Legalize>> {
  void run(mlir::ModuleOp module) override {
    mlir::Operation *code = findCodeModule(module);
    require(code, "the module has no code; convert its kernels first");
    bool isGpu = kernel::getTarget(module).isGpu();
    if (isGpu) {
      code->walk(branchOnUniformMask);
      gpu::expandMath(code);
      code->walk(allowContraction);
    } else {
      cpu::expandMath(code);
    }
    require(succeeded(approximateMath(code)),
            "cannot expand the kernels' functions");
    if (isGpu)
      code->walk(approximateNewDivision);
    code->walk(allowContraction);
  }
};
} // namespace
