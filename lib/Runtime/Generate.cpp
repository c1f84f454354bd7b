//===- Generate.cpp - Continuing prompts, token by token ------------------===//

#include "Generate.h"

#include "Roles.h"
#include "Sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>

using namespace mod::runtime;

/// Prompts of one length are fed together, while they come to no more tokens.
static constexpr size_t mostGroupedTokens = 256;
/// Rows of draws grow by so many words, so that a GPU can replay its steps.
static constexpr size_t drawGranule = 64;

static float widenHalf(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude =
      exponent == 31 ? (fraction ? NAN : INFINITY)
                     : std::ldexp(float(exponent ? fraction + 1024 : fraction),
                                  std::max(exponent, 1) - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

int64_t mod::runtime::countControls(const Entry &model, const Tensor &port) {
  auto getExtent = [&](size_t axis) {
    const Size &size = model.sizes[port.shape[axis].size];
    return size.op == Size::Constant ? size.a : 0;
  };
  bool areControls = port.name == "mod.controls" && port.dtype == MOD_F32 &&
                     port.shape.size() == 2 && getExtent(1) == 2;
  return areControls ? 2 * getExtent(0) : 0;
}

namespace {
/// Feeds token ids to a language model, and leaves the rest out.
class Feeder {
public:
  Feeder(Decoder &decoder, std::span<const float> given);
  /// Shares `tokens` equally among `sequences`, and returns the next of each.
  std::span<const int64_t> feed(std::span<const int32_t> sequences,
                                std::span<const int64_t> tokens,
                                std::span<Sampler> samplers);
  size_t getTokensInput() const { return tokensInput; }
  int64_t getVocabulary() const { return outputs[0].shape[2]; }

private:
  struct Buffer {
    std::vector<int64_t> shape;
    std::vector<char> bytes;
    size_t countBytes(const Tensor &port) const;
    mod_tensor resize(const Tensor &port);
    /// The same in the device's memory, of which it has `capacity` bytes.
    mod_tensor resizeOn(Decoder &decoder, const Tensor &port);
    std::unique_ptr<Storage> storage = {};
    size_t capacity = 0;
  };

  /// What follows the last token of the `row`-th sequence that was fed.
  std::span<float> getLogits(size_t row);

  Decoder &decoder;
  const Entry &model;
  size_t tokensInput = model.inputs.size();
  Buffer ids, controls;
  std::vector<Buffer> outputs;
  /// The inputs, and then the outputs.
  std::vector<mod_tensor> views;
  std::vector<float> widened;
  Chooser chooser;
  std::vector<double> draws;
  std::vector<int64_t> chosen;
};
} // namespace

size_t Feeder::Buffer::countBytes(const Tensor &port) const {
  size_t size = getElementBytes(port.dtype);
  for (int64_t extent : shape)
    size *= extent;
  return size;
}

mod_tensor Feeder::Buffer::resize(const Tensor &port) {
  bytes.resize(countBytes(port));
  return {bytes.data(), mod_dtype(port.dtype), int32_t(shape.size()),
          shape.data(), MOD_HOST};
}

mod_tensor Feeder::Buffer::resizeOn(Decoder &decoder, const Tensor &port) {
  if (size_t size = countBytes(port); !storage || size > capacity) {
    storage = decoder.allocate(size);
    capacity = size;
  }
  return {std::bit_cast<void *>(storage->getAddress()), mod_dtype(port.dtype),
          int32_t(shape.size()), shape.data(), MOD_DEVICE};
}

Feeder::Feeder(Decoder &decoder, std::span<const float> given)
    : decoder(decoder), model(decoder.getModel()),
      views(model.inputs.size() + model.outputs.size()) {
  for (size_t i = 0; i < model.inputs.size(); ++i) {
    const Tensor &port = model.inputs[i];
    if (int64_t count = countControls(model, port)) {
      controls.shape = {count / 2, 2};
      views[i] = controls.resize(port);
      for (int64_t j = 0; j < count; ++j)
        static_cast<float *>(views[i].data)[j] =
            given.empty() ? float(j % 2 == 0) : given[j];
    } else if (port.role == "tokens" && port.shape.size() == 2 &&
               (port.dtype == MOD_I64 || port.dtype == MOD_I32) &&
               !decoder.isSource(i) && tokensInput == model.inputs.size()) {
      tokensInput = i;
    } else if (!decoder.canMake(i)) {
      fail(MOD_INVALID_ARGUMENT, "generating cannot supply the input '",
           port.name, "'; append to the sequences yourself");
    }
  }
  for (const Tensor &port : model.outputs) {
    Buffer &output = outputs.emplace_back(Buffer{{0, 1}});
    for (const NamedSize &dim : std::span(port.shape).subspan(2))
      output.shape.push_back(model.sizes[dim.size].op == Size::Constant
                                 ? model.sizes[dim.size].a
                                 : 0);
  }
  int64_t dtype = model.outputs[0].dtype;
  if (tokensInput == model.inputs.size() || outputs[0].shape.size() != 3 ||
      !outputs[0].shape[2] ||
      (dtype != MOD_F32 && dtype != MOD_F16 && dtype != MOD_BF16))
    fail(MOD_INVALID_ARGUMENT,
         "generating needs token ids as an input, and "
         "logits as the first output, which is '",
         model.outputs[0].name, "'");
}

std::span<const int64_t> Feeder::feed(std::span<const int32_t> sequences,
                                      std::span<const int64_t> tokens,
                                      std::span<Sampler> samplers) {
  int64_t batch = std::ssize(sequences);
  const Tensor &port = model.inputs[tokensInput];
  ids.shape = {batch, std::ssize(tokens) / batch};
  views[tokensInput] = ids.resize(port);
  for (size_t t = 0; t < tokens.size(); ++t)
    storeNumber(&ids.bytes[t * getElementBytes(port.dtype)], port.dtype,
                tokens[t]);
  // A device that samples keeps the outputs to itself.
  bool isOnDevice = decoder.getProgram().decoding.samples;
  mod_tensor *results = &views[model.inputs.size()];
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i].shape[0] = batch;
    results[i] = isOnDevice ? outputs[i].resizeOn(decoder, model.outputs[i])
                            : outputs[i].resize(model.outputs[i]);
  }

  size_t width = 0;
  for (int32_t sequence : sequences)
    width = std::max(width, samplers[sequence].countWords());
  width = (width + drawGranule - 1) / drawGranule * drawGranule;
  draws.resize(batch * width);
  chosen.resize(batch);
  auto getDraw = [&](int64_t row) {
    return std::span(draws).subspan(row * width, width);
  };
  for (int64_t row = 0; row < batch; ++row)
    samplers[sequences[row]].draw(getDraw(row));
  decoder.append(sequences.data(), views.data(), results,
                 {draws.data(), int64_t(width), chosen.data()});
  for (int64_t row = 0; !isOnDevice && row < batch; ++row)
    chosen[row] = chooser.choose(getDraw(row), getLogits(row));
  return chosen;
}

