//===- Decoder.cpp - Sequences and their caches ---------------------------===//

#include "Decoder.h"

#include "Roles.h"

#include <algorithm>
#include <list>
#include <numeric>
#include <utility>

using namespace mod::runtime;

/// Sizes change only this often, so that a GPU can replay its steps in between.
static constexpr int64_t totalGranule = 64;
/// A window's cache keeps so many tokens more than a query sees, for rewinding.
static constexpr int64_t rewindable = 16;
/// The ports after the model's own inputs.
enum OwnInput : uint8_t { New, Wanted, Places, Taken, Memory };

const Entry &Decoder::getModel() const {
  if (program.decoding.caches.empty())
    fail(MOD_INVALID_ARGUMENT, "the library was compiled without --decode");
  return program.entries[0];
}

bool Decoder::hasHistory(size_t input) const {
  const std::vector<Tensor> &inputs = getPrefill().inputs;
  return inputs[input].shape.size() == 2 &&
         inputs[input].shape[1].size == getOwnInput(Taken).shape[2].size;
}

int64_t Decoder::getLength(int32_t number) const {
  auto found = sequences.find(number);
  return found == sequences.end() ? 0 : found->second.length;
}

std::span<const int64_t> Decoder::getTaken(int32_t number,
                                           size_t router) const {
  auto found = sequences.find(number);
  if (found == sequences.end() || router >= found->second.taken.size())
    return {};
  return found->second.taken[router];
}

//===----------------------------------------------------------------------===//
// Caches
//===----------------------------------------------------------------------===//

size_t Decoder::getRowBytes(size_t cache) const {
  return program.decoding.caches[cache].width *
         getElementBytes(getOwnInput(Memory).dtype);
}

int64_t Decoder::countRows(const Sequence &sequence, size_t cache) const {
  int64_t router = program.decoding.caches[cache].router;
  return router < 0 ? sequence.length - sequence.caches[cache].dropped
                    : std::ssize(sequence.taken[router]);
}

size_t Decoder::getCacheBytes() const {
  size_t bytes = 0;
  for (const auto &[number, sequence] : sequences) {
    bytes += sequence.source ? sequence.source->getCacheBytes() : 0;
    for (size_t i = 0; i < sequence.caches.size(); ++i)
      bytes += sequence.caches[i].capacity * getRowBytes(i);
  }
  return bytes;
}

/// Growing by a share of the size keeps the cost of copying constant per token.
static int64_t addRoom(int64_t rows) { return rows + rows / 4 + 4; }

/// Leaves out the first `dropped` rows.
void Decoder::resize(Sequence &sequence, size_t cache, int64_t capacity,
                     int64_t dropped) {
  Cache &own = sequence.caches[cache];
  size_t bytes = getRowBytes(cache);
  uint64_t from = own.storage ? own.storage->getAddress() + dropped * bytes : 0;
  own.storage = session.executor->allocate(
      capacity * bytes, from, (countRows(sequence, cache) - dropped) * bytes);
  own.capacity = capacity;
  own.dropped += dropped;
}

/// Gives back the room that a router, a window or a rewind has left unused. A
/// window that is full moves on rather than grow.
void Decoder::trim(Sequence &sequence) {
  for (size_t i = 0; i < sequence.caches.size(); ++i) {
    int64_t window = program.decoding.caches[i].window;
    int64_t rows = countRows(sequence, i), room = sequence.caches[i].capacity;
    int64_t kept = window ? std::min(rows, window - 1 + rewindable) : rows;
    if (room > addRoom(addRoom(kept)) || (kept < rows && rows == room))
      resize(sequence, i, addRoom(kept), rows - kept);
  }
}

int64_t Decoder::findShortest(const Sequence &sequence) const {
  int64_t shortest = 0;
  for (size_t i = 0; i < sequence.caches.size(); ++i)
    if (int64_t dropped = sequence.caches[i].dropped)
      shortest =
          std::max(shortest, dropped + program.decoding.caches[i].window - 1);
  return shortest;
}

