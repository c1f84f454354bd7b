//===- QuantizedOps.cpp - Quantising, and products of codes ---------------===//

#include "Quantized.h"

#include "../Proto.h"

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;

static Type getByteType(Node &n) {
  return n.builder.getIntegerType(8, /*isSigned=*/false);
}

using Range = std::pair<double, double>;

static Range getRange(Type codes) {
  require(codes.isInteger(8) || codes.isInteger(16),
          "expected codes of 8 or 16 bits, got ", codes);
  double count = 1 << codes.getIntOrFloatBitWidth();
  return codes.isUnsignedInteger() ? std::pair(0.0, count - 1)
                                   : std::pair(-count / 2, count / 2 - 1);
}

static Value quantize(Node &n, Value x, Value scale, Value zero, Type codes,
                      Range range = {0, UINT8_MAX}) {
  auto [low, high] = range;
  Value steps =
      n.map(Fn::Round, n.combine(Fn::Div, {n.toF32(x), n.toF32(scale)}));
  return n.cast(n.clamp(zero ? n.add(steps, n.toF32(zero)) : steps, low, high),
                codes);
}

/// The scales or zero points of input `i`, so that they broadcast to input 0.
/// Only the zero points may be absent.
static Value spread(Node &n, size_t i) {
  Value x = n.input(0), part = i == 1 ? n.input(i) : n.optional(i);
  int64_t axis = n.getInt("axis", 1), block = n.getInt("block_size", 0);
  if (!part || product(getShape(part)) == 1)
    return part ? n.reshape(part, {}) : part;
  axis = normalizeAxis(axis, getRank(x));
  require(block >= 0 && getRank(part) == (block ? getRank(x) : 1) &&
              getDim(part, block ? axis : 0) ==
                  ceilDiv(getDim(x, axis), std::max<int64_t>(block, 1)),
          "input ", i, " of shape ", toString(getShape(part)),
          " does not suit axis ", axis, " of ", toString(getShape(x)));
  return block ? n.take(part, n.div(n.iota(getDim(x, axis)), block), axis)
               : n.reshapeAxes(part, 1, 1, Shape(getRank(x) - axis - 1, 1));
}

/// The number in a tensor of one element, if it is known.
static std::optional<double> findNumber(Value tensor) {
  std::optional<HostTensor> data = findData(tensor);
  return data && data->size() == 1 && isFloat(tensor) ? data->getFloat(0)
                                                      : getSplat(tensor);
}

/// `real`, within what the `range` of codes can stand for. Quantisers fold a
/// Relu or a Clip into that.
static Value saturate(Node &n, Value real, Range range) {
  Value scale = spread(n, 1), zero = spread(n, 2);
  real = isFloat(real) ? real : n.toF32(real);
  auto bound = [&](Fn fn, ArrayRef<Operand> operands) {
    n.quantized->clamps.insert(real = n.map(fn, operands));
  };
  std::optional<double> step = findNumber(scale),
                        origin = zero ? findNumber(zero) : 0;
  if (!step || !origin) {
    for (auto [fn, code] :
         {std::pair(Fn::Max, range.first), {Fn::Min, range.second}}) {
      Value steps = zero ? n.sub(code, n.toF32(zero))
                         : n.scalar(code, n.builder.getF32Type());
      bound(fn, {real, n.cast(n.mul(steps, n.toF32(scale)), getElement(real))});
    }
    return real;
  }
  auto [low, high] = std::minmax(
      {(range.first - *origin) * *step, (range.second - *origin) * *step});
  // The last step below 1 is a rounding of probabilities, and no clamp.
  bool isProbability = real.getDefiningOp<SoftmaxOp>() && low <= 0;
  if (!isProbability)
    low == 0 ? bound(Fn::Relu, {real}) : bound(Fn::Max, {real, low});
  if (!isProbability || high + *step < 1)
    bound(Fn::Min, {real, high});
  return real;
}

