//===- Generate.h - Continuing prompts, token by token ----------*- C++ -*-===//

#ifndef MOD_LIB_RUNTIME_GENERATE_H
#define MOD_LIB_RUNTIME_GENERATE_H

#include "Decoder.h"

#include <functional>

namespace mod::runtime {

/// The elements of `port` if it is the model's controls, and else 0.
int64_t countControls(const Entry &model, const Tensor &port);

/// As mod_session_generate. `controls` may be empty. `take` returns whether its
/// sequence goes on.
void generate(Decoder &decoder,
              const std::vector<std::span<const int64_t>> &prompts,
              const mod_sampling &sampling, std::span<const float> controls,
              const std::function<bool(int32_t, int64_t)> &take);

} // namespace mod::runtime

#endif // MOD_LIB_RUNTIME_GENERATE_H
