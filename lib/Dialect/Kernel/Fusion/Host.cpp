//===- Host.cpp - The function that launches the kernels ------------------===//

#include "Host.h"

#include "mod/Dialect/NN/Evaluate.h"
#include "mod/Dialect/NN/Model.h"
#include "mod/Dialect/NN/WeightView.h"
#include "mod/Runtime/Program.h"

using namespace mod;
using namespace mod::kernel;
using mlir::Type;
using mlir::Value;

static Type getBufferType(Type element) {
  return mlir::MemRefType::get(mlir::ShapedType::kDynamic, element);
}

Host::Host(mlir::func::FuncOp model, const FusePassOptions &options)
    : model(model), options(options), builder(model.getLoc(), model) {
  const auto *info = llvm::find_if(getAllDTypes(), [&](const DTypeInfo &info) {
    return info.isFloat && info.bytes <= 4 &&
           info.mlirName == options.operandType;
  });
  require(info != getAllDTypes().end(),
          "option 'operand-type': expected f32 or f16 or bf16, got '",
          options.operandType, "'");
  require(options.panelDepth && options.panelWidth,
          "expected panels that are not empty");
  require(llvm::is_contained({"", "bf16", "int8", "codes"}, options.words),
          "option 'words': expected bf16 or int8 or codes, got '",
          options.words, "'");
  operandType = getElementType(info->dtype, model.getContext());
  for (RouteOp route : model.getOps<RouteOp>())
    require(routes.try_emplace(route.getSlots().getSymbol(), route).second,
            "two routes define the symbol ", route.getSlots());

  function = mlir::func::FuncOp::create(builder, model.getName(),
                                        builder.getFunctionType({}, {}));
  function->setDiscardableAttrs(model->getDiscardableAttrDictionary());
  builder.setInsertionPointToEnd(function.addEntryBlock());
  builder.setInsertionPoint(mlir::func::ReturnOp::create(builder));
  auto addArgument = [&](Type type, StringRef name, mlir::Attribute gradient) {
    unsigned index = function.getNumArguments();
    Shape shape = llvm::map_to_vector(nn::getShape(type),
                                      [&](auto &d) { return resolve(d); });
    Type element = mlir::getElementTypeOrSelf(type);
    std::ignore = function.insertArgument(index, getBufferType(element), {},
                                          model.getLoc());
    function.setArgAttr(index, nn::nameAttr, builder.getStringAttr(name));
    function.setArgAttr(index, tensorAttr,
                        mlir::TypeAttr::get(nn::getTensorType(shape, element)));
    if (gradient)
      function.setArgAttr(index, nn::gradientAttr, gradient);
    return function.getArgument(index);
  };
  for (auto [i, input] : llvm::enumerate(model.getArguments()))
    buffers[input] = addArgument(input.getType(), nn::getInputName(model, i),
                                 model.getArgAttr(i, nn::gradientAttr));
  for (auto [i, type] : llvm::enumerate(model.getResultTypes()))
    function.setArgAttr(addArgument(type, nn::getOutputName(model, i),
                                    model.getResultAttr(i, nn::gradientAttr))
                            .getArgNumber(),
                        outputAttr, builder.getUnitAttr());
}

/// Creates an op at the top of the function, where every kernel can see it.
template <typename Op, typename... Args>
Value Host::declare(Args &&...args) {
  auto top = mlir::OpBuilder::atBlockBegin(&function.front());
  return Op::create(top, model.getLoc(), std::forward<Args>(args)...);
}

Dim Host::resolve(const Dim &size) const {
  return size.substitute([&](const Atom *symbol) -> std::optional<Dim> {
    if (std::optional<int64_t> number = nn::getOpaqueValue(Dim(symbol)))
      return *number;
    RouteOp route = routes.lookup(symbol);
    return route ? std::optional(resolve(route.getBound())) : std::nullopt;
  });
}

RouteOp Host::findRouteIn(const Dim &size) const {
  RouteOp found;
  size.forEachSymbol([&](const Atom *symbol) {
    found = found ? found : routes.lookup(symbol);
  });
  return found;
}

RouteOp Host::findRouteAtEnd(const Dim &size) const {
  RouteOp route = findRouteIn(size);
  return route && !findRouteIn(size - route.getSlots()) ? route : RouteOp();
}

nn::DimsAttr Host::getAttr(const Dim &size) const {
  return nn::DimsAttr::get(builder.getContext(), {resolve(size)});
}

Value Host::getSize(const Dim &size) {
  nn::DimsAttr attr = getAttr(size);
  if (nn::getOpaqueValue(size))
    return declare<SizeOp>(builder.getI64Type(), attr);
  Value &value = sizes[attr];
  if (std::optional<int64_t> constant = attr.getValue()[0].getConstant();
      constant && !value)
    value =
        declare<mlir::arith::ConstantOp>(builder.getI64IntegerAttr(*constant));
  return value ? value : value = declare<SizeOp>(builder.getI64Type(), attr);
}

Value Host::allocate(const Dim &size, Type element) {
  return declare<AllocOp>(getBufferType(element), getAttr(size),
                          nn::DimsAttr());
}

Value Host::getOutput(unsigned index) {
  return function.getArgument(model.getNumArguments() + index);
}

/// The name under which the weights hold `data`, which is added if need be.
std::string Host::store(StringRef name, const HostTensor &data) {
  NamedTensors &weights = nn::getWeights(builder.getContext());
  for (const auto &[known, tensor] : weights)
    if (tensor.getBytes().data() == data.getBytes().data())
      return known;
  std::string unique = toText(name, ".", weights.size());
  while (!weights.emplace(unique, data).second)
    unique += "_";
  return unique;
}