void Decoder::cut(Sequence &sequence, int64_t length) {
  sequence.length = length;
  for (std::vector<int64_t> &positions : sequence.taken)
    positions.erase(std::ranges::lower_bound(positions, length),
                    positions.end());
  if (length == 0)
    std::ranges::generate(sequence.caches, [] { return Cache(); });
  trim(sequence);
}

void Decoder::rewind(int32_t number, int64_t length) {
  getModel();
  if (length < 0 || length > getLength(number))
    fail(MOD_INVALID_ARGUMENT, "cannot rewind sequence ", number, " to ",
         length, " tokens: it has ", getLength(number));
  if (length == 0) {
    sequences.erase(number);
    return;
  }
  Sequence &sequence = sequences.at(number);
  if (int64_t shortest = findShortest(sequence); length < shortest)
    fail(MOD_INVALID_ARGUMENT, "cannot rewind sequence ", number, " to ",
         length, " tokens: its window has moved on, and reaches back to ",
         shortest);
  cut(sequence, length);
}

Decoder::Sequence &Decoder::findSequence(int32_t number) {
  if (number < 0)
    fail(MOD_INVALID_ARGUMENT, "sequence ", number, " is negative");
  Sequence &sequence = sequences[number];
  sequence.history.resize(getModel().inputs.size());
  sequence.taken.resize(program.decoding.routers.size());
  sequence.caches.resize(program.decoding.caches.size());
  return sequence;
}

void Decoder::setSource(int32_t number, const mod_tensor *inputs) {
  getModel();
  if (program.decoding.sources.empty())
    fail(MOD_INVALID_ARGUMENT,
         "the model has no cross-attention to give a source to");
  Sequence &sequence = findSequence(number);
  InputRow given{inputs, 0, 1};
  if (sequence.source && sequence.source->equals(given, /*isPartial=*/false))
    return;
  sequence.source = std::make_unique<Source>(session, given);
  cut(sequence, 0);
}

//===----------------------------------------------------------------------===//
// A run
//===----------------------------------------------------------------------===//

int64_t Decoder::findBatch(const int32_t *numbers, const mod_tensor *inputs) {
  const std::vector<Tensor> &own = getModel().inputs;
  SizeId length = getOwnInput(New).shape[1].size;
  const mod_tensor *first = nullptr;
  for (size_t i = 0; i < own.size(); ++i) {
    if (isLeftOut(inputs[i]))
      continue;
    checkType("input", own[i], inputs[i]);
    checkData("input", own[i], inputs[i]);
    if (!hasHistory(i) &&
        (inputs[i].rank < 2 || getPrefill().inputs[i].shape[1].size != length))
      continue;
    first = first ? first : inputs + i;
    if (inputs[i].memory != MOD_HOST ||
        !std::equal(first->shape, first->shape + 2, inputs[i].shape))
      fail(MOD_INVALID_ARGUMENT, "input '", own[i].name, "': expected ",
           first->shape[0], " x ", first->shape[1],
           " new tokens in host memory");
  }
  if (!first || !first->shape[0] || !first->shape[1])
    fail(MOD_INVALID_ARGUMENT, "expected at least one new token");

  batch.clear();
  for (int32_t i = 0; i < first->shape[0]; ++i) {
    int32_t number = numbers ? numbers[i] : i;
    if (numbers && std::count(numbers, numbers + i, number))
      fail(MOD_INVALID_ARGUMENT, "sequence ", number, " is listed twice");
    Sequence &sequence = *batch.emplace_back(&findSequence(number));
    if (first->shape[1] > program.decoding.mostTokens - sequence.length)
      fail(MOD_INVALID_ARGUMENT, "sequence ", number, " would have ",
           sequence.length + first->shape[1],
           " tokens, but the model has only ", program.decoding.mostTokens,
           " positions");
  }
  return first->shape[1];
}

