//===- AssignFormats.cpp - How a target stores the operands of products ---===//

#include "mod/Dialect/Kernel/Passes.h"

namespace mod::kernel {
#define GEN_PASS_DEF_ASSIGNFORMATSPASS
#include "mod/Dialect/Kernel/Passes.h.inc"
} // namespace mod::kernel

using namespace mod;
using namespace mod::kernel;

/// The rows of a matrix that share a scale: the weight's own `run` if that
/// suits whole turns of a loop, or else equal parts of the depth. Activations
/// are scaled by the same groups, so small ones keep an outlier's harm small.
static int64_t chooseGroup(int64_t depth, int64_t run) {
  constexpr int64_t turn = 16, largest = 256;
  if (run < depth && run % turn == 0)
    return std::gcd(run, largest);
  int64_t groups = std::max<int64_t>(llvm::divideCeilSigned(depth, largest), 1);
  return std::max(turn, turn * llvm::divideCeilSigned(depth, groups * turn));
}

/// The CPU packs one, two or four steps of the depth into a 32-bit word.
static std::pair<FormatAttr, mlir::Type>
chooseFormat(PackOp op, TargetAttr target, Precision precision) {
  mlir::Builder b(op);
  FormatAttr floats = target.getFloatFormat();
  auto inWords = [&](int64_t rows, int64_t interleave, int64_t bits) {
    return b.getAttr<FormatAttr>(rows, floats.getColumns(), interleave, bits,
                                 /*swizzled=*/false);
  };
  if (target.isGpu() || op.getRouter())
    return {floats, target.getOperandType()};
  if (precision == Precision::BF16)
    return {inWords(2 * floats.getRows(), 2, 0), b.getBF16Type()};

  QuantizationAttr own = op.getQuantizationAttr();
  int64_t depth = op.getShape()[0], run = own ? own.getRun() : 1;
  int64_t group = chooseGroup(depth, run);
  bool keepsCodes = own && (run % group == 0 || run == depth);
  if (precision == Precision::Int8 ||
      (precision == Precision::Stored && keepsCodes && !own.getWeightOnly()))
    return {inWords(group, 4, keepsCodes ? own.getBits() : 8), b.getI8Type()};
  return {floats, target.getOperandType()};
}

static void setElement(mlir::Value buffer, mlir::Type element) {
  require(llvm::none_of(buffer.getUsers(), llvm::IsaPred<mlir::func::CallOp>),
          "expected --kernel-assign-formats to run before --kernel-outline");
  buffer.setType(getBufferType(element));
}

static void assignFormats(mlir::func::FuncOp entry, TargetAttr target) {
  // The backward pass reads a matrix across its groups of codes.
  Precision precision = target.getPrecision();
  if (precision == Precision::Stored && hasGradientPorts(entry))
    precision = Precision::F32;

  for (PackOp pack : entry.getOps<PackOp>()) {
    if (pack.getFormat())
      continue;
    auto [format, element] = chooseFormat(pack, target, precision);
    setElement(pack, element);
    pack.setFormatAttr(format);
    for (mlir::Operation *user : pack->getUsers())
      if (auto product = llvm::dyn_cast<MatMulOp>(user))
        product.setFormatAttr(format);
  }
  for (AllocOp buffer : entry.getOps<AllocOp>()) {
    if (!buffer.getFactor())
      continue;
    setElement(buffer, target.getOperandType());
    buffer.setFactor(false);
  }
}

namespace {
struct AssignFormats final
    : ModulePass<kernel::impl::AssignFormatsPassBase<AssignFormats>> {
  void run(mlir::ModuleOp module) override {
    TargetAttr target = getTarget(module);
    for (mlir::func::FuncOp entry : nn::getEntries(module))
      assignFormats(entry, target);
  }
};
} // namespace