static Value importQuantize(Node &n) {
  n.getInt("saturate", 1); // It is for float8 alone.
  int64_t declared = n.getInt("output_dtype", 0);
  bool isWord = n.optional(2) ? n.quantized->words.contains(n.input(2))
                              : declared == onnx::TensorProto::UINT16;
  Type codes = isWord          ? n.builder.getI32Type()
               : n.optional(2) ? getElement(n.input(2))
               : declared      ? n.toElementType(declared)
                               : getByteType(n);
  Range range = isWord ? Range(0, UINT16_MAX) : getRange(codes);
  Value scale = spread(n, 1),
        y = quantize(n, n.input(0), scale, spread(n, 2), codes, range);
  if (isWord)
    n.quantized->words.insert(y);
  if (!findData(n.input(0)))
    n.quantized->activations[y] = {saturate(n, n.input(0), range), n.input(1),
                                   n.optional(2)};
  return y;
}

static Results importDynamicQuantize(Node &n) {
  Value x = n.input(0), all = n.reshape(x, product(getShape(x)));
  Value low =
      n.map(Fn::Min, {n.squeeze(n.reduce(Reduction::Min, all, 0), 0), 0.0});
  Value range = n.sub(
      n.map(Fn::Max, {n.squeeze(n.reduce(Reduction::Max, all, 0), 0), 0.0}),
      low);
  Value scale = n.select(n.equal(range, 0.0), 1.0, n.div(range, 255.0));
  Value zero = quantize(n, n.map(Fn::Neg, low), scale, {}, getByteType(n));
  Value y = quantize(n, x, scale, zero, getByteType(n));
  n.quantized->activations[y] = {x, scale, zero};
  return {y, scale, zero};
}

/// What input 0 was made from, clamped but not rounded, if that was with this
/// node's scale and zero point. Null otherwise.
static Value undoQuantize(Node &n) {
  auto [real, scale, zero] = n.quantized->activations.lookup(n.input(0));
  auto isSame = [](Value a, Value b) {
    return a == b ||
           (a && b && findNumber(a) && findNumber(a) == findNumber(b));
  };
  if (!real || !isSame(scale, n.input(1)) || !isSame(zero, n.optional(2)))
    return {};
  n.quantized->dropsRounding = true;
  return n.cast(real, getElement(scale));
}

/// Bytes of 4 bits each, as `packNibbles` shifts them; `zeros` may be null.
static Value shiftZeros(Node &n, Value zeros, bool isSigned) {
  std::optional<HostTensor> data =
      zeros ? findData(zeros) : HostTensor(DType::U8, {}, std::string(1, 0));
  if (!data)
    fail("expected zero points that are a weight");
  SmallVector<Scalar> shifted;
  for (int64_t i = 0; i < data->size(); ++i)
    shifted.emplace_back(Dim(*data->getElement(i) + 8 * isSigned));
  return n.constant(shifted, zeros ? getShape(zeros) : Shape(), getByteType(n));
}

/// A matrix that stays packed, or null.
static Value dequantizeWeight(Node &n) {
  Value codes = n.input(0), zeros = n.optional(2);
  std::optional<HostTensor> data = findData(codes);
  if (!data || getRank(codes) != 2 || !data->size())
    return {};
  int64_t size = n.getInt("block_size", 0), bits = 8;
  SmallVector<int64_t> block(
      llvm::cast<mlir::ShapedType>(codes.getType()).getShape());
  if (product(getShape(n.input(1))) != 1) {
    int64_t axis = normalizeAxis(n.getInt("axis", 1), 2);
    block[axis] = std::max<int64_t>(size, 1);
    block[1 - axis] = size ? 1 : block[1 - axis];
  }
  if (n.quantized->nibbles.contains(codes) &&
      getDim(codes, 1).divideExactly(2)) {
    zeros = shiftZeros(n, zeros, data->getDType() == DType::I8);
    codes = packNibbles(n, codes);
    bits = 4;
  }
  return buildMatrix(n, codes, n.input(1), zeros, bits, block);
}

static Value importDequantize(Node &n) {
  Value scale = spread(n, 1), zero = spread(n, 2), codes = n.input(0);
  require(!isFloat(codes) && isFloat(scale),
          "expected integer codes and a scale of floats");
  if (Value real = undoQuantize(n))
    return real;
  if (Value matrix = dequantizeWeight(n))
    return n.quantized->matrices.emplace_back(matrix);
  Value steps = zero ? n.sub(n.toF32(codes), n.toF32(zero)) : n.toF32(codes);
  return n.cast(n.mul(steps, n.toF32(scale)), getElement(scale));
}

