// How a refusal or a fault travels to the driver call that reports it.

#ifndef MOD_EMULATOR_ERROR_H
#define MOD_EMULATOR_ERROR_H

#include "DriverApi.h"

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>
#include <type_traits>

namespace emu {

struct Error {
  CUresult code;
  /// Printed on standard error unless empty.
  std::string message;
  /// The lane at fault, when an instruction raised the error.
  unsigned lane = 0;
};

/// Marks a number to be printed in hexadecimal.
struct Hex {
  uint64_t value;
};

inline void append(std::string &text, std::string_view part) { text += part; }

inline void append(std::string &text, Hex part) {
  char digits[20];
  std::snprintf(digits, sizeof digits, "0x%llx",
                static_cast<unsigned long long>(part.value));
  text += digits;
}

template <typename T>
  requires std::is_integral_v<T>
void append(std::string &text, T part) {
  text += std::to_string(part);
}

template <typename... Parts>
std::string concat(const Parts &...parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(CUresult code,
                                                 const Parts &...parts) {
  throw Error{code, concat(parts...)};
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fault(CUresult code, unsigned lane,
                                                  const Parts &...parts) {
  throw Error{code, concat(parts...), lane};
}

} // namespace emu

#endif // MOD_EMULATOR_ERROR_H