void Decoder::addSourcePlaces() {
  int64_t dtype = getOwnInput(Memory).dtype;
  auto *place = static_cast<int64_t *>(
      allInputs
          .emplace_back(
              makePort(MOD_I64, {std::ssize(batch),
                                 std::ssize(program.decoding.sourceCaches), 2}))
          .data);
  for (const Sequence *sequence : batch) {
    for (const Source::Cache &cache : sequence->source->caches) {
      *place++ = getCacheBase(*cache.storage, dtype);
      *place++ = cache.rows;
    }
  }
  allInputs.emplace_back(makePort(dtype, {0})).data = nullptr;
}

/// Adds the runtime's own inputs, and makes room in the caches.
void Decoder::addState(int64_t tokens, int64_t wanted, int64_t total) {
  auto add = [&](std::initializer_list<int64_t> shape) {
    return static_cast<int64_t *>(
        allInputs.emplace_back(makePort(MOD_I64, shape)).data);
  };
  int64_t count = std::ssize(batch), dtype = getOwnInput(Memory).dtype;
  int64_t *positions = add({count, tokens}), *last = add({wanted});
  int64_t *place = add({count, std::ssize(program.decoding.caches), 2});
  int64_t *taken = add({count, std::ssize(program.decoding.routers), total});
  std::iota(last, last + wanted, tokens - wanted);
  for (Sequence *sequence : batch) {
    std::iota(positions, positions + tokens, sequence->length);
    positions += tokens;
    for (const std::vector<int64_t> &earlier : sequence->taken)
      std::ranges::copy(earlier, std::exchange(taken, taken + total));
    for (size_t i = 0; i < sequence->caches.size(); ++i) {
      int64_t rows = countRows(*sequence, i);
      if (rows + tokens > sequence->caches[i].capacity)
        resize(*sequence, i, addRoom(rows + tokens));
      *place++ = getCacheBase(*sequence->caches[i].storage, dtype);
      *place++ = rows;
    }
  }
  // The memory that the bases count from is all of it.
  allInputs.emplace_back(makePort(dtype, {0})).data = nullptr;
}

/// For each sequence and router, `routes` has a count and then `tokens` rows.
void Decoder::commit(int64_t tokens, const int64_t *routes) {
  for (Sequence *sequence : batch) {
    for (std::vector<int64_t> &positions : sequence->taken) {
      for (int64_t row : std::span(routes + 1, routes[0]))
        positions.push_back(sequence->length + row);
      routes += tokens + 1;
    }
    sequence->length += tokens;
  }
  for (Sequence *sequence : batch)
    trim(*sequence);
}

/// Runs each sequence of the batch by itself.
void Decoder::appendEach(const int32_t *numbers, const mod_tensor *inputs,
                         const mod_tensor *outputs, const Draws &draws) {
  const Entry &prefill = getPrefill();
  std::vector<mod_tensor> fresh(inputs, inputs + getModel().inputs.size());
  for (int64_t input : program.decoding.sources)
    fresh[input] = {};
  SizeId batchSize = getOwnInput(New).shape[0].size;
  for (int32_t i = 0, count = std::ssize(batch); i < count; ++i) {
    std::list<std::vector<int64_t>> shapes;
    auto pick = [&](const std::vector<Tensor> &ports, const mod_tensor *all,
                    size_t size) {
      std::vector<mod_tensor> own(all, all + size);
      for (size_t j = 0; j < size; ++j) {
        if (isLeftOut(own[j]))
          continue;
        checkType("tensor", ports[j], own[j]);
        if (!own[j].rank || ports[j].shape[0].size != batchSize)
          continue;
        if (own[j].shape[0] != count)
          fail(MOD_INVALID_ARGUMENT, "'", ports[j].name, "': expected ", count,
               " sequences, got ", own[j].shape[0]);
        auto &shape =
            shapes.emplace_back(own[j].shape, own[j].shape + own[j].rank);
        shape[0] = 1;
        own[j].shape = shape.data();
        own[j].data = static_cast<char *>(own[j].data) +
                      std::accumulate(shape.begin(), shape.end(),
                                      i * getElementBytes(own[j].dtype),
                                      std::multiplies());
      }
      return own;
    };
    append(numbers ? numbers + i : &i,
           pick(prefill.inputs, fresh.data(), fresh.size()).data(),
           pick(prefill.outputs, outputs, getModel().outputs.size()).data(),
           draws.rows ? Draws{draws.rows + i * draws.width, draws.width,
                              draws.chosen + i}
                      : draws);
  }
}

