// Makes a handler from a function of one thread's operands.

#ifndef MOD_EMULATOR_OPS_LANEWISE_H
#define MOD_EMULATOR_OPS_LANEWISE_H

#include "Machine/Block.h"

namespace emu {

template <typename Function, size_t... Source>
void runLanewise(Warp &warp, const Instruction &in, LaneMask lanes) {
  const Modes modes = in.modes;
  const Bits *sources[] = {warp[in.rows[Source + 1]].data()...};
  Row result;
  // Inactive lanes are computed too, so that the loop vectorises.
  for (unsigned lane = 0; lane < warpSize; ++lane)
    result[lane] = Function()(modes, sources[Source][lane]...);
  warp.write(in.rows[0], result, lanes);
}

/// `Function` is a lambda without captures, from the `Modes` and one to four
/// sources to the result. It must accept any bits.
template <typename Function>
Handler lanewise(Function) {
  if constexpr (std::is_invocable_v<Function, Modes, Bits>)
    return runLanewise<Function, 0>;
  else if constexpr (std::is_invocable_v<Function, Modes, Bits, Bits>)
    return runLanewise<Function, 0, 1>;
  else if constexpr (std::is_invocable_v<Function, Modes, Bits, Bits, Bits>)
    return runLanewise<Function, 0, 1, 2>;
  else
    return runLanewise<Function, 0, 1, 2, 3>;
}

} // namespace emu

#endif // MOD_EMULATOR_OPS_LANEWISE_H
