//===- Model.cpp - A program and its weights ------------------------------===//

#include "Model.h"

#include <algorithm>

using namespace mod::runtime;

Model::Model(const Library &library, const std::string &weightsPath)
    : library(library), weightsPath(weightsPath), weights(weightsPath) {
  if (library.version != Library::currentVersion)
    fail(MOD_INVALID_ARGUMENT,
         "the libraries in this process come from different "
         "releases; load each with dlopen and RTLD_LOCAL");
  const char *bytes = library.program;
  deserialize(program, bytes);
  checkWeights(weightsPath);
  for (const Entry &entry : program.entries)
    entries.push_back({entry.name.c_str(), describe(entry, entry.inputs),
                       describe(entry, entry.outputs), entry.inputs.size(),
                       entry.outputs.size()});
  for (const Tensor &input : program.entries[0].inputs) {
    std::vector<const char *> &axes = axisLists.emplace_back();
    for (const NamedSize &dim : input.shape)
      axes.push_back(dim.text.c_str());
    auto isSource = int32_t(
        std::ranges::count(program.decoding.sources, std::ssize(inputInfos)));
    inputInfos.push_back({input.role.c_str(), isSource, axes.data()});
  }
  device = program.images.empty() ? openCpu(*this) : openGpu(*this);
}

void Model::checkWeights(const std::string &path) const {
  WeightsHeader expected, found;
  if (weights.size() < sizeof found ||
      std::memcmp(weights.data(), expected.magic, sizeof expected.magic) != 0)
    fail(MOD_BAD_WEIGHTS, path, " is not a library's weights file");
  std::memcpy(&found, weights.data(), sizeof found);
  if (found.version != expected.version || found.hash != program.weightsHash)
    fail(MOD_BAD_WEIGHTS, path, " belongs to another library");
  if (int64_t(weights.size()) != program.weightsBytes)
    fail(MOD_BAD_WEIGHTS, path, " is damaged: expected ", program.weightsBytes,
         " bytes, got ", weights.size());
  std::string_view body(weights.data(), weights.size());
  body.remove_prefix(WeightsHeader::size);
  if (WeightsHeader::sum(body, WeightsHeader::size) != found.checksum)
    fail(MOD_BAD_WEIGHTS, path, " is damaged: its checksum does not match");
}

std::optional<mod_tensor> mod::runtime::findDefault(const Program &program,
                                                    std::string_view input) {
  for (const Default &each : program.defaults)
    if (each.name == input)
      return mod_tensor{const_cast<char *>(each.bytes.data()),
                        mod_dtype(each.dtype), int32_t(each.shape.size()),
                        each.shape.data(), MOD_HOST};
  return std::nullopt;
}

const mod_port *Model::describe(const Entry &entry,
                                const std::vector<Tensor> &tensors) {
  std::vector<mod_port> &ports = portLists.emplace_back();
  for (const Tensor &tensor : tensors) {
    std::vector<int64_t> &shape = shapes.emplace_back();
    for (const NamedSize &dim : tensor.shape) {
      const Size &size = entry.sizes[dim.size];
      shape.push_back(size.op == Size::Constant ? size.a : -1);
    }
    ports.push_back({tensor.name.c_str(), mod_dtype(tensor.dtype),
                     int32_t(shape.size()), shape.data()});
  }
  return ports.data();
}
