//===- KernelOps.cpp - Constraints of the kernel dialect's ops ------------===//

#include "mod/Dialect/Kernel/KernelOps.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "llvm/Support/CheckedArithmetic.h"

using namespace mlir;
using namespace mod::kernel;

#include "mod/Dialect/Kernel/KernelInterfaces.cpp.inc"
#define GET_OP_CLASSES
#include "mod/Dialect/Kernel/KernelOps.cpp.inc"

//===----------------------------------------------------------------------===//
// Weights
//===----------------------------------------------------------------------===//

LogicalResult WeightOp::verify() {
  Type element = getData().getTensor().getElementType();
  if (getType() != getBufferType(element))
    return emitOpError("expected a buffer of ")
           << element << ", got " << getType();
  return success();
}

/// Whether every element of the matrix is one of the first `count`.
static bool staysWithin(MatrixAttr matrix, int64_t count) {
  std::optional<int64_t> lowest = matrix.getOffset(), highest = lowest;
  for (auto [size, stride] :
       llvm::zip(matrix.getShape(), matrix.getStrides())) {
    if (size <= 0)
      return size == 0;
    std::optional<int64_t> &end = stride < 0 ? lowest : highest;
    end = end ? llvm::checkedMulAdd(size - 1, stride, *end) : end;
  }
  return lowest && highest && *lowest >= 0 && *highest < count;
}

static bool describes(QuantizationAttr coding, RankedTensorType codes) {
  if (codes.getRank() != 2 || !codes.getElementType().isInteger(8))
    return false;
  RankedTensorType zeros = codes.clone(
      {llvm::divideCeilSigned(codes.getDimSize(0), coding.getBlockRows()),
       llvm::divideCeilSigned(codes.getDimSize(1) * 8 / coding.getBits(),
                              coding.getBlockColumns())});
  return coding.getZeros().getTensor() == zeros &&
         coding.getScales().getTensor() ==
             zeros.clone(Float32Type::get(codes.getContext()));
}

static LogicalResult verifyElements(Operation *op, FormatAttr format,
                                    Value buffer) {
  Type element = mod::nn::getElement(buffer);
  bool hasCodes = format && format.getBits();
  if (hasCodes ? element.isInteger(8) : element.isFloat())
    return success();
  return op->emitOpError("expected a packed matrix of ")
         << (hasCodes ? "i8" : "floats") << ", got " << element;
}

LogicalResult PackOp::verify() {
  for (MatrixAttr matrix : getMatrices()) {
    RankedTensorType data = matrix.getData().getTensor();
    QuantizationAttr coding = matrix.getQuantization();
    int64_t count = data.getNumElements() * (coding ? 8 / coding.getBits() : 1);
    if (matrix.getShape().size() != 2 || matrix.getStrides().size() != 2 ||
        !staysWithin(matrix, count)) // C1
      return emitOpError("expected a matrix within ") << data;
    if (coding ? !describes(coding, data)
               : !data.getElementType().isFloat()) // C2
      return emitOpError("expected floats, or codes that suit their scales and "
                         "zeros, got ")
             << data;
    if (getPaired() || getStacked()
            ? matrix.getShape() != getMatrices()[0].getShape()
            : matrix.getShape()[0] != getDepth()) // C4
      return emitOpError("expected matrices that fit together");
  }
  return verifyElements(*this, getFormatAttr(), getResult()); // C3
}

int64_t PackOp::getColumns() {
  int64_t columns = 0;
  for (MatrixAttr matrix :
       getStacked() ? getMatrices().take_front() : getMatrices())
    columns += matrix.getShape()[1];
  return columns;
}

//===----------------------------------------------------------------------===//
// Regions
//===----------------------------------------------------------------------===//

namespace {
/// A region takes some indices and then perhaps an element.
struct Signature {
  static Signature of(Region &region, StringRef name, size_t indices,
                      ArrayRef<Type> results) {
    Builder b(region.getContext());
    return {region, name, SmallVector<Type, 5>(indices, b.getI64Type()),
            SmallVector<Type, 2>(results)};
  }
  /// One that gives an element, and one that takes it.
  static Signature source(Region &region, StringRef name, size_t indices) {
    return of(region, name, indices, Float32Type::get(region.getContext()));
  }
  static Signature sink(Region &region, StringRef name, size_t indices) {
    Signature signature = of(region, name, indices, {});
    signature.arguments.push_back(Float32Type::get(region.getContext()));
    return signature;
  }
  /// One that gives `count` integers.
  static Signature integers(Region &region, StringRef name, size_t indices,
                            size_t count = 1) {
    return of(
        region, name, indices,
        SmallVector<Type>(count, IntegerType::get(region.getContext(), 64)));
  }

  Region &region;
  StringRef name;
  SmallVector<Type, 5> arguments;
  SmallVector<Type, 2> results;
};
} // namespace

