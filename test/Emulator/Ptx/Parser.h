// Turns PTX text into kernels.

#ifndef MOD_EMULATOR_PTX_PARSER_H
#define MOD_EMULATOR_PTX_PARSER_H

#include "Ptx/Kernel.h"

#include <functional>

namespace emu {

/// Places a `.global` or `.const` variable in device memory, given its initial
/// bytes, and returns its address.
using PlaceVariable = std::function<uint64_t(const std::vector<uint8_t> &)>;

/// Throws an `Error` that names the line for anything not understood.
/// `capability` is the device's, such as 80.
std::vector<Kernel> parseModule(std::string_view text, unsigned capability,
                                const PlaceVariable &place);

} // namespace emu

#endif // MOD_EMULATOR_PTX_PARSER_H
