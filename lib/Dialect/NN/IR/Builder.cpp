//===- Builder.cpp - Building nn ops --------------------------------------===//

#include "mod/Dialect/NN/Builder.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mod/Dialect/NN/Model.h"

using namespace mod;
using namespace mod::nn;
using mlir::Type;
using mlir::Value;
using mlir::ValueRange;

int64_t nn::normalizeAxis(int64_t axis, int64_t rank) {
  require(-rank <= axis && axis < rank, "axis ", axis,
          " is out of range for rank ", rank);
  return axis < 0 ? axis + rank : axis;
}

static int64_t axisOf(Value x, int64_t axis) {
  return normalizeAxis(axis, getRank(x));
}

/// `hint` is the result type for the ops that it describes; for the others,
/// any tensor type will do.
template <typename Op, typename... Args>
Value Builder::create(Type hint, Args &&...args) {
  mlir::OpBuilder detached(builder.getContext());
  mlir::OwningOpRef<Op> owner =
      Op::create(detached, loc, hint, std::forward<Args>(args)...);
  Op op = *owner;
  op->getResult(0).setType(op.inferType());

  SmallVector<mlir::OpFoldResult> folded;
  if (mlir::succeeded(op->fold(folded)) && !folded.empty())
    return llvm::cast<Value>(folded[0]);
  if (std::optional<SmallVector<Scalar>> elements = evaluateAll(op)) {
    if (elements->size() != 1 || !isFloat(op) ||
        llvm::none_of(op->getOperands(), getInitial))
      return constant(*elements, getShape(op.getResult()), getElement(op));
    op->setAttr(initialAttr,
                builder.getF64FloatAttr(std::get<double>(elements->front())));
  }
  return builder.insert(owner.release())->getResult(0);
}

static void requireFloats(ValueRange values) {
  for (Value value : values)
    require(isFloat(value), "expected floats, got ", getElement(value));
}

static void requireIndices(Value value) {
  require(getElement(value).isInteger(32) || getElement(value).isInteger(64),
          "expected i32 or i64 indices, got ", getElement(value));
}

//===----------------------------------------------------------------------===//
// Sources
//===----------------------------------------------------------------------===//

Value Builder::constant(ArrayRef<Scalar> elements, ArrayRef<Dim> shape,
                        Type element) {
  mlir::RankedTensorType type = getTensorType(shape, element);
  SmallVector<mlir::Attribute> numbers;
  Shape sizes;
  for (const Scalar &scalar : elements) {
    const Dim *dim = std::get_if<Dim>(&scalar);
    Dim integer = dim || element.isFloat()
                      ? (dim ? *dim : 0)
                      : Dim(int64_t(std::get<double>(scalar)));
    sizes.push_back(integer);
    if (!integer.isConstant())
      continue;
    int64_t value = *integer.getConstant();
    if (element.isFloat())
      numbers.push_back(builder.getFloatAttr(
          element, dim ? double(value) : std::get<double>(scalar)));
    else
      numbers.push_back(builder.getIntegerAttr(element, value));
  }
  if (numbers.size() == elements.size())
    return ConstantOp::create(builder, loc, type,
                              mlir::DenseElementsAttr::get(type, numbers));
  Type storage = element.isFloat() ? builder.getI64Type() : element;
  return cast(ConstantOp::create(builder, loc, getTensorType(shape, storage),
                                 DimsAttr::get(builder.getContext(), sizes)),
              element);
}

Value Builder::sizes(ArrayRef<Dim> values) {
  return constant(SmallVector<Scalar>(values.begin(), values.end()),
                  Dim(int64_t(values.size())), builder.getI64Type());
}

Value Builder::weight(StringRef name, const HostTensor &data) {
  getWeights(builder.getContext()).insert_or_assign(name.str(), data);
  Type element = getElementType(data.getDType(), builder.getContext());
  return WeightOp::create(builder, loc,
                          mlir::RankedTensorType::get(data.getShape(), element),
                          name);
}

Value Builder::iota(const Dim &size, int64_t trailingAxes) {
  // Never folded: as a constant, its elements would be opaque to fusion.
  Value vector =
      IotaOp::create(builder, loc, getTensorType(size, builder.getI64Type()));
  Shape shape(trailingAxes + 1, 1);
  shape[0] = size;
  return reshape(vector, shape);
}

//===----------------------------------------------------------------------===//
// Elementwise
//===----------------------------------------------------------------------===//

Value Builder::map(Fn fn, ArrayRef<Operand> operands) {
  Type element = builder.getF32Type();
  for (const Operand &operand : operands.drop_front(fn == Fn::Select))
    if (operand.tensor)
      element = getElement(operand.tensor);
  SmallVector<Value> inputs;
  for (const Operand &operand : operands)
    inputs.push_back(operand.tensor ? operand.tensor
                                    : scalar(operand.number, element));
  return create<MapOp>(inputs[0].getType(), fn, inputs);
}