//===----------------------------------------------------------------------===//
// Products
//===----------------------------------------------------------------------===//

/// `codes` less `zero`, which may be null. A vector of those runs along `axis`.
static Value centre(Node &n, Value codes, Value zero, int64_t axis, Type type) {
  require(getElement(codes).isInteger(8), "expected codes of 8 bits, got ",
          getElement(codes));
  if (zero && getRank(zero) == 1 && getRank(codes) > 1)
    zero = n.reshapeAxes(
        zero, 1, 1,
        Shape(getRank(codes) - 1 - normalizeAxis(axis, getRank(codes)), 1));
  return zero ? n.sub(n.cast(codes, type), n.cast(zero, type))
              : n.cast(codes, type);
}

/// A weight whose scales and zero points are for all of it, or for each column.
/// Null if it is no such thing.
static Value buildColumns(Node &n, Value codes, Value scales, Value zeros) {
  if (!findData(codes) || getRank(codes) != 2)
    return {};
  SmallVector<int64_t> block(
      llvm::cast<mlir::ShapedType>(codes.getType()).getShape());
  if (product(getShape(scales)) != 1 ||
      (zeros && product(getShape(zeros)) != 1))
    block[1] = 1;
  return buildMatrix(n, codes, scales, zeros, 8, block);
}

/// Builds the product of the integers that the node gives, and records that of
/// the floats behind them.
static Value importIntegerProduct(Node &n, bool isMatMul,
                                  function_ref<Value(Value, Value)> multiply) {
  Type f32 = n.builder.getF32Type(), i32 = n.builder.getI32Type();
  // A convolution takes only floats, which hold its sums exactly up to 2^24.
  Type type = isMatMul ? i32 : f32;
  Value left = n.input(0), right = n.input(1);
  Value leftZero = n.optional(2), rightZero = n.optional(3);
  int64_t axis = isMatMul ? -1 : 0;
  Value a = centre(n, left, leftZero, -2, type);
  Value integers =
      n.cast(multiply(a, centre(n, right, rightZero, axis, type)), i32);

  QuantizedValues::Activation x = n.quantized->activations.lookup(left),
                              y = n.quantized->activations.lookup(right);
  if (!x.real || x.zero != leftZero)
    return integers;
  SmallVector<Value, 2> scales = {x.scale};
  if (y.real && y.zero == rightZero)
    scales.push_back(y.scale);
  else
    y.real = isMatMul ? buildColumns(n, right, n.scalar(1.0, f32), rightZero)
                      : Value();
  Value real = multiply(n.toF32(x.real),
                        y.real ? n.toF32(y.real)
                               : centre(n, right, rightZero, axis, f32));
  n.quantized->products.push_back({integers, real, scales});
  return integers;
}

static Value importDynamicQuantizeMatMul(Node &n) {
  Value matrix = buildColumns(n, n.input(1), n.input(2), n.optional(3));
  require(bool(matrix), "expected a matrix of codes, its scales and its zero "
                        "points to be weights");
  n.quantized->dropsRounding = true;
  return n.addOptional(n.multiply(n.input(0), matrix), n.optional(4));
}

static int64_t getBits(Node &n) {
  int64_t bits = n.getInt("bits", 4);
  require(bits == 4 || bits == 8, "attribute 'bits' is ", bits,
          ", but only 4 or 8 is supported");
  return bits;
}

/// The zero points of unsigned codes that lie in `blocks` for each row, a byte
/// each. They default to the middle.
static Value getBlockZeros(Node &n, int64_t bits, const Dim &blocks) {
  if (!n.optional(3))
    return n.scalar(Dim(1 << (bits - 1)), getByteType(n));
  require(getElement(n.input(3)) == getByteType(n),
          "expected zero points of bytes, got ", getElement(n.input(3)));
  return bits == 4 ? unpackNibbles(n, n.input(3), blocks) : n.input(3);
}