/// Whether every emitter can put `op` on vectors.
static bool isScalarArithmetic(Operation *op) {
  return (isa_and_present<arith::ArithDialect>(op->getDialect()) ||
          isa<math::AbsFOp, math::CeilOp, math::CosOp, math::ErfOp, math::ExpOp,
              math::FloorOp, math::FmaOp, math::LogOp, math::PowFOp,
              math::RoundEvenOp, math::SinOp, math::SqrtOp, math::TanhOp>(
              op)) &&
         op->getNumResults() == 1 && op->getResult(0).getType().isIntOrFloat();
}

static LogicalResult verifyRegion(Operation *op, const Signature &signature) {
  if (signature.region.empty())
    return success();
  Block &block = signature.region.front();
  auto yield = dyn_cast<YieldOp>(block.back());
  if (!yield)
    return op->emitOpError("expected '")
           << signature.name << "' to end with kernel.yield";
  if (block.getArgumentTypes() != TypeRange(signature.arguments) ||
      yield.getOperandTypes() != TypeRange(signature.results)) {
    Builder b(op);
    return op->emitOpError("expected '")
           << signature.name << "' to be "
           << b.getFunctionType(signature.arguments, signature.results)
           << ", got "
           << b.getFunctionType(block.getArgumentTypes(),
                                yield.getOperandTypes());
  }
  for (Operation &inner : block.without_terminator()) {
    // An emitter may run a region that gives values any number of times.
    bool stores =
        isa<StoreOp, SweepOp, LoopOp>(inner) && signature.results.empty();
    bool reduces = isa<ReduceOp>(inner) && signature.name == "body";
    if (!stores && !reduces && !isa<LoadOp, ReportOp>(inner) &&
        !isScalarArithmetic(&inner))
      return inner.emitOpError("cannot be in the '")
             << signature.name << "' of '" << op->getName() << "'";
  }
  return success();
}

static LogicalResult verifyRegions(Operation *op,
                                   ArrayRef<Signature> signatures) {
  return success(llvm::all_of(signatures, [&](const Signature &signature) {
    return succeeded(verifyRegion(op, signature));
  }));
}

static LogicalResult verifyAccess(Operation *op, Value buffer, Type scalar) {
  Type expected = getScalarType(mod::nn::getElement(buffer));
  if (scalar != expected)
    return op->emitOpError("expected ")
           << expected << " for " << buffer.getType() << ", got " << scalar;
  return success();
}

LogicalResult LoadOp::verify() {
  return verifyAccess(*this, getBuffer(), getType());
}

LogicalResult StoreOp::verify() {
  return verifyAccess(*this, getBuffer(), getValue().getType());
}

LogicalResult ReduceOp::verifyRegions() {
  if (getKind() == mod::nn::Reduction::Mean)
    return emitOpError("expected a mean to be a sum and a division");
  return verifyRegion(*this, Signature::of(getBody(), "body", 1, getType()));
}

LogicalResult SweepOp::verifyRegions() {
  return verifyRegion(*this, Signature::of(getBody(), "body", 1, {}));
}