static std::string listSources(const Program &program) {
  std::string names;
  for (int64_t input : program.decoding.sources)
    names += (names.empty() ? "'" : ", '") +
             program.entries[0].inputs[input].name + "'";
  return names;
}

void Decoder::append(const int32_t *numbers, const mod_tensor *inputs,
                     const mod_tensor *outputs, const Draws &draws) {
  int64_t tokens = findBatch(numbers, inputs);
  const std::vector<int64_t> &sources = program.decoding.sources;
  bool isGiven = std::ranges::any_of(
      sources, [&](int64_t i) { return !isLeftOut(inputs[i]); });
  std::vector<std::pair<Sequence *, std::unique_ptr<Source>>> replaced;
  try {
    for (int32_t i = 0; !sources.empty() && i < std::ssize(batch); ++i) {
      std::unique_ptr<Source> &own = batch[i]->source;
      InputRow given{inputs, i, std::ssize(batch)};
      if (!isGiven && !own)
        fail(MOD_INVALID_ARGUMENT, "sequence ", numbers ? numbers[i] : i,
             " has no source; give it ", listSources(program));
      if (isGiven && !(own && own->equals(given, batch[i]->length > 0)))
        replaced.emplace_back(
            batch[i],
            std::exchange(own, std::make_unique<Source>(session, given)));
    }
    run(numbers, inputs, outputs, draws, tokens);
  } catch (...) {
    for (auto &[sequence, source] : replaced)
      sequence->source = std::move(source);
    throw;
  }
}

void Decoder::run(const int32_t *numbers, const mod_tensor *inputs,
                  const mod_tensor *outputs, const Draws &draws,
                  int64_t tokens) {
  const Entry &model = getModel();
  int64_t total = 0;
  checkType("output", model.outputs[0], outputs[0]);
  int64_t wanted = outputs[0].shape[1];
  if (wanted > tokens)
    fail(MOD_INVALID_ARGUMENT, "output '", model.outputs[0].name,
         "': expected at most ", tokens, " tokens, got ", wanted);
  for (const Sequence *sequence : batch)
    total = std::max(total, sequence->length + tokens);
  auto differs = [&](const Sequence *s) {
    auto shape = &Source::Input::shape;
    return s->length + tokens < total ||
           (s->source &&
            !std::ranges::equal(s->source->inputs, batch[0]->source->inputs, {},
                                shape, shape));
  };
  if (!program.decoding.readsLength)
    total = std::min((total + totalGranule - 1) / totalGranule * totalGranule,
                     program.decoding.mostTokens);
  else if (std::ranges::any_of(batch, differs))
    return appendEach(numbers, inputs, outputs, draws);

  portsInUse = 0;
  allInputs.clear();
  addModelInputs(inputs, tokens, total);
  if (!program.decoding.sources.empty())
    addSourcePlaces();
  addState(tokens, wanted, total);
  allOutputs.assign(outputs, outputs + model.outputs.size());
  int64_t routers = std::ssize(program.decoding.routers);
  mod_tensor routes =
      makePort(MOD_I64, {std::ssize(batch), routers * (tokens + 1)});
  if (routers)
    allOutputs.push_back(routes);
  if (program.decoding.samples) {
    int64_t count = draws.rows ? std::ssize(batch) : 0;
    allInputs.emplace_back(makePort(MOD_F64, {count, draws.width})).data =
        draws.rows;
    allOutputs.emplace_back(makePort(MOD_I64, {count})).data = draws.chosen;
  }
  session.run(tokens == 1 ? program.entries.back() : getPrefill(),
              allInputs.data(), allOutputs.data());
  commit(tokens, static_cast<const int64_t *>(routes.data));
}