static Value importMatMulNBits(Node &n) {
  n.refuseInputs(4, 5);
  int64_t depth = n.get<int64_t>("K"), columns = n.get<int64_t>("N"),
          block = n.get<int64_t>("block_size"), bits = getBits(n);
  require(depth > 0 && block >= 16 && llvm::isPowerOf2_64(block),
          "expected a K above 0, and a block size that is a power of two from "
          "16 on");
  Dim blocks = ceilDiv(depth, block);
  Value codes = n.reshape(n.input(1), {columns, blocks * (block / 8) * bits});
  bool hasFractions = n.optional(3) && isFloat(n.input(3));
  int64_t middle = 1 << (bits - 1);
  Value zeros = hasFractions ? n.scalar(Dim(middle), getByteType(n))
                             : getBlockZeros(n, bits, blocks);
  Value matrix = buildMatrix(n, codes, n.input(2), zeros, bits, {1, block});
  require(bool(matrix), "expected its codes and their scales to be weights");
  if (n.getInt("accuracy_level", 0) != 4) // That level allows bytes.
    markWeightOnly(matrix);
  Value x = n.input(0);
  Value y = n.multiply(x, n.swapAxes(n.slice(matrix, 1, 0, depth), 0, 1));
  if (hasFractions) {
    // What those shift a block by meets the sum of its features.
    Value offsets =
        buildBlockOffsets(n, n.input(2), n.input(3), middle,
                          {columns, llvm::divideCeilSigned(depth, block)});
    int64_t axis = getRank(x) - 1;
    x = n.pad(n.conform(x, axis, depth), axis, 0, blocks * block - depth,
              n.scalar(0.0, getElement(x)));
    x = n.reshapeAxes(x, axis, axis + 1, {blocks, block});
    Value sums = n.squeeze(n.reduce(Reduction::Sum, x, -1), -1);
    y = n.add(y, n.multiply(sums, n.swapAxes(offsets, 0, 1)));
  }
  return n.addOptional(y, n.optional(5));
}

static Value importGatherBlockQuantized(Node &n) {
  Value codes = n.input(0), zeros;
  int64_t block = n.getInt("block_size", 128), bits = getBits(n);
  require(
      getRank(codes) == 2 && block > 0 &&
          normalizeAxis(n.getInt("gather_axis", 0), 2) == 0 &&
          normalizeAxis(n.getInt("quantize_axis", 1), 2) == 1,
      "expected a table whose rows are gathered, and have blocks along them");
  if (n.quantized->nibbles.contains(codes)) {
    zeros =
        shiftZeros(n, n.optional(3), !getElement(codes).isUnsignedInteger());
    codes = packNibbles(n, codes);
    bits = 4;
  } else {
    zeros = getBlockZeros(n, bits, getDim(n.input(2), -1));
  }
  Value table = buildMatrix(n, codes, n.input(2), zeros, bits, {1, block});
  require(bool(table), "expected its codes and their scales to be weights");
  return n.take(table, n.input(1), 0);
}

void importer::registerQuantizedOps(Registry &ops) {
  for (StringRef domain : {"", "com.microsoft."}) {
    ops[toText(domain, "QuantizeLinear")] = importQuantize;
    ops[toText(domain, "DequantizeLinear")] = importDequantize;
  }
  ops["DynamicQuantizeLinear"] = importDynamicQuantize;
  ops["MatMulInteger"] = [](Node &n) {
    return importIntegerProduct(n, /*isMatMul=*/true, [&](Value a, Value b) {
      return n.multiply(a, b);
    });
  };
  ops["ConvInteger"] = [importConv = ops["Conv"]](Node &n) {
    return importIntegerProduct(n, /*isMatMul=*/false,
                                [&](Value x, Value filter) {
                                  n.inputs = {x, filter};
                                  return importConv(n)[0];
                                });
  };
  ops["com.microsoft.DynamicQuantizeMatMul"] = importDynamicQuantizeMatMul;
  ops["com.microsoft.MatMulNBits"] = importMatMulNBits;
  ops["com.microsoft.GatherBlockQuantized"] = importGatherBlockQuantized;
}