LogicalResult LoopOp::verifyRegions() {
  return verifyRegion(*this, Signature::of(getBody(), "body", 1, {}));
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

LogicalResult RowsOp::verifyRegions() {
  return ::verifyRegions(*this, {Signature::integers(getLimit(), "limit", 1),
                                 Signature::of(getBody(), "body", 2, {})});
}

LogicalResult MatMulOp::verifyRegions() {
  if (bool(getPacked()) != getRhs().empty())
    return emitOpError("expected either a packed matrix or 'rhs'");
  if (!getPacked() && (getFormat() || getNarrow() || getStacked()))
    return emitOpError(
        "expected 'narrow', 'stacked' and a format only with a packed matrix");
  if (getPacked()) {
    auto pack = getPacked().getDefiningOp<PackOp>();
    if (pack && pack.getFormat() != getFormat())
      return emitOpError("expected the format of its packed matrix");
    if (failed(verifyElements(*this, getFormatAttr(), getPacked())))
      return failure();
  }
  Signature epilogue = Signature::sink(getEpilogue(), "epilogue", 3);
  if (getEpilogue().getNumArguments() > epilogue.arguments.size() &&
      getConstantIntValue(getColumns()).value_or(1) % 2 == 0)
    epilogue.arguments.push_back(Float32Type::get(getContext()));
  return ::verifyRegions(*this,
                         {Signature::integers(getLimit(), "limit", 1),
                          Signature::source(getLhs(), "lhs", 3),
                          Signature::source(getRhs(), "rhs", 3), epilogue});
}

LogicalResult OuterOp::verifyRegions() {
  return ::verifyRegions(*this,
                         {Signature::integers(getLimit(), "limit", 1),
                          Signature::source(getLhs(), "lhs", 3),
                          Signature::source(getRhs(), "rhs", 3),
                          Signature::sink(getEpilogue(), "epilogue", 2)});
}

template <typename Op>
static LogicalResult verifyHeads(Op op) {
  if (std::min({op.getHeads(), op.getGroups(), op.getKeyWidth(),
                op.getValueWidth()}) < 1 ||
      op.getHeads() % op.getGroups())
    return op.emitOpError("expected heads that are not empty, in equal groups, "
                          "got ")
           << op.getHeads() << " of " << op.getKeyWidth() << " and "
           << op.getValueWidth() << " in " << op.getGroups();
  return success();
}

template <typename Op>
static LogicalResult verifyAttention(Op op, ArrayRef<Signature> others) {
  if (failed(verifyHeads(op)) || failed(verifyRegions(op, others)))
    return failure();
  Builder b(op);
  Signature mask = Signature::source(op.getMask(), "mask", 4);
  if (op.getMask().front().back().getNumOperands() > 1)
    mask.results.append({b.getF32Type(), b.getI1Type()});
  return verifyRegions(op, {Signature::integers(op.getLimit(), "limit", 1, 2),
                            Signature::source(op.getQuery(), "query", 4),
                            Signature::source(op.getKey(), "key", 4),
                            Signature::source(op.getValue(), "value", 4),
                            Signature::integers(op.getTile(), "tile", 3), mask,
                            Signature::source(op.getDropout(), "dropout", 4)});
}

LogicalResult AttentionOp::verifyRegions() {
  return verifyAttention(*this,
                         {Signature::sink(getEpilogue(), "epilogue", 4),
                          Signature::sink(getStatistics(), "statistics", 3)});
}

LogicalResult AttentionBackwardOp::verifyRegions() {
  Type f32 = Float32Type::get(getContext());
  return verifyAttention(
      *this, {Signature::source(getGradient(), "gradient", 4),
              Signature::of(getStatistics(), "statistics", 3, {f32, f32}),
              Signature::sink(getQueryEpilogue(), "query_epilogue", 4),
              Signature::sink(getKeyEpilogue(), "key_epilogue", 4),
              Signature::sink(getValueEpilogue(), "value_epilogue", 4)});
}

LogicalResult AttentionStepOp::verifyRegions() {
  if (failed(verifyHeads(*this)))
    return failure();
  Signature score = Signature::sink(getScore(), "score", 3);
  score.results.push_back(Float32Type::get(getContext()));
  return ::verifyRegions(
      *this, {Signature::integers(getLimit(), "limit", 1, 2),
              Signature::of(getAppendKey(), "append_key", 3, {}),
              Signature::of(getAppendValue(), "append_value", 3, {}),
              Signature::source(getQuery(), "query", 3),
              Signature::source(getKey(), "key", 4),
              Signature::source(getValue(), "value", 4), score,
              Signature::source(getSink(), "sink", 2),
              Signature::sink(getEpilogue(), "epilogue", 3)});
}

LogicalResult SelectOp::verifyRegions() {
  if (getSelect() > mod::Selection::Threshold)
    return emitOpError("expected a predictor to be a threshold on its logits, "
                       "and none to be one on zeros");
  if (getNumerator() < 1 || getNumerator() > getDenominator() ||
      getKeepFirst() < 0 || getKeepLast() < 0)
    return emitOpError("expected a capacity in (0, 1] and counts that are not "
                       "negative");
  Builder b(*this);
  return ::verifyRegions(
      *this,
      {Signature::of(getToken(), "token", 2, {b.getF32Type(), b.getI1Type()}),
       Signature::integers(getEarlier(), "earlier", 1),
       Signature::integers(getCapacity(), "capacity", 1)});
}

LogicalResult JoinOp::verifyRegions() {
  size_t waiting = 0;
  for (Region &chain : getChains()) {
    if (chain.getNumArguments() || chain.front().empty() ||
        !llvm::all_of(chain.front(), llvm::IsaPred<RowsOp, SelectOp>))
      return emitOpError("expected chains of kernel.rows and kernel.select");
    waiting += !llvm::hasSingleElement(chain.front());
  }
  if (getCounters().size() != waiting)
    return emitOpError("expected counters for each of ")
           << waiting << " chains of several, got " << getCounters().size();
  return success();
}

bool mod::kernel::isWrite(OpOperand &use) {
  return TypeSwitch<Operation *, bool>(use.getOwner())
      .Case<StoreOp, ReportOp, SelectOp, AttentionStepOp, JoinOp>(
          [](auto) { return true; })
      .Case([&](ExpandOp op) { return &use == &op.getFloatsMutable(); })
      .Case([&](SampleOp op) {
        return &use == &op.getTokensMutable() || &use == &op.getLogitsMutable();
      })
      .Default(false);
}
