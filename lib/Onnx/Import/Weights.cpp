//===- Weights.cpp - Tensors as constants and tied weights ----------------===//

#include "Weights.h"

#include "mod/Dialect/Mod/Routers.h"

using namespace mod;
using mlir::Value;

static Value buildConstant(nn::Builder &b, const HostTensor &data) {
  DType dtype = data.getDType();
  SmallVector<nn::Scalar> elements;
  for (int64_t i = 0; i < data.size(); ++i)
    elements.push_back(getInfo(dtype).isFloat
                           ? nn::Scalar(data.getFloat(i))
                           : Dim(loadInteger(dtype, data.getElement(i))));
  return b.constant(elements,
                    Shape(data.getShape().begin(), data.getShape().end()),
                    getElementType(dtype, b.builder.getContext()));
}

static bool isTranspose(const HostTensor &a, const HostTensor &b) {
  int64_t rows = a.getShape()[0], columns = a.getShape()[1];
  if (b.getShape() != ArrayRef({columns, rows}))
    return false;
  constexpr int64_t band = 16; // Rows at a time, to reuse b's cache lines.
  size_t width = getInfo(a.getDType()).bytes;
  for (int64_t top = 0; top < rows; top += band)
    for (int64_t j = 0; j < columns; ++j)
      for (int64_t i = top; i < std::min(top + band, rows); ++i)
        if (std::memcmp(a.getElement(i * columns + j),
                        b.getElement(j * rows + i), width) != 0)
          return false;
  return true;
}

/// Whether the other graph of a merged decoder has other data of this name.
static bool isTaken(nn::Builder &b, StringRef name, const HostTensor &data) {
  const NamedTensors &weights = nn::getWeights(b.builder.getContext());
  auto found = weights.find(name);
  return found != weights.end() && found->second != data;
}

Value importer::WeightTable::addWeight(nn::Builder &b, StringRef name,
                                       const HostTensor &data) {
  std::string unique = name.str();
  while (!names.insert(unique).second || isTaken(b, unique, data))
    unique += "_";
  return b.weight(unique, data);
}

Value importer::WeightTable::add(nn::Builder &b, StringRef name,
                                 const HostTensor &data, bool isInitializer) {
  bool isFloat = getInfo(data.getDType()).isFloat;
  bool mayLearn = isFloat && isInitializer;
  if (data.size() <= (mayLearn ? 1 : nn::smallTensorSize)) {
    Value constant = buildConstant(b, data);
    if (mayLearn && !data.getShape().empty())
      possibleBiases[constant] = name;
    return constant;
  }
  if (!tiesMatrices || !isFloat || data.getShape().size() != 2)
    return addWeight(b, name, data);

  for (const auto &[other, value] : matrices) {
    if (other.getDType() != data.getDType())
      continue;
    if (other == data)
      return value;
    if (isTranspose(other, data))
      return b.swapAxes(value, 0, 1);
  }
  return matrices.emplace_back(data, addWeight(b, name, data)).second;
}

void importer::WeightTable::finish(mlir::func::FuncOp model) {
  for (const auto &[route, values] : findRouterValues(model)) {
    for (Value value : values) {
      if (!possibleBiases.contains(value) || value.use_empty())
        continue;
      auto constant = value.getDefiningOp<nn::ConstantOp>();
      mlir::OpBuilder builder(constant);
      nn::Builder b(builder, constant.getLoc());
      value.replaceAllUsesWith(
          addWeight(b, possibleBiases[value], nn::getData(constant)));
    }
  }
}
