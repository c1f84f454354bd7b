//===- Quantized.cpp - What quantised values stand for --------------------===//

#include "Quantized.h"

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;

/// The name of the weight or the node that `value` comes from.
static std::string getName(Value value) {
  if (auto reshape = value.getDefiningOp<ReshapeOp>())
    return getName(reshape.getInput());
  if (auto weight = value.getDefiningOp<WeightOp>())
    return weight.getName().str();
  auto node = value.getLoc()->findInstanceOf<mlir::NameLoc>();
  return node ? node.getName().str() : "constant";
}

/// Stores `data` under `name`, or under one like it if that has other data.
static Value addWeight(Builder &b, std::string name, const HostTensor &data) {
  const NamedTensors &weights = getWeights(b.builder.getContext());

  while (weights.contains(name) && weights.at(name) != data)
    name += "_";
  return b.weight(name, data);
}

Value importer::buildMatrix(Builder &b, Value codes, Value scales, Value zeros,
                            int64_t bits, ArrayRef<int64_t> block) {
  std::optional<HostTensor> codeData = findData(codes),
                            scaleData = findData(scales),
                            zeroData = zeros ? findData(zeros) : std::nullopt;
  if (getRank(codes) != 2 || !getElement(codes).isInteger(8) || !codeData ||
      !codeData->size() || !scaleData || (zeros && !zeroData))
    return {};
  require(isFloat(scales) && (!zeros || getElement(zeros) == getElement(codes)),
          "expected scales of floats, and zero points of the codes' type");
  ArrayRef<int64_t> shape =
      llvm::cast<mlir::ShapedType>(codes.getType()).getShape();
  SmallVector<int64_t> blocks = {
      llvm::divideCeilSigned(shape[0], block[0]),
      llvm::divideCeilSigned(shape[1] * 8 / bits, block[1])};
  int64_t count = blocks[0] * blocks[1];
  std::string name = getName(codes);
  auto addPart = [&](StringRef part, const HostTensor &data) {
    require(data.size() == 1 || data.size() == count, "expected ", count, " ",
            part, " for '", name, "', got ", data.size());
    std::string bytes;
    for (int64_t i = 0; i < count; i += data.size())
      bytes += data.getBytes();
    return addWeight(b, toText(name, ".", part),
                     {data.getDType(), blocks, std::move(bytes)});
  };
  Value ownScales = addPart("scales", scaleData->convert(DType::F32));
  Value ownZeros =
      addPart("zeros", zeroData.value_or(HostTensor(codeData->getDType(), {},
                                                    std::string(1, 0))));
  Value matrix = b.dequantize(addWeight(b, name, codeData->reshape(shape)),
                              ownScales, ownZeros, bits, block);
  return b.cast(matrix, getElement(scales));
}

void importer::markWeightOnly(Value matrix) {
  if (MapOp cast = getMap(matrix, Fn::Cast))
    matrix = cast.getInputs()[0];
  matrix.getDefiningOp<DequantizeOp>().setWeightOnly(true);
}

Value importer::buildBlockOffsets(Builder &b, Value scales, Value zeros,
                                  int64_t middle, ArrayRef<int64_t> shape) {
  std::optional<HostTensor> steps = findData(scales), points = findData(zeros);
  int64_t count = shape[0] * shape[1];
  if (!steps || !points || steps->size() != count || points->size() != count)
    fail("expected ", count, " scales and zero points that are weights");
  std::vector<float> offsets;
  offsets.reserve(count);
  for (int64_t i = 0; i < count; ++i)
    offsets.push_back(
        float((double(middle) - points->getFloat(i)) * steps->getFloat(i)));
  // As the scales of codes of 1, they are no parameter either.
  std::string name = getName(zeros);
  Value ones =
      addWeight(b, name + ".ones", {DType::U8, shape, std::string(count, 1)});
  Value own =
      addWeight(b, name + ".offsets", HostTensor::ofFloats(shape, offsets));
  Value matrix = buildMatrix(b, ones, own, {}, 8, {1, 1});
  markWeightOnly(matrix);
  return b.cast(matrix, getElement(scales));
}

Value importer::packNibbles(Builder &b, Value bytes) {
  std::optional<HostTensor> data = findData(bytes);
  if (!data || !getRank(bytes) || data->getShape().back() % 2)
    fail("expected a weight with rows of whole bytes, got ",
         toString(getShape(bytes)));
  int shift = data->getDType() == DType::I8 ? 8 : 0;
  std::string pairs(data->size() / 2, 0);
  for (int64_t i = 0; i < data->size(); ++i)
    pairs[i / 2] =
        char(pairs[i / 2] | (*data->getElement(i) + shift) << i % 2 * 4);
  SmallVector<int64_t> shape(data->getShape());
  shape.back() /= 2;
  return addWeight(b, getName(bytes) + ".pairs",
                   {DType::U8, shape, std::move(pairs)});
}

