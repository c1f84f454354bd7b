//===- Sampler.cpp - Choosing a token from its logits ---------------------===//

#include "Sampler.h"

#include "Failure.h"

#include <algorithm>
#include <cmath>
#include <utility>

using namespace mod::runtime;

using Candidate = Chooser::Candidate;

static_assert(sizeof(Draw) == Draw::words * sizeof(double));

Sampler::Sampler(const mod_sampling &options, const mod_filters &filters,
                 uint64_t seed, int64_t vocabulary)
    : options(options), filters(filters), vocabulary(vocabulary), engine(seed) {
  if (!(options.temperature >= 0) || std::isinf(options.temperature))
    fail(MOD_INVALID_ARGUMENT, "expected a temperature of 0 or more, got ",
         options.temperature);
  if (options.top_k < 0)
    fail(MOD_INVALID_ARGUMENT, "expected a top_k of 0 or more, got ",
         options.top_k);
  if (!(0 <= options.top_p && options.top_p <= 1))
    fail(MOD_INVALID_ARGUMENT, "expected a top_p from 0 to 1, got ",
         options.top_p);
  if (!(0 <= filters.min_p && filters.min_p <= 1))
    fail(MOD_INVALID_ARGUMENT, "expected a min_p from 0 to 1, got ",
         filters.min_p);
  if (!(filters.repetition_penalty >= 0) ||
      std::isinf(filters.repetition_penalty))
    fail(MOD_INVALID_ARGUMENT, "expected a repetition_penalty above 0, got ",
         filters.repetition_penalty);
}

void Sampler::note(int64_t token) {
  float penalty = filters.repetition_penalty;
  if (penalty == 0 || penalty == 1 || token < 0 || token >= vocabulary)
    return;
  auto place = std::ranges::lower_bound(seen, token);
  if (place == seen.end() || *place != token)
    seen.insert(place, token);
}

size_t Sampler::countWords() const {
  return Draw::words + seen.size() + filters.suppress_count +
         filters.begin_suppress_count;
}

void Sampler::draw(std::span<double> row) {
  auto suppressed = std::ranges::copy(seen, row.begin() + Draw::words).out,
       end = suppressed;
  auto suppress = [&](const int64_t *tokens, size_t count) {
    end = std::copy_if(tokens, tokens + count, end, [&](int64_t token) {
      return 0 <= token && token < vocabulary;
    });
  };
  suppress(filters.suppress_tokens, filters.suppress_count);
  if (std::exchange(isFirst, false))
    suppress(filters.begin_suppress_tokens, filters.begin_suppress_count);
  // The standard's distributions differ from one library to the next.
  Draw draw{.width = double(row.size()),
            .temperature = options.temperature,
            .topK = double(options.top_k),
            .topP = options.top_p,
            .minP = filters.min_p,
            .number = double(engine() >> 11) * 0x1p-53,
            .penalty = filters.repetition_penalty,
            .penalizedCount = double(seen.size()),
            .suppressedCount = double(end - suppressed)};
  std::memcpy(row.data(), &draw, sizeof draw);
}

static double sumWeights(std::span<const Candidate> candidates) {
  double sum = 0;
  for (const Candidate &candidate : candidates)
    sum += candidate.weight;
  return sum;
}

/// The first candidate at which the running sum reaches `mass`, or the last.
static size_t findReaching(std::span<const Candidate> candidates, double mass) {
  size_t i = 0;
  for (double sum = candidates[0].weight;
       sum < mass && i + 1 < candidates.size();)
    sum += candidates[++i].weight;
  return i;
}

/// Keeps the fewest that make up `share`. Most of a vocabulary is too unlikely
/// to be among them even all together, and need not be sorted.
static void keepNucleus(std::vector<Candidate> &candidates, double share) {
  double total = sumWeights(candidates);
  double least = (1 - share) * total / double(candidates.size());
  std::erase_if(candidates,
                [&](const Candidate &c) { return c.weight < least; });
  std::sort(candidates.begin(), candidates.end());
  candidates.resize(findReaching(candidates, share * total) + 1);
}

int64_t Chooser::choose(std::span<const double> row, std::span<float> logits) {
  Draw draw{};
  std::memcpy(&draw, row.data(), sizeof draw);
  auto penalized = row.subspan(Draw::words, size_t(draw.penalizedCount));
  for (double token : penalized) {
    float &logit = logits[size_t(token)], penalty = float(draw.penalty);
    logit = logit < 0 ? logit * penalty : logit / penalty;
  }
  for (double token : std::span(penalized.end(), size_t(draw.suppressedCount)))
    logits[size_t(token)] = -INFINITY;

  if (std::ranges::count_if(logits, [](float x) { return std::isnan(x); }))
    return Draw::undefined;
  int64_t best = Draw::impossible;
  float largest = -INFINITY;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] > largest) {
      best = token;
      largest = logits[token];
    }
  }
  if (draw.temperature == 0 || std::isinf(largest))
    return best;

  candidates.clear();
  candidates.reserve(logits.size());
  for (int32_t token = 0; token < std::ssize(logits); ++token)
    if (float weight =
            std::exp((logits[token] - largest) / float(draw.temperature));
        weight > 0)
      candidates.push_back({weight, token});
  if (auto k = int64_t(draw.topK); k && k < std::ssize(candidates)) {
    std::partial_sort(candidates.begin(), candidates.begin() + k,
                      candidates.end());
    candidates.resize(k);
  }
  if (0 < draw.topP && draw.topP < 1)
    keepNucleus(candidates, draw.topP);
  std::erase_if(candidates,
                [&](const Candidate &c) { return c.weight < draw.minP; });
  return candidates[findReaching(candidates,
                                 draw.number * sumWeights(candidates))]
      .token;
}
