//===- Instructions.h - What this processor can run -------------*- C++ -*-===//

#ifndef MOD_LIB_RUNTIME_INSTRUCTIONS_H
#define MOD_LIB_RUNTIME_INSTRUCTIONS_H

#include <string>
#include <vector>

namespace mod::runtime {

/// The sets that a variant may need, and that both the processor and the
/// operating system support. MOD_CPU leaves out those past avx2 or avx512.
std::vector<std::string> findInstructions();

} // namespace mod::runtime

#endif // MOD_LIB_RUNTIME_INSTRUCTIONS_H
