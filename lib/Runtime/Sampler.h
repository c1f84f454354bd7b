//===- Sampler.h - Choosing a token from its logits -------------*- C++ -*-===//

#ifndef MOD_LIB_RUNTIME_SAMPLER_H
#define MOD_LIB_RUNTIME_SAMPLER_H

#include "mod/Runtime/Program.h"
#include "mod/Runtime/mod_runtime.h"

#include <random>
#include <span>
#include <vector>

namespace mod::runtime {

/// The draws of one sequence.
class Sampler {
public:
  /// Throws if an option is out of range.
  Sampler(const mod_sampling &options, const mod_filters &filters,
          uint64_t seed, int64_t vocabulary);

  /// Has the repetition penalty apply to `token`.
  void note(int64_t token);
  /// At least the doubles that the next draw takes.
  size_t countWords() const;
  /// Writes a Draw and its tokens.
  void draw(std::span<double> row);

private:
  const mod_sampling &options;
  const mod_filters &filters;
  int64_t vocabulary;
  std::mt19937_64 engine;
  /// In order, and each once.
  std::vector<int64_t> seen;
  bool isFirst = true;
};

/// Makes draws on the host, as `kernel.sample` does on a GPU.
class Chooser {
public:
  /// Of equal logits, the lowest token ranks first. The result may also be
  /// `Draw::undefined` or `Draw::impossible`.
  int64_t choose(std::span<const double> row, std::span<float> logits);

  struct Candidate {
    float weight;
    int32_t token;
    bool operator<(const Candidate &other) const {
      return weight != other.weight ? weight > other.weight
                                    : token < other.token;
    }
  };

private:
  /// A member, so that a step allocates nothing.
  std::vector<Candidate> candidates;
};

} // namespace mod::runtime

#endif // MOD_LIB_RUNTIME_SAMPLER_H