Value Builder::cast(Value x, Type element) {
  return create<MapOp>(getTensorType(getShape(x), element), Fn::Cast, x);
}

Value Builder::rope(Value x, Value cos, Value sin) {
  requireFloats(x);
  return create<RopeOp>(x.getType(), x, cos, sin);
}

Value Builder::dequantize(Value codes, Value scales, Value zeros, int64_t bits,
                          ArrayRef<int64_t> block) {
  return create<DequantizeOp>(scales.getType(), codes, scales, zeros, bits,
                              block, /*weight_only=*/false);
}

//===----------------------------------------------------------------------===//
// Layout
//===----------------------------------------------------------------------===//

Value Builder::reshape(Value x, ArrayRef<Dim> shape) {
  return create<ReshapeOp>(getTensorType(shape, getElement(x)), x);
}

Value Builder::reshapeAxes(Value x, int64_t begin, int64_t end,
                           ArrayRef<Dim> sizes) {
  Shape shape = getShape(x);
  require(0 <= begin && begin <= end && end <= getRank(x), "expected at least ",
          end, " axes, got ", toString(shape));
  Shape result(shape.begin(), shape.begin() + begin);
  result.append(sizes.begin(), sizes.end());
  result.append(shape.begin() + end, shape.end());
  return reshape(x, result);
}

Value Builder::raiseRank(Value x, int64_t rank) {
  require(getRank(x) <= rank, "expected at most ", rank, " axes, got ",
          toString(getShape(x)));
  return reshapeAxes(x, 0, 0, Shape(rank - getRank(x), 1));
}

Value Builder::unsqueeze(Value x, int64_t axis) {
  axis = normalizeAxis(axis, getRank(x) + 1);
  return reshapeAxes(x, axis, axis, Dim(1));
}

Value Builder::squeeze(Value x, int64_t axis) {
  axis = axisOf(x, axis);
  return reshapeAxes(x, axis, axis + 1, {});
}

Value Builder::transpose(Value x, ArrayRef<int64_t> permutation) {
  Value result = create<TransposeOp>(x.getType(), x, permutation);
  // Moving only axes of size 1 moves no data.
  auto op = result.getDefiningOp<TransposeOp>();
  if (!op)
    return result;
  auto moved = llvm::filter_to_vector(op.getPermutation(), [&](int64_t axis) {
    return getDim(op.getInput(), axis) != 1;
  });
  return llvm::is_sorted(moved) ? reshape(op.getInput(), getShape(result))
                                : result;
}

Value Builder::swapAxes(Value x, int64_t a, int64_t b) {
  auto permutation = llvm::to_vector(llvm::seq(getRank(x)));
  std::swap(permutation[axisOf(x, a)], permutation[axisOf(x, b)]);
  return transpose(x, permutation);
}

Value Builder::broadcast(Value x, ArrayRef<Dim> shape) {
  return create<BroadcastOp>(getTensorType(shape, getElement(x)), x);
}

Value Builder::slice(Value x, int64_t axis, const Dim &start, const Dim &size,
                     int64_t step) {
  axis = axisOf(x, axis);
  Shape shape = getShape(x);
  shape[axis] = size;
  return create<SliceOp>(getTensorType(shape, getElement(x)), x, axis,
                         DimsAttr::get(builder.getContext(), {start}), step);
}

Value Builder::concat(ValueRange inputs, int64_t axis) {
  require(!inputs.empty(), "expected at least one input");
  axis = axisOf(inputs[0], axis);
  auto filled = llvm::filter_to_vector(
      inputs, [&](Value input) { return product(getShape(input)) != 0; });
  return create<ConcatOp>(inputs[0].getType(),
                          filled.empty() ? inputs : ValueRange(filled), axis);
}

Value Builder::pad(Value x, int64_t axis, const Dim &before, const Dim &after,
                   Value fill) {
  auto border = [&](const Dim &size) {
    Shape shape = getShape(x);
    shape[axisOf(x, axis)] = size;
    return broadcast(fill, shape);
  };
  Value head = border(before), tail = border(after);
  return concat({head, x, tail}, axis);
}

Value Builder::windows(Value x, int64_t axis, const Dim &size, int64_t stride,
                       int64_t dilation) {
  Dim span = (size - 1) * dilation + 1;
  Dim count = floorDiv(getDim(x, axis) - span, stride) + 1;
  if (size == stride && dilation == 1)
    return reshapeAxes(slice(x, axis, 0, count * size), axis, axis + 1,
                       {count, size});
  Value starts = mul(iota(count, 1), stride);
  return take(x, add(starts, mul(iota(size), dilation)), axis);
}

