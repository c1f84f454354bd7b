//===- Failure.h - Errors inside the runtime --------------------*- C++ -*-===//

#ifndef MOD_LIB_RUNTIME_FAILURE_H
#define MOD_LIB_RUNTIME_FAILURE_H

#include "mod/Runtime/mod_runtime.h"

#include <sstream>
#include <string>

namespace mod::runtime {

/// Thrown inside the runtime; the C API turns it into a status.
struct Failure {
  mod_status status;
  std::string message;
};

template <typename... Parts>
[[noreturn]] void fail(mod_status status, const Parts &...parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  throw Failure{status, stream.str()};
}

} // namespace mod::runtime

#endif // MOD_LIB_RUNTIME_FAILURE_H
