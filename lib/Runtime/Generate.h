//===- Generate.h - Continuing prompts, token by token ----------*- C++ -*-===//

#ifndef MOD_LIB_RUNTIME_GENERATE_H
#define MOD_LIB_RUNTIME_GENERATE_H

#include "Decoder.h"

#include <functional>

namespace mod::runtime {

/// The elements of `port` if it is the model's controls, and else 0.
int64_t countControls(const Entry &model, const Tensor &port);

struct Request {
  std::vector<std::span<const int64_t>> prompts;
  mod_sampling sampling;
  mod_filters filters;
  /// It may be empty.
  std::span<const float> controls;
  bool resets;
};

/// As mod_session_generate and mod_session_continue. `take` returns whether its
/// sequence goes on.
void generate(Decoder &decoder, const Request &request,
              const std::function<bool(int32_t, int64_t)> &take);

} // namespace mod::runtime

#endif // MOD_LIB_RUNTIME_GENERATE_H