Value importer::unpackNibbles(Builder &b, Value pairs, const Dim &count) {
  std::optional<HostTensor> data = findData(pairs);
  int64_t width = count.getConstant().value_or(0), rowBytes = (width + 1) / 2;
  if (!data || data->getDType() != DType::U8 || !width ||
      data->size() % rowBytes)
    fail("expected zero points that are a weight of bytes, ", rowBytes,
         " for each row");
  int64_t rows = data->size() / rowBytes;
  std::string bytes;
  for (int64_t i = 0; i < rows * width; ++i)
    bytes += char(*data->getElement(i / width * rowBytes + i % width / 2) >>
                      i % width % 2 * 4 &
                  15);
  return addWeight(b, getName(pairs) + ".bytes",
                   {DType::U8, {rows, width}, std::move(bytes)});
}

/// The factors of a tree of products.
static void findFactors(Value value, SmallVector<Value> &factors) {
  MapOp product = getMap(value, Fn::Mul);
  if (!product)
    return factors.push_back(value);
  for (Value operand : product.getInputs())
    findFactors(operand, factors);
}

/// `real` times `factor`, which goes into the weight's scales if it can.
static Value scale(Builder &b, Value real, Value factor) {
  auto product = real.getDefiningOp<MatMulOp>();
  auto matrix =
      product ? product.getRhs().getDefiningOp<DequantizeOp>() : nullptr;
  std::optional<HostTensor> data = findData(factor);
  if (!matrix || !data || getRank(factor) > 1)
    return b.mul(real, factor);
  SmallVector<int64_t> block(matrix.getBlock());
  block[1] = data->size() == 1 ? block[1] : 1;
  return b.matmul(product.getLhs(), buildMatrix(b, matrix.getCodes(), factor,
                                                matrix.getZeros(), 8, block));
}

/// Turns the `clamps` that follow a mask in `scores` into addends, which
/// attention takes as it does a bias. Returns whether a mask has been
/// applied by then, or nothing if these are no scores.
static std::optional<bool>
addClampsAsBiases(Value scores, const llvm::DenseSet<Value> &clamps,
                  int depth = 0) {
  mlir::Operation *op = scores.getDefiningOp();
  if (auto product = llvm::dyn_cast_if_present<MatMulOp>(op))
    return getRank(product.getRhs()) > 2 ? std::optional(false) : std::nullopt;
  if (depth > 16 || !llvm::isa_and_present<MapOp, ReshapeOp>(op))
    return std::nullopt;
  std::optional<bool> isMasked;
  for (Value operand : op->getOperands())
    if (!isMasked && isFloat(operand) &&
        product(getShape(operand)) == product(getShape(scores)))
      isMasked = addClampsAsBiases(operand, clamps, depth + 1);
  if (!isMasked)
    return isMasked;
  // Adding to a hidden score what it lacks would round its bound away.
  if (clamps.contains(scores) && *isMasked && getMap(scores, Fn::Min)) {
    mlir::OpBuilder builder(op);
    Builder b(builder, op->getLoc());
    Value x = op->getOperand(0), gap = b.sub(op->getOperand(1), x);
    scores.replaceAllUsesWith(b.add(x, b.map(Fn::Min, {gap, 0.0})));
  }
  return *isMasked || getMap(scores, Fn::Add) || getMap(scores, Fn::Sub) ||
         getMap(scores, Fn::Select);
}

void QuantizedValues::finish(mlir::func::FuncOp model) {
  if (!clamps.empty())
    for (SoftmaxOp softmax : model.getOps<SoftmaxOp>())
      addClampsAsBiases(softmax.getInput(), clamps);
  for (const Product &product : products) {
    auto getOnlyUser = [](Value value, Fn fn) {
      mlir::Operation *user =
          value && value.hasOneUse() ? *value.user_begin() : nullptr;
      return user && user->getNumResults() && getMap(user->getResult(0), fn)
                 ? user->getResult(0)
                 : Value();
    };
    Value floats = getOnlyUser(product.integers, Fn::Cast),
          scaled = getOnlyUser(floats, Fn::Mul);
    if (!scaled || scaled.getType() != product.real.getType())
      continue;
    SmallVector<Value> factors;
    findFactors(scaled, factors);
    auto take = [&](Value factor) {
      auto *found = llvm::find(factors, factor);
      return found != factors.end() && factors.erase(found);
    };
    if (!take(floats) || !llvm::all_of(product.scales, take))
      continue;
    mlir::OpBuilder builder(scaled.getDefiningOp());
    Builder b(builder, product.real.getLoc());
    Value real = product.real;
    for (Value factor : factors)
      real = factors.size() == 1 ? scale(b, real, factor) : b.mul(real, factor);
    scaled.replaceAllUsesWith(real);
    dropsRounding = true;
  }
  if (!dropsRounding)
    llvm::for_each(matrices, markWeightOnly);
  else
    mlir::emitWarning(model.getLoc())
        << "the model's activations are scaled per token, inside each product, "
           "and not "
           "by the file's scales for whole tensors; results differ from ONNX "
           "Runtime's by that rounding";
}
