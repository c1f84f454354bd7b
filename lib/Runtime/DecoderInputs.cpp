//===- DecoderInputs.cpp - The model's own inputs, for one run ------------===//

#include "Decoder.h"

#include "Roles.h"

#include <algorithm>
#include <numeric>

using namespace mod::runtime;

/// A tensor of zeros.
mod_tensor Decoder::makePort(int64_t dtype, std::span<const int64_t> shape) {
  Port &port = portsInUse++ < ports.size() ? ports[portsInUse - 1]
                                           : ports.emplace_back();
  port.shape.assign(shape.begin(), shape.end());
  port.words.assign(std::accumulate(shape.begin(), shape.end(), int64_t(1),
                                    std::multiplies()),
                    0);
  return {port.words.data(), mod_dtype(dtype), int32_t(shape.size()),
          port.shape.data(), MOD_HOST};
}

bool Decoder::canMake(size_t input) const {
  const Tensor &port = getModel().inputs[input];
  return findDefault(program, port.name) || isSource(input) ||
         (port.shape.size() == 2 && getUsualValue(port, 0));
}

/// Positions count the tokens that the first mask shows.
mod_tensor Decoder::makeInput(size_t input, const mod_tensor *inputs,
                              int64_t tokens) {
  const std::vector<Tensor> &own = getModel().inputs;
  const Tensor &port = own[input];
  if (!canMake(input))
    fail(MOD_INVALID_ARGUMENT, "input '", port.name, "' cannot be left out");
  if (std::optional<mod_tensor> value = findDefault(program, port.name))
    return *value;
  size_t mask = port.role == "positions" ? 0 : own.size();
  while (mask < own.size() &&
         !(hasHistory(mask) && own[mask].role.ends_with("mask")))
    ++mask;
  bool hasMask = mask < own.size();
  bool zeroHides = hasMask && own[mask].role == "mask";
  auto countReal = [&](const void *row, int64_t begin, int64_t end) {
    int64_t count = end - begin;
    for (int64_t t = begin; row && t < end; ++t)
      count -=
          zeroHides == holdsNumber(static_cast<const char *>(row) +
                                       t * getElementBytes(own[mask].dtype),
                                   own[mask].dtype, 0);
    return count;
  };

  mod_tensor made = makePort(port.dtype, {std::ssize(batch), tokens});
  int64_t t = 0;
  for (const Sequence *sequence : batch) {
    int64_t position =
        countReal(hasMask ? sequence->history[mask].data() : nullptr, 0,
                  sequence->length);
    for (int64_t end = t + tokens; t < end; ++t) {
      storeNumber(static_cast<char *>(made.data) +
                      t * getElementBytes(port.dtype),
                  port.dtype, getUsualValue(port, position).value_or(0));
      position += countReal(hasMask ? inputs[mask].data : nullptr, t, t + 1);
    }
  }
  return made;
}

mod_tensor Decoder::joinHistory(size_t input, const mod_tensor &fresh,
                                int64_t total) {
  mod_tensor joined = makePort(fresh.dtype, {std::ssize(batch), total});
  size_t element = getElementBytes(fresh.dtype),
         bytes = fresh.shape[1] * element;
  for (size_t i = 0; i < batch.size(); ++i) {
    std::vector<char> &history = batch[i]->history[input];
    const char *row = static_cast<const char *>(fresh.data) + i * bytes;
    history.reserve(std::bit_ceil(total * element));
    history.resize(batch[i]->length * element);
    history.insert(history.end(), row, row + bytes);
    std::ranges::copy(history,
                      static_cast<char *>(joined.data) + i * total * element);
  }
  return joined;
}

/// Pads each sequence's to the longest. An input that only the source's entry
/// reads has a further axis of 0.
mod_tensor Decoder::joinSources(size_t input) {
  const std::vector<int64_t> &sources = program.decoding.sources;
  size_t number = std::ranges::find(sources, input) - sources.begin();
  const Tensor &port = getPrefill().inputs[input];
  extents.assign(port.shape.size(), 0);
  for (const Sequence *sequence : batch)
    std::ranges::transform(sequence->source->inputs[number].shape, extents,
                           extents.begin(), std::ranges::max);
  extents[0] = std::ssize(batch);
  mod_tensor joined = makePort(port.dtype, extents);
  size_t bytes =
      std::accumulate(extents.begin() + 1, extents.end(),
                      getElementBytes(port.dtype), std::multiplies());
  for (size_t i = 0; bytes && i < batch.size(); ++i)
    std::ranges::copy(batch[i]->source->inputs[number].bytes,
                      static_cast<char *>(joined.data) + i * bytes);
  return joined;
}

void Decoder::addModelInputs(const mod_tensor *inputs, int64_t tokens,
                             int64_t total) {
  for (size_t i = 0; i < getModel().inputs.size(); ++i) {
    mod_tensor fresh = isSource(i)            ? joinSources(i)
                       : isLeftOut(inputs[i]) ? makeInput(i, inputs, tokens)
                                              : inputs[i];
    if (hasHistory(i) &&
        (fresh.shape[0] != std::ssize(batch) || fresh.shape[1] != tokens))
      fail(MOD_INVALID_ARGUMENT, "input '", getModel().inputs[i].name,
           "': its default is not for these new tokens");
    allInputs.push_back(hasHistory(i) ? joinHistory(i, fresh, total) : fresh);
  }
}

int64_t Decoder::keepShared(int32_t number, size_t input,
                            std::span<const int64_t> tokens) {
  auto found = sequences.find(number);
  if (found == sequences.end())
    return 0;
  Sequence &sequence = found->second;
  int64_t length = std::min(sequence.length, std::ssize(tokens));
  const std::vector<Tensor> &own = getModel().inputs;
  for (size_t i = 0; i < own.size(); ++i) {
    for (int64_t t = 0; hasHistory(i) && t < length; ++t)
      if (!holdsNumber(&sequence.history[i][t * getElementBytes(own[i].dtype)],
                       own[i].dtype,
                       i == input ? tokens[t]
                                  : getUsualValue(own[i], t).value_or(0)))
        length = t;
  }
  if (!hasHistory(input) || length < findShortest(sequence))
    length = 0;
  cut(sequence, length);
  return length;
}
