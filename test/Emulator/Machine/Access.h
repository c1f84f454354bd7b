// One thread's access to memory, as the checkers see it.

#ifndef MOD_EMULATOR_MACHINE_ACCESS_H
#define MOD_EMULATOR_MACHINE_ACCESS_H

#include "Error.h"

namespace emu {

class Horizon;

struct Access {
  enum Kind : uint8_t { Read, Write, Update };

  Kind kind = Read;
  /// Atomic accesses do not conflict with each other.
  bool atomic = false;
  /// From ld.global.nc, whose cache does not see the launch's own writes.
  bool nonCoherent = false;
  /// The bytes of a read whose values matter, one bit each.
  uint16_t usedBytes = 0xFFFF;
  /// At most 16, and within one aligned group of 16.
  unsigned bytes = 0;
  unsigned warp = 0, lane = 0;
  uint32_t line = 0;
  uint64_t address = 0;
  /// For the async proxy, what the threads that issued the access knew.
  const Horizon *issuers = nullptr;

  /// Reports, for example, "misaligned global read of 4 bytes at 0x2".
  [[noreturn, gnu::cold]] void refuse(CUresult code, std::string_view what,
                                      std::string_view space,
                                      std::string_view detail = "") const {
    constexpr std::string_view verbs[] = {"read", "write", "atomic update"};
    fault(code, lane, what, " ", space, " ", verbs[kind], " of ", bytes,
          " bytes at ", Hex{address}, detail.empty() ? "" : ": ", detail);
  }
};

} // namespace emu

#endif // MOD_EMULATOR_MACHINE_ACCESS_H
