//===- Defaults.cpp - Inputs that have an initializer ---------------------===//

#include "Defaults.h"

#include "mod/Dialect/NN/Model.h"
#include "mod/Onnx/Onnx.h"

using namespace mod;

/// A module's dictionary of dense tensors, by the names of its inputs.
static constexpr llvm::StringLiteral defaultsAttr = "onnx.defaults";

/// Before this version of ONNX, every initializer had to be an input too.
static constexpr int64_t firstWithDefaults = 4;

static bool holdsFloats(const onnx::TensorProto &tensor) {
  return llvm::any_of(getAllDTypes(), [&](const DTypeInfo &info) {
    return info.isFloat && int(info.dtype) == tensor.data_type();
  });
}

Defaults::Defaults(const onnx::ModelProto &model)
    : mayBeGiven(model.ir_version() >= firstWithDefaults) {
  llvm::StringSet<> listed;
  for (const onnx::ValueInfoProto &input : model.graph().input())
    listed.insert(input.name());
  int64_t matrices = 0;
  for (const onnx::TensorProto &tensor : model.graph().initializer()) {
    if (listed.contains(tensor.name()))
      inputs[tensor.name()] = &tensor;
    matrices += tensor.dims_size() > 1;
  }
  // Some exporters still list all the weights.
  bool listsWeights =
      matrices > 1 && std::ssize(inputs) == model.graph().initializer_size();
  if (!mayBeGiven || listsWeights)
    frozen.merge(inputs);
}

bool Defaults::freezeMore() {
  // How unlikely it is to be a size.
  auto getRank = [](const onnx::TensorProto *tensor) {
    return tensor->data_type() == onnx::TensorProto::INT64 ? 0
           : holdsFloats(*tensor)                          ? 2
                                                           : 1;
  };
  int least = 2;
  for (const auto &[name, tensor] : inputs)
    least = std::min(least, getRank(tensor));
  for (const auto &[name, tensor] : inputs)
    if (getRank(tensor) == least)
      frozen[name] = tensor;
  return std::erase_if(
      inputs, [&](const auto &input) { return isFrozen(input.first); });
}

static mlir::Attribute toAttribute(const HostTensor &data,
                                   mlir::MLIRContext *context) {
  mlir::RankedTensorType type = nn::getTensorType(data, context);
  StringRef bytes = data.getBytes();
  if (data.getDType() != DType::Bool)
    return mlir::DenseElementsAttr::getFromRawBuffer(
        type, ArrayRef(bytes.data(), bytes.size()));
  return mlir::DenseElementsAttr::get(
      type, ArrayRef(SmallVector<bool>(bytes.begin(), bytes.end())));
}

void Defaults::record(mlir::ModuleOp module, TensorReader &tensors) const {
  mlir::NamedAttrList values;
  for (const auto &[name, tensor] : inputs)
    values.set(name, toAttribute(tensors.read(*tensor), module.getContext()));
  if (!values.empty())
    module->setAttr(defaultsAttr, values.getDictionary(module.getContext()));
  if (mayBeGiven && !frozen.empty())
    mlir::emitWarning(module.getLoc())
        << "input '" << frozen.begin()->first << "'"
        << (frozen.size() > 1 ? toText(" and ", frozen.size() - 1, " more")
                              : "")
        << " can no longer be given: a weight or a size that has an "
           "initializer is fixed at that value";
}

NamedTensors mod::getInputDefaults(mlir::ModuleOp module) {
  NamedTensors defaults;
  auto values = module->getAttrOfType<mlir::DictionaryAttr>(defaultsAttr);
  for (mlir::NamedAttribute entry :
       values ? values.getValue() : ArrayRef<mlir::NamedAttribute>()) {
    auto dense =
        llvm::dyn_cast<mlir::DenseIntOrFPElementsAttr>(entry.getValue());
    require(bool(dense), "expected the default of input '",
            entry.getName().str(), "' to be dense numbers");
    DType dtype = getDType(dense.getElementType());
    std::string bytes;
    if (dtype == DType::Bool)
      llvm::append_range(bytes, dense.getValues<bool>());
    else
      for (int64_t i = dense.isSplat() ? dense.size() : 1; i > 0; --i)
        llvm::append_range(bytes, dense.getRawData());
    defaults.try_emplace(entry.getName().str(), dtype,
                         dense.getType().getShape(), std::move(bytes));
  }
  return defaults;
}
