//===- Failure.h - Errors inside the runtime --------------------*- C++ -*-===//

#ifndef MOD_LIB_RUNTIME_FAILURE_H
#define MOD_LIB_RUNTIME_FAILURE_H

#include "mod/Runtime/mod_runtime.h"

#include <array>
#include <cstdio>
#include <string>

namespace mod::runtime {

/// Thrown inside the runtime; the C API turns it into a status.
struct Failure {
  mod_status status;
  std::string message;
};

/// Streams would bring the C++ library's locales into every compiled library.
template <typename Part>
void append(std::string &text, const Part &part) {
  if constexpr (std::is_enum_v<Part>) {
    append(text, int(part));
  } else if constexpr (std::is_integral_v<Part> &&
                       !std::is_same_v<Part, char>) {
    text += std::to_string(part);
  } else if constexpr (std::is_floating_point_v<Part>) {
    std::array<char, 32> digits{};
    std::snprintf(digits.data(), digits.size(), "%g", double(part));
    text += digits.data();
  } else {
    text += part;
  }
}

template <typename... Parts>
[[noreturn]] void fail(mod_status status, const Parts &...parts) {
  Failure failure{status, {}};
  (append(failure.message, parts), ...);
  throw std::move(failure);
}

} // namespace mod::runtime

#endif // MOD_LIB_RUNTIME_FAILURE_H
