//===- Quantized.cpp - Weights that stay packed ---------------------------===//

#include "Export.h"
#include "mod/Dialect/NN/Formulas.h"
#include "mod/Dialect/NN/WeightView.h"

using namespace mod;
using namespace mod::exporter;
using namespace mod::nn;
using mlir::Value;

static constexpr llvm::StringLiteral contribDomain = "com.microsoft";

namespace {
/// The operands of MatMulInteger, or of MatMulNBits.
struct Packed {
  HostTensor codes, scales, zeros;
};
} // namespace

/// Signed, which ONNX Runtime multiplies fastest.
static Packed packColumns(const Matrix &matrix, int64_t depth,
                          int64_t columns) {
  std::string codes(depth * columns, 0), zeros;
  std::vector<float> scales;
  for (int64_t n = 0; n < columns; ++n) {
    Codes column = matrix.getCodes(0, depth, n, 8);
    for (int64_t k = 0; k < depth; ++k)
      codes[k * columns + n] = char(column.codes[k] ^ 0x80);
    scales.push_back(column.scale);
    zeros += char(column.zero ^ 0x80);
  }
  return {{DType::I8, {depth, columns}, std::move(codes)},
          HostTensor::ofFloats(columns, scales),
          {DType::I8, columns, std::move(zeros)}};
}

static Packed packBlocks(const Matrix &matrix, int64_t depth, int64_t columns,
                         int64_t bits, int64_t block) {
  int64_t blocks = llvm::divideCeilSigned(depth, block), perByte = 8 / bits,
          zeroBytes = llvm::divideCeilSigned(blocks, perByte);
  std::string codes(columns * blocks * block / perByte, 0),
      zeros(columns * zeroBytes, 0);
  std::vector<float> scales;
  auto put = [&](char *bytes, int64_t i, uint8_t code) {
    bytes[i / perByte] = char(bytes[i / perByte] | code << i % perByte * 4);
  };
  for (int64_t n = 0; n < columns; ++n) {
    for (int64_t i = 0; i < blocks; ++i) {
      Codes own =
          matrix.getCodes(i * block, std::min(depth, (i + 1) * block), n, bits);
      for (int64_t k = 0; k < std::ssize(own.codes); ++k)
        put(codes.data(), (n * blocks + i) * block + k, own.codes[k]);
      scales.push_back(own.scale);
      put(&zeros[n * zeroBytes], i, own.zero);
    }
  }
  return {{DType::U8, {columns, blocks, block / perByte}, std::move(codes)},
          HostTensor::ofFloats({columns, blocks}, scales),
          {DType::U8, {columns, zeroBytes}, std::move(zeros)}};
}

static Value expandProduct(Builder &b, MatMulOp op) {
  if (getRank(op.getRhs()) != 2 || !WeightView::matches(op.getRhs()))
    return {};
  WeightView view(op.getRhs());
  if (!view.quantized)
    return {};
  int64_t depth = view.shape[0], columns = view.shape[1],
          bits = view.quantized.getBits(), shared = view.countRowsPerScale();
  int64_t block =
      shared == depth
          ? std::clamp<int64_t>(llvm::bit_ceil<uint64_t>(depth), 16, 128)
          : std::gcd<int64_t>(shared, 256);
  if (block < 16)
    return {};
  bool isWeightOnly = view.quantized.getWeightOnly();
  bool isByColumn = bits == 8 && shared == depth && !isWeightOnly;
  Packed packed =
      isByColumn ? packColumns(view.getMatrix(), depth, columns)
                 : packBlocks(view.getMatrix(), depth, columns, bits, block);
  std::string name = toText(view.weight.getName(), ".", view.offset, "+", depth,
                            "x", columns, view.strides[0] == 1 ? "T" : "");
  SmallVector<Value> operands = {b.toF32(op.getLhs()),
                                 b.weight(name, packed.codes),
                                 b.weight(name + ".scales", packed.scales),
                                 b.weight(name + ".zeros", packed.zeros)};
  auto placeholder = mlir::UnrealizedConversionCastOp::create(
      b.builder, b.loc,
      getTensorType(getShape(op.getResult()), b.builder.getF32Type()),
      operands);
  if (!isByColumn)
    placeholder->setAttr(
        "coding", b.builder.getDenseI64ArrayAttr(
                      {depth, columns, bits, block, isWeightOnly ? 0 : 4}));
  return placeholder.getResult(0);
}

/// The formula of `op`, for `rows` of it.
static Value expandRows(Builder &b, DequantizeOp op, Value rows) {
  auto takeBlocks = [&](Value part) {
    if (getDim(part, 0) == 1 || op.getBlock()[0] == 1)
      return getDim(part, 0) == 1
                 ? b.raiseRank(b.squeeze(part, 0), getRank(rows) + 1)
                 : b.take(part, rows, 0);
    return b.take(
        part, b.take(b.div(b.iota(getDim(op, 0)), op.getBlock()[0]), rows, 0),
        0);
  };
  Value codes = b.take(op.getCodes(), rows, 0),
        scales = takeBlocks(op.getScales());
  return expandCodes(b, codes, scales, takeBlocks(op.getZeros()), op.getBits(),
                     op.getBlock()[1]);
}

static Value expandLookup(Builder &b, TakeOp op) {
  MapOp cast = getMap(op.getInput(), Fn::Cast);
  auto table = (cast ? cast.getInputs()[0] : op->getOperand(0))
                   .getDefiningOp<DequantizeOp>();
  return table && op.getAxis() == 0 ? expandRows(b, table, op.getIndices())
                                    : Value();
}

void exporter::expandQuantized(mlir::func::FuncOp model) {
  if (model.getOps<DequantizeOp>().empty())
    return;
  rewriteEach(model, expandProduct);
  rewriteEach(model, expandLookup);
  rewriteEach<DequantizeOp>(model, [](Builder &b, DequantizeOp op) {
    return expandRows(b, op, b.iota(getDim(op, 0)));
  });
}

Name exporter::writeCodedProduct(NodeWriter &w, mlir::Operation *placeholder,
                                 ArrayRef<Name> inputs,
                                 onnx::ModelProto &proto) {
  auto coding = placeholder->getAttrOfType<mlir::DenseI64ArrayAttr>("coding");
  if (!coding) {
    auto x = llvm::to_vector_of<Name>(
        w.addNode("DynamicQuantizeLinear", inputs[0], {}, 3).output());
    Name sums = w.cast(w("MatMulInteger", {x[0], inputs[1], x[2], inputs[3]}),
                       DType::F32);
    return w("Mul", {sums, w("Mul", {x[1], inputs[2]})});
  }
  if (llvm::none_of(proto.opset_import(),
                    [](auto &set) { return set.domain() == contribDomain; })) {
    onnx::OperatorSetIdProto &contrib = *proto.add_opset_import();
    contrib.set_domain(contribDomain.str());
    contrib.set_version(1);
  }
  onnx::NodeProto &node = w.addNode("MatMulNBits", inputs,
                                    {{"K", coding[0]},
                                     {"N", coding[1]},
                                     {"bits", coding[2]},
                                     {"block_size", coding[3]},
                                     {"accuracy_level", coding[4]}},
                                    1);
  node.set_domain(contribDomain.str());
  return node.output(0);
}