//===----------------------------------------------------------------------===//
// Indexing
//===----------------------------------------------------------------------===//

Value Builder::take(Value x, Value indices, int64_t axis) {
  requireIndices(indices);
  axis = axisOf(x, axis);
  std::optional<double> index = getSplat(indices);
  if (!index || std::abs(*index) >= 0x1p53 || product(getShape(indices)) != 1)
    return create<TakeOp>(x.getType(), x, indices, axis);
  Dim start = int64_t(*index) + (*index < 0 ? getDim(x, axis) : 0);
  if (auto model =
          llvm::dyn_cast<mlir::func::FuncOp>(builder.getBlock()->getParentOp()))
    assumeNonNegative(model, *index < 0 ? start : getDim(x, axis) - start - 1);
  return reshapeAxes(slice(x, axis, start, 1), axis, axis + 1,
                     getShape(indices));
}

Value Builder::takeAlong(Value x, Value indices, int64_t axis) {
  requireIndices(indices);
  return create<TakeAlongOp>(x.getType(), x, indices, axisOf(x, axis));
}

Value Builder::takeRows(Value x, Value positions) {
  return create<TakeRowsOp>(x.getType(), x, positions);
}

Value Builder::put(Value x, Value indices, Value updates, bool accumulate) {
  requireIndices(indices);
  return create<PutOp>(x.getType(), x, indices, updates, accumulate);
}

//===----------------------------------------------------------------------===//
// Reductions and products
//===----------------------------------------------------------------------===//

Value Builder::reduce(Reduction kind, Value x, int64_t axis) {
  mlir::Type element = getElement(x);
  unsigned bits = element.getIntOrFloatBitWidth();
  bool isExtreme = kind == Reduction::Min || kind == Reduction::Max;
  if (isFloat(x) || bits == 1 || bits >= (isExtreme ? 64 : 32))
    return create<ReduceOp>(x.getType(), kind, x, axisOf(x, axis));
  // ONNX reduces few narrow types, and an empty axis gives the type's own
  // limit.
  Value wide = reduce(kind, toI64(x), axis);
  if (isExtreme && element.isUnsignedInteger())
    wide = clamp(wide, 0, int64_t(llvm::maxUIntN(bits)));
  else if (isExtreme)
    wide = clamp(wide, llvm::minIntN(bits), llvm::maxIntN(bits));
  return cast(wide, element);
}

Value Builder::softmax(Value x, int64_t axis) {
  requireFloats(x);
  return create<SoftmaxOp>(x.getType(), x, axisOf(x, axis));
}

Value Builder::cumsum(Value x, int64_t axis) {
  return create<CumSumOp>(x.getType(), x, axisOf(x, axis));
}

Value Builder::argsort(Value x, int64_t axis) {
  return create<ArgSortOp>(x.getType(), x, axisOf(x, axis));
}

Value Builder::norm(Norm kind, Value x, Value scale, Value bias,
                    double epsilon) {
  requireFloats(x);
  return create<NormOp>(x.getType(), kind, x, scale, bias,
                        llvm::APFloat(float(epsilon)));
}

Value Builder::matmul(Value a, Value b) {
  return create<MatMulOp>(a.getType(), a, b);
}

Value Builder::conv(Value x, Value filter, ArrayRef<int64_t> strides,
                    ArrayRef<int64_t> dilations, int64_t groups) {
  requireFloats(x);
  return create<ConvOp>(x.getType(), x, filter, strides, dilations, groups);
}

AttentionOptions AttentionOptions::of(AttentionOp op) {
  auto orZero = [](mlir::FloatAttr number) {
    return number ? number.getValueAsDouble() : 0;
  };
  return {orZero(op.getScaleAttr()), orZero(op.getSoftcapAttr()),
          orZero(op.getDropoutAttr()),
          SmallVector<float, 2>(op.getClamp().value_or(ArrayRef<float>())),
          op.getSinks()};
}

Value Builder::attention(Value q, Value k, Value v, ValueRange masks,
                         const AttentionOptions &options) {
  requireFloats(q);
  auto extras =
      llvm::map_to_vector(masks, [&](Value m) { return raiseRank(m, 4); });
  if (options.sinks)
    extras.push_back(options.sinks);
  auto ifAny = [&](double value) {
    return value != 0 ? builder.getF32FloatAttr(float(value)) : nullptr;
  };
  return create<AttentionOp>(
      q.getType(), q, k, v, extras,
      builder.getF32FloatAttr(float(options.scale)), ifAny(options.softcap),
      options.clamp.empty() ? nullptr
                            : builder.getDenseF32ArrayAttr(options.clamp),
      ifAny(options.dropout));
}
