//===- Refusal.h - Why a block cannot be routed -----------------*- C++ -*-===//
//
// A refusal is bad input only to a pass that was told to route the block.
// Others ask and carry on, so it is returned rather than thrown.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_REFUSAL_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_REFUSAL_H

#include "mod/Support/Error.h"
#include "llvm/Support/Error.h"

namespace mod {

template <typename... Parts>
llvm::Error refuse(const Parts &...parts) {
  return llvm::createStringError(toText(parts...));
}

inline void orFail(llvm::Error refusal) {
  if (refusal)
    fail(llvm::toString(std::move(refusal)));
}

template <typename T>
T orFail(llvm::Expected<T> result) {
  orFail(result.takeError());
  return std::move(*result);
}

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_REFUSAL_H
