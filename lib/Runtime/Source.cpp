//===- Source.cpp - What one sequence's cross-attention reads -------------===//

#include "Source.h"

#include "Roles.h"

#include <algorithm>
#include <numeric>

using namespace mod::runtime;

static size_t countRowBytes(int64_t dtype, std::span<const int64_t> shape) {
  return std::accumulate(shape.begin() + 1, shape.end(), getElementBytes(dtype),
                         std::multiplies());
}

static std::span<char> getRow(const Tensor &port, const mod_tensor &tensor,
                              const InputRow &given) {
  checkType("input", port, tensor);
  checkData("input", port, tensor);
  if (tensor.shape[0] != given.rows)
    fail(MOD_INVALID_ARGUMENT, "input '", port.name, "': expected ", given.rows,
         " sequences, got ", tensor.shape[0]);
  size_t bytes = countRowBytes(port.dtype, {tensor.shape, size_t(tensor.rank)});
  return {static_cast<char *>(tensor.data) + given.row * bytes, bytes};
}

mod_tensor Source::keep(size_t number, const InputRow &given) {
  const Tensor &port = entry.inputs[number];
  int64_t place = program.decoding.sources[number];
  mod_tensor tensor = given.inputs[place];
  std::span<char> row = getRow(port, tensor, given);
  Input &own = inputs[number];
  own.shape.assign(tensor.shape, tensor.shape + tensor.rank);
  own.shape[0] = 1;
  if (tensor.memory == MOD_HOST)
    own.bytes.assign(row.begin(), row.end());
  else if (program.entries.back().inputs[place].shape.size() ==
           own.shape.size())
    fail(MOD_INVALID_ARGUMENT, "input '", port.name,
         "': expected it in host memory, as every step reads it");
  tensor.data = row.data();
  tensor.shape = own.shape.data();
  return tensor;
}

/// A mask takes its sizes from the inputs that have been kept.
mod_tensor Source::make(size_t number) {
  const Tensor &port = entry.inputs[number];
  std::optional<int64_t> value = getUsualValue(port, 0);
  auto findSize = [&](SizeId size) {
    if (entry.sizes[size].op == Size::Constant)
      return entry.sizes[size].a;
    for (size_t i = 0; i < inputs.size(); ++i)
      for (size_t axis = 0; axis < inputs[i].shape.size(); ++axis)
        if (entry.inputs[i].shape[axis].size == size)
          return inputs[i].shape[axis];
    return int64_t(port.role == "unused" ? 1 : -1);
  };
  std::vector<int64_t> shape(port.shape.size());
  std::ranges::transform(port.shape, shape.begin(), findSize, &NamedSize::size);
  if (!value || std::ranges::count(shape, -1))
    fail(MOD_INVALID_ARGUMENT, "the source lacks the input '", port.name, "'");
  Input &own = inputs[number];
  own = {shape, std::vector<char>(countRowBytes(port.dtype, shape)), true};
  size_t element = getElementBytes(port.dtype);
  for (size_t i = 0; i < own.bytes.size() / element; ++i)
    storeNumber(&own.bytes[i * element], port.dtype,
                getUsualValue(port, int64_t(i)).value_or(0));
  return {own.bytes.data(), mod_dtype(port.dtype), int32_t(shape.size()),
          own.shape.data(), MOD_HOST};
}

Source::Source(Session &session, const InputRow &given)
    : inputs(session.program.decoding.sources.size()),
      program(session.program) {
  const Decoding &decoding = program.decoding;
  std::vector<mod_tensor> all(inputs.size());
  for (size_t i = 0; i < all.size(); ++i)
    if (!isLeftOut(given.inputs[decoding.sources[i]]))
      all[i] = keep(i, given);
  for (size_t i = 0; i < all.size(); ++i)
    if (isLeftOut(all[i]))
      all[i] = make(i);

  const int64_t shape[] = {1, std::ssize(decoding.sourceCaches), 2}, none = 0;
  std::vector<int64_t> places(shape[1] * 2);
  auto dtype = mod_dtype(entry.inputs.back().dtype);
  all.push_back({places.data(), MOD_I64, 3, shape, MOD_HOST});
  all.push_back({nullptr, dtype, 1, &none, MOD_HOST});
  std::span<const int64_t> sizes = session.findSizes(entry, all.data());
  for (auto [size, width] : decoding.sourceCaches) {
    if (sizes[size] < 1)
      fail(MOD_INVALID_ARGUMENT, "expected a source that is not empty");
    size_t element = getElementBytes(dtype);
    auto storage =
        session.executor->allocate(sizes[size] * width * element, 0, 0);
    places[2 * caches.size()] = getCacheBase(*storage, dtype);
    caches.push_back({std::move(storage), sizes[size]});
  }
  session.run(entry, all.data(), nullptr);
}

bool Source::equals(const InputRow &given, bool isPartial) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const mod_tensor &tensor = given.inputs[program.decoding.sources[i]];
    if (isLeftOut(tensor)) {
      if (!isPartial && !inputs[i].wasLeftOut)
        return false;
      continue;
    }
    std::span<char> row = getRow(entry.inputs[i], tensor, given);
    const auto &[shape, bytes, wasLeftOut] = inputs[i];
    if (tensor.memory != MOD_HOST || row.size() != bytes.size() ||
        !std::equal(shape.begin() + 1, shape.end(), tensor.shape + 1) ||
        !std::equal(row.data(), row.data() + row.size(), bytes.data()))
      return false;
  }
  return true;
}

size_t Source::getCacheBytes() const {
  size_t elements = 0;
  for (size_t i = 0; i < caches.size(); ++i)
    elements += caches[i].rows * program.decoding.sourceCaches[i].width;
  return elements * getElementBytes(entry.inputs.back().dtype);
}
