//===- AssignFormats.cpp - How a target stores the operands of products ---===//

#include "mod/Dialect/Kernel/Passes.h"
#include "mod/Dialect/NN/Model.h"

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

/// How all the matrices of `op` are quantised, or null.
static QuantizationAttr getCoding(PackOp op) {
  QuantizationAttr first = op.getMatrices()[0].getQuantization();
  bool isCommon = first && llvm::all_of(op.getMatrices(), [&](MatrixAttr each) {
                    QuantizationAttr own = each.getQuantization();
                    return own && own.getBits() == first.getBits() &&
                           own.getRun() == first.getRun() &&
                           own.getWeightOnly() == first.getWeightOnly();
                  });
  return isCommon ? first : QuantizationAttr();
}

/// The panels in which a GPU's step reads the codes of `op`, or null. A warp
/// takes four words of each of 32 columns at a time.
static FormatAttr findGpuCodeFormat(PackOp op) {
  constexpr int64_t columns = 32, leastWords = 4, mostRows = 128;
  QuantizationAttr own = getCoding(op);
  if (!own || op.getRouter() || !op.getDepth())
    return {};
  int64_t group =
      std::gcd(mostRows, own.getRun() == op.getDepth()
                             ? int64_t(llvm::PowerOf2Ceil(op.getDepth()))
                             : own.getRun());
  int64_t bits = group < leastWords * 32 / own.getBits() ? 8 : own.getBits();
  if (group < leastWords * 32 / bits)
    return {};
  return FormatAttr::get(op.getContext(), group, columns, /*interleave=*/4,
                         bits,
                         /*swizzled=*/false, /*centered=*/false);
}

/// Whether the codes of `matrix` will have the middle one as their zero. Those
/// that packing makes have.
static bool isCentered(MatrixAttr matrix, int64_t bits) {
  QuantizationAttr coding = matrix.getQuantization();
  if (!coding)
    return true;
  DataAttr zeros = coding.getZeros();
  if (coding.getBits() != bits ||
      !nn::getWeights(matrix.getContext()).contains(zeros.getName()))
    return false;
  const HostTensor &data = nn::getData(zeros.getName(), zeros.getTensor());
  auto middle = char(data.getDType() == DType::I8 ? 0 : 1 << (bits - 1));
  return data.getBytes().find_first_not_of(middle) == StringRef::npos;
}

/// The CPU packs one, two or four steps of the depth into a 32-bit word.
static std::pair<FormatAttr, mlir::Type>
chooseFormat(PackOp op, TargetAttr target, Precision precision, bool decodes) {
  mlir::Builder b(op);
  FormatAttr floats = target.getFloatFormat();
  auto inWords = [&](int64_t rows, int64_t interleave, int64_t bits) {
    bool areCentered =
        bits && llvm::all_of(op.getMatrices(), [&](MatrixAttr each) {
          return isCentered(each, bits);
        });
    return b.getAttr<FormatAttr>(rows, floats.getColumns(), interleave, bits,
                                 /*swizzled=*/false, areCentered);
  };
  if (target.isGpu() && decodes)
    if (FormatAttr codes = findGpuCodeFormat(op))
      return {codes, b.getI8Type()};
  if (target.isGpu() || op.getRouter())
    return {floats, target.getOperandType()};
  if (precision == Precision::BF16)
    return {inWords(2 * floats.getRows(), 2, 0), b.getBF16Type()};

  QuantizationAttr own = getCoding(op);
  int64_t depth = op.getDepth(), run = own ? own.getRun() : 1;
  int64_t group = chooseGroup(depth, run);
  bool keepsCodes = own && (run % group == 0 || run == depth);
  if (precision == Precision::Int8 ||
      (precision == Precision::Stored && keepsCodes && !own.getWeightOnly()))
    return {inWords(group, 4, keepsCodes ? own.getBits() : 8), b.getI8Type()};
  return {floats, target.getOperandType()};
}

/// Has `product` read floats, which a kernel ahead of it makes from the codes.
static void expandFor(MatMulOp product, PackOp pack, TargetAttr target) {
  mlir::ImplicitLocOpBuilder b(product.getLoc(), pack);
  FormatAttr format = target.getFloatFormat();
  int64_t matrices = pack.getStacked() ? std::ssize(pack.getMatrices()) : 1;
  Dim size = matrices * ceilDiv(pack.getDepth(), format.getRows()) *
             ceilDiv(pack.getColumns(), format.getColumns()) *
             format.getRows() * format.getColumns();
  mlir::Value floats = AllocOp::create(
      b, getBufferType(target.getOperandType()),
      b.getAttr<nn::DimsAttr>(Shape{size}), nn::DimsAttr(), /*factor=*/false);
  b.setInsertionPoint(product);
  ExpandOp::create(b, pack.getResult(), pack.getFormatAttr(), floats, format,
                   matrices, pack.getDepth(), pack.getColumns());
  product.getPackedMutable().assign(floats);
  product.setFormatAttr(format);
}

static void setElement(mlir::Value buffer, mlir::Type element) {
  require(llvm::none_of(buffer.getUsers(), llvm::IsaPred<mlir::func::CallOp>),
          "expected --kernel-assign-formats to run before --kernel-outline");
  buffer.setType(getBufferType(element));
}

static void assignFormats(mlir::func::FuncOp entry, TargetAttr target,
                          bool decodes) {
  // The backward pass reads a matrix across its groups of codes.
  Precision precision = target.getPrecision();
  if (precision == Precision::Stored && hasGradientPorts(entry))
    precision = Precision::F32;

  for (PackOp pack : entry.getOps<PackOp>()) {
    if (pack.getFormat())
      continue;
    auto [format, element] = chooseFormat(pack, target, precision, decodes);
    setElement(pack, element);
    pack.setFormatAttr(format);
    for (mlir::Operation *user : llvm::to_vector(pack->getUsers())) {
      auto product = llvm::dyn_cast<MatMulOp>(user);
      if (product && target.isGpu() && format.getBits() && !product.getNarrow())
        expandFor(product, pack, target);
      else if (product)
        product.setFormatAttr(format);
    }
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
    SmallVector<mlir::func::FuncOp> entries = nn::getEntries(module);
    bool decodes = llvm::any_of(entries, [](mlir::func::FuncOp entry) {
      return nn::getEntry(entry).getKind() == nn::EntryKind::Step;
    });
    for (mlir::func::FuncOp entry : entries)
      assignFormats(entry, target, decodes);
  }
};
} // namespace
