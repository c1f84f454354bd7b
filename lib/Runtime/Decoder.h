//===- Decoder.h - Sequences and their caches -------------------*- C++ -*-===//
//
// Each cache of each sequence is an allocation of its own, which follows the
// tokens that it holds. Only keys and values stay on the device: the host keeps
// the inputs' history and the routers' choices, and passes them to every run.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_RUNTIME_DECODER_H
#define MOD_LIB_RUNTIME_DECODER_H

#include "Source.h"

#include <algorithm>
#include <map>

namespace mod::runtime {

/// For a device that samples: a row of `width` for each sequence, as `Draw` has
/// it, and where their next tokens go.
struct Draws {
  double *rows = nullptr;
  int64_t width = Draw::words;
  int64_t *chosen = nullptr;
};

class Decoder {
public:
  explicit Decoder(Session &session)
      : session(session), program(session.program) {}

  /// With `draws`, the outputs must be those of one token.
  void append(const int32_t *numbers, const mod_tensor *inputs,
              const mod_tensor *outputs, const Draws &draws = {});
  void setSource(int32_t number, const mod_tensor *inputs);
  void rewind(int32_t number, int64_t length);
  /// Cuts a sequence back to what it would hold had it been fed the first of
  /// `tokens`, as its `input`, and nothing else. Returns how many that is.
  int64_t keepShared(int32_t number, size_t input,
                     std::span<const int64_t> tokens);
  void reset() { sequences.clear(); }

  int64_t getLength(int32_t number) const;
  size_t getCacheBytes() const;
  std::span<const int64_t> getTaken(int32_t number, size_t router) const;
  /// The entry with the model's own ports. Throws if the library does not
  /// decode.
  const Entry &getModel() const;
  /// Whether one of the model's inputs may be left out.
  bool canMake(size_t input) const;
  bool isSource(size_t input) const {
    return std::ranges::count(program.decoding.sources, input);
  }
  const Program &getProgram() const { return program; }
  std::unique_ptr<Storage> allocate(size_t bytes) {
    return session.executor->allocate(bytes, 0, 0);
  }

private:
  struct Cache {
    std::unique_ptr<Storage> storage;
    /// In tokens.
    int64_t capacity = 0;
    /// The tokens that a window has left behind, and that are gone.
    int64_t dropped = 0;
  };
  struct Sequence {
    int64_t length = 0;
    /// By input, by router and by cache.
    std::vector<std::vector<char>> history;
    std::vector<std::vector<int64_t>> taken;
    std::vector<Cache> caches;
    std::unique_ptr<Source> source;
  };
  /// An input or an output that the runtime supplies.
  struct Port {
    std::vector<int64_t> shape, words;
  };

  const Entry &getPrefill() const { return program.entries.end()[-2]; }
  const Tensor &getOwnInput(size_t number) const {
    // The places and the memory of a source's caches come first.
    return getPrefill()
        .inputs[getModel().inputs.size() +
                (program.decoding.sources.empty() ? 0 : 2) + number];
  }
  bool hasHistory(size_t input) const;
  size_t getRowBytes(size_t cache) const;
  int64_t countRows(const Sequence &sequence, size_t cache) const;
  void resize(Sequence &sequence, size_t cache, int64_t capacity,
              int64_t dropped = 0);
  void trim(Sequence &sequence);
  /// The fewest tokens, other than none, that its windows can go back to.
  int64_t findShortest(const Sequence &sequence) const;
  void cut(Sequence &sequence, int64_t length);
  Sequence &findSequence(int32_t number);

  mod_tensor makePort(int64_t dtype, std::span<const int64_t> shape);
  mod_tensor makePort(int64_t dtype, std::initializer_list<int64_t> shape) {
    return makePort(dtype, std::span(shape));
  }
  mod_tensor makeInput(size_t input, const mod_tensor *inputs, int64_t tokens);
  mod_tensor joinHistory(size_t input, const mod_tensor &fresh, int64_t total);
  mod_tensor joinSources(size_t input);
  void addModelInputs(const mod_tensor *inputs, int64_t tokens, int64_t total);

  /// Returns how many tokens each sequence gets.
  int64_t findBatch(const int32_t *numbers, const mod_tensor *inputs);
  void addSourcePlaces();
  void addState(int64_t tokens, int64_t wanted, int64_t total);
  void commit(int64_t tokens, const int64_t *routes);
  void appendEach(const int32_t *numbers, const mod_tensor *inputs,
                  const mod_tensor *outputs, const Draws &draws);
  void run(const int32_t *numbers, const mod_tensor *inputs,
           const mod_tensor *outputs, const Draws &draws, int64_t tokens);

  Session &session;
  const Program &program;
  std::map<int32_t, Sequence> sequences;

  // These are members so that a step seldom allocates.
  std::vector<Sequence *> batch;
  std::vector<Port> ports;
  std::vector<int64_t> extents;
  size_t portsInUse = 0;
  std::vector<mod_tensor> allInputs, allOutputs;
};

} // namespace mod::runtime

#endif // MOD_LIB_RUNTIME_DECODER_H