Value Host::declareWeight(StringRef name, Type element) {
  return declare<WeightOp>(getBufferType(element), name);
}

Value Host::findBuffer(Value tensor) {
  if (Value known = buffers.lookup(tensor))
    return known;
  Type element = nn::getElement(tensor);
  if (auto weight = tensor.getDefiningOp<nn::WeightOp>())
    return buffers[tensor] = declareWeight(weight.getName(), element);
  auto constant = tensor.getDefiningOp<nn::ConstantOp>();
  if (!constant || llvm::isa<nn::DimsAttr>(constant.getValue()))
    return {};
  return buffers[tensor] = declareWeight(
             store("mod.constant", nn::getData(constant)), element);
}

/// The rows of a matrix that share a scale: the weight's own block if that
/// suits whole turns of a loop, or else equal parts of the depth. Activations
/// are scaled by the same groups, so small ones keep an outlier's harm small.
static int64_t chooseGroup(const nn::WeightView &view) {
  constexpr int64_t turn = 16, largest = 256;
  int64_t depth = view.shape.end()[-2], block = view.countRowsPerScale();
  if (block < depth && block % turn == 0)
    return std::gcd(block, largest);
  int64_t groups = std::max<int64_t>(llvm::divideCeilSigned(depth, largest), 1);
  return std::max(turn, turn * llvm::divideCeilSigned(depth, groups * turn));
}

Value Host::findPacked(Value matrix) {
  Shape shape = nn::getShape(matrix);
  if (product(ArrayRef(shape).drop_back(2)) != 1 ||
      !nn::WeightView::matches(matrix))
    return {};
  Value &buffer = packed[matrix];
  if (buffer)
    return buffer;
  nn::WeightView view(matrix);
  std::string name = view.copy ? store("mod.matrix", *view.copy) : view.name;
  buffer = declare<PackOp>(
      getBufferType(operandType), name, view.offset,
      ArrayRef(view.shape).take_back(2), ArrayRef(view.strides).take_back(2),
      ArrayRef<int64_t>({options.panelDepth, options.panelWidth}),
      /*interleave=*/1, /*bits=*/0, mlir::StringAttr(), mlir::StringAttr(),
      mlir::DenseI64ArrayAttr(), options.swizzle);
  auto pack = buffer.getDefiningOp<PackOp>();
  if (nn::DequantizeOp codes = view.quantized) {
    pack.setScales(codes.getScales().getDefiningOp<nn::WeightOp>().getName());
    pack.setZeros(codes.getZeros().getDefiningOp<nn::WeightOp>().getName());
    pack.setCoding(
        ArrayRef({codes.getBits(), codes.getBlock()[0], codes.getBlock()[1]}));
  }

  // Scores stay f32.
  StringRef words =
      StringRef(name).starts_with(routerPrefix) ? "" : StringRef(options.words);
  if (words == "bf16") {
    buffer.setType(getBufferType(builder.getBF16Type()));
    pack.setInterleave(2);
    pack.setPanel({2 * options.panelDepth, options.panelWidth});
  } else if (words == "int8" || (words == "codes" && view.quantized)) {
    int64_t group = chooseGroup(view), block = view.countRowsPerScale();
    bool keepsCodes =
        view.quantized && (block % group == 0 || block == view.shape.end()[-2]);
    if (!keepsCodes && words == "codes")
      return buffer;
    buffer.setType(getBufferType(builder.getI8Type()));
    pack.setInterleave(4);
    pack.setBits(keepsCodes ? view.quantized.getBits() : 8);
    pack.setPanel({group, options.panelWidth});
  }
  return buffer;
}

bool Host::isInRange(const Dim &index, const Dim &extent) const {
  return index.isIndexInto(extent) ||
         llvm::any_of(nn::getAssumptions(model), [&](const Dim &slack) {
           return index.isIndexInto(extent - slack);
         });
}

/// The input that `indices` are a view of, if any.
static std::optional<std::string> findInput(Value indices,
                                            mlir::func::FuncOp model) {
  while (nn::isView(indices.getDefiningOp()) ||
         nn::getMap(indices, nn::Fn::Cast))
    indices = indices.getDefiningOp()->getOperand(0);
  auto input = llvm::dyn_cast<mlir::BlockArgument>(indices);
  return input ? std::optional(nn::getInputName(model, input.getArgNumber()))
               : std::nullopt;
}

std::pair<Value, int64_t> Host::addCheck(mlir::Operation *op,
                                         const Dim &extent) {
  if (!status)
    status = declare<StatusOp>(getBufferType(builder.getI64Type()));
  std::optional<std::string> input = findInput(op->getOperand(1), model);
  std::string text = toText(input ? toText("in input '", *input, "' ") : "",
                            "is out of range: ", nn::describe(op),
                            " looks it up among ", extent, " entries");
  auto entry = checks.try_emplace(op, builder.getStringAttr(text)).first;
  // A merged decoder's second graph goes on from the checks of its first.
  SmallVector<mlir::Attribute> all;
  if (auto earlier = model->getAttrOfType<mlir::ArrayAttr>(checksAttr))
    llvm::append_range(all, earlier);
  int64_t number = std::ssize(all) + (entry - checks.begin()) + 1;
  llvm::append_range(all, checks.values());
  function->setAttr(checksAttr, builder.getArrayAttr(all));
  return {status, number << runtime::faultIndexBits};
}
