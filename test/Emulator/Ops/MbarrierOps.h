// How an instruction finds the mbarrier that it names.

#ifndef MOD_EMULATOR_OPS_MBARRIEROPS_H
#define MOD_EMULATOR_OPS_MBARRIEROPS_H

#include "Machine/Request.h"

namespace emu {

/// Faults unless a live mbarrier is at the lane's shared address, and its
/// initialisation is ordered before this use.
Mbarrier &findMbarrier(Warp &warp, const Instruction &in,
                       const Address &address, unsigned lane);

} // namespace emu

#endif // MOD_EMULATOR_OPS_MBARRIEROPS_H
