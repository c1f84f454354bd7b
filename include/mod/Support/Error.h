//===- Error.h - Reporting bad input ----------------------------*- C++ -*-===//
//
// Bad input is found deep inside shape arithmetic and file readers, so it is
// thrown. Verifiers, passes and tools catch it, and make it a diagnostic.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_SUPPORT_ERROR_H
#define MOD_SUPPORT_ERROR_H

#include "mlir/IR/Diagnostics.h"
#include "llvm/Support/raw_ostream.h"

#include <stdexcept>
#include <string>

namespace mod {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Prints `parts` one after the other.
template <typename... Parts>
std::string toText(const Parts &...parts) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  (stream << ... << parts);
  return text;
}

template <typename... Parts>
[[noreturn]] void fail(const Parts &...parts) {
  throw Error(toText(parts...));
}

template <typename... Parts>
void require(bool condition, const Parts &...parts) {
  if (!condition)
    fail(parts...);
}

/// Runs `action`, and turns an Error into a diagnostic at `loc`.
template <typename Action>
mlir::LogicalResult diagnose(mlir::Location loc, Action &&action) {
  try {
    action();
    return mlir::success();
  } catch (const Error &error) {
    return mlir::emitError(loc, error.what());
  }
}

} // namespace mod

#endif // MOD_SUPPORT_ERROR_H