std::span<float> Feeder::getLogits(size_t row) {
  size_t count = outputs[0].shape[2];
  void *data = outputs[0].bytes.data();
  int64_t dtype = model.outputs[0].dtype;
  if (dtype == MOD_F32)
    return {static_cast<float *>(data) + row * count, count};
  widened.clear();
  for (uint16_t bits :
       std::span(static_cast<const uint16_t *>(data) + row * count, count))
    widened.push_back(dtype == MOD_F16
                          ? widenHalf(bits)
                          : std::bit_cast<float>(uint32_t(bits) << 16));
  return widened;
}

/// A sequence's last token is not fed, and so needs no position.
static void checkRoom(const Program &program, size_t prompt, size_t length,
                      int64_t added) {
  int64_t most = program.decoding.mostTokens;
  bool hasLimit = most < INT32_MAX - 2;
  if (hasLimit && added > 0 && added - 1 > most - int64_t(length))
    fail(MOD_INVALID_ARGUMENT, "prompt ", prompt, " with max_new_tokens of ",
         added, " would feed ", length + added - 1,
         " tokens, but the model has only ", most, " positions");
}

static void checkToken(int64_t token, int32_t sequence, int64_t length) {
  if (token < 0)
    fail(MOD_INVALID_ARGUMENT, "the logits of sequence ", sequence, " after ",
         length, " tokens ",
         token == Draw::undefined ? "hold NaN" : "are all -inf",
         "; check the model's weights, or compile with a wider --precision");
}

static std::vector<Sampler> makeSamplers(const Program &program,
                                         const Request &request,
                                         int64_t vocabulary) {
  const mod_sampling &sampling = request.sampling;
  if (sampling.max_new_tokens < 0)
    fail(MOD_INVALID_ARGUMENT, "expected max_new_tokens of 0 or more, got ",
         sampling.max_new_tokens);
  std::vector<Sampler> samplers;
  for (std::span<const int64_t> prompt : request.prompts) {
    if (prompt.empty() || !prompt.data())
      fail(MOD_INVALID_ARGUMENT, "prompt ", samplers.size(), " is empty");
    checkRoom(program, samplers.size(), prompt.size(), sampling.max_new_tokens);
    samplers.emplace_back(sampling, request.filters,
                          sampling.seed + samplers.size(), vocabulary);
    for (int64_t token : prompt)
      samplers.back().note(token);
  }
  return samplers;
}

void mod::runtime::generate(Decoder &decoder, const Request &request,
                            const std::function<bool(int32_t, int64_t)> &take) {
  const mod_sampling &sampling = request.sampling;
  Feeder feeder(decoder, request.controls);
  std::vector<Sampler> samplers =
      makeSamplers(decoder.getProgram(), request, feeder.getVocabulary());
  if (request.resets)
    decoder.reset();
  if (sampling.max_new_tokens == 0)
    return;

  // The sequences to feed, and their tokens; and the same for the step after.
  std::vector<int32_t> fed, live;
  std::vector<int64_t> tokens, next;
  std::span stops(sampling.stop_tokens, sampling.stop_count);
  auto feed = [&] {
    std::span<const int64_t> chosen = feeder.feed(fed, tokens, samplers);
    for (size_t row = 0; row < fed.size(); ++row) {
      checkToken(chosen[row], fed[row], decoder.getLength(fed[row]));
      samplers[fed[row]].note(chosen[row]);
      if (take(fed[row], chosen[row]) &&
          !std::ranges::count(stops, chosen[row])) {
        live.push_back(fed[row]);
        next.push_back(chosen[row]);
      }
    }
    fed.clear();
    tokens.clear();
  };
  for (int32_t sequence = 0; sequence < std::ssize(samplers); ++sequence) {
    // The last token is fed even if it is there, as its logits are needed.
    std::span<const int64_t> prompt = request.prompts[sequence];
    prompt = prompt.subspan(decoder.keepShared(
        sequence, feeder.getTokensInput(), prompt.first(prompt.size() - 1)));
    if (!fed.empty() && (prompt.size() != tokens.size() / fed.size() ||
                         tokens.size() + prompt.size() > mostGroupedTokens))
      feed();
    fed.push_back(sequence);
    tokens.insert(tokens.end(), prompt.begin(), prompt.end());
  }
  for (int64_t made = 0; made < sampling.max_new_tokens && !fed.empty();
       ++made) {
    feed();
    fed.swap(live);
    tokens.swap(next);
  }
}
