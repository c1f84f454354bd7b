// Finds a missing wgmma.fence or wgmma.wait_group from the use of registers.

#include "Machine/Products.h"

using namespace emu;

void Products::beginBlock(size_t rowCount) {
  registers.assign(rowCount, {});
  fences = 0;
  groups = {};
}

void Products::refuse(RowId row, unsigned lane) const {
  const Register &held = registers[row];
  fault(CUDA_ERROR_LAUNCH_FAILED, lane, "premature ",
        held.accumulates ? "use of an accumulator" : "write to a fragment of A",
        ": the wgmma at PTX line ", held.line, " has not been waited for");
}

void Products::watch(const Instruction &in, unsigned lane) {
  // Compilers leave copies of accumulators for ptxas to remove, so a copy takes
  // on the state of its source instead of counting as a use.
  if (in.copiesRegister) {
    RowId to = in.rows[0], from = in.rows[1];
    if (isUnfinished(from)) {
      registers[to] = registers[from];
      return;
    }
    if (isHeld(to))
      refuse(to, lane);
    registers[to].fences = registers[from].fences;
    return;
  }
  if (!groups.isIdle())
    for (RowId row : in.rows)
      if (isUnfinished(row))
        refuse(row, lane);
  for (RowId row : in.written) {
    if (isHeld(row))
      refuse(row, lane);
    registers[row].fences = fences;
  }
}

void Products::issue(const Stamp &stamp, std::span<const RowId> accumulators,
                     std::span<const RowId> inputs) {
  for (bool accumulates : {true, false}) {
    for (RowId row : accumulates ? accumulators : inputs) {
      Register &state = registers[row];
      if (state.fences == fences)
        fail(CUDA_ERROR_LAUNCH_FAILED,
             "expected a wgmma.fence before the first wgmma, and after any "
             "other write to its registers");
      if (isHeld(row) && state.accumulates != accumulates)
        refuse(row, 0);
      state = {state.fences, stamp.time, stamp.line, accumulates};
    }
  }
  groups.issue(stamp);
}
