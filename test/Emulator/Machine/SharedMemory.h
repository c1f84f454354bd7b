// A block's shared memory, with a happens-before race detector.

#ifndef MOD_EMULATOR_MACHINE_SHAREDMEMORY_H
#define MOD_EMULATOR_MACHINE_SHAREDMEMORY_H

#include "Machine/Access.h"
#include "Ptx/Kernel.h"

namespace emu {

/// Time advances at every synchronisation. An access is ordered after an
/// earlier one if the same thread made both, or a barrier that both threads
/// took part in lies between them. The order in which warps happen to run
/// therefore never hides a race.
class SharedMemory {
public:
  /// For each warp, the time before which its accesses are known.
  using Horizon = std::array<uint32_t, 32>;

  SharedMemory(uint32_t size, uint32_t granule, unsigned warps);

  /// Makes every byte uninitialised.
  void beginBlock();
  void syncBlock();
  void syncLanes(unsigned warp, LaneMask lanes);
  /// The two halves of a barrier that only some warps take part in.
  void arrive(unsigned warp, Horizon &barrier);
  void depart(unsigned warp, const Horizon &barrier);

  /// Each of these checks and records an access.
  const uint8_t *read(const Access &access);
  void write(const Access &access, const uint8_t *value);
  uint8_t *update(const Access &access);

  /// Between these two, the destination of an asynchronous copy is poisoned:
  /// any access to it is a fault. The copy counts as a write at both ends.
  void beginCopy(const Access &access, const uint8_t *value);
  void completeCopy(const Access &access);

private:
  /// Threads that accessed a granule: every listed lane of every listed warp.
  struct Accessors {
    uint32_t time = 0, warps = 0;
    LaneMask lanes = 0;
    uint32_t line = 0;
  };
  struct Granule {
    Accessors writers, readers;
    uint16_t copiesInFlight = 0;
    bool writtenAtomically = false;
  };
  struct WarpClock {
    Horizon others = {};
    /// The last time that all lanes, and that each two lanes, synchronised.
    uint32_t whole = 0;
    std::array<std::array<uint32_t, warpSize>, warpSize> pairs = {};
  };

  uint32_t offsetOf(const Access &access) const;
  /// A thread among `earlier` that is not ordered before `access`, or -1.
  int findRival(const Accessors &earlier, const Access &access) const;
  void checkOrder(const Accessors &earlier, const Access &access,
                  const char *verb) const;
  void checkReadable(const Granule &granule, const Access &access) const;
  void join(Accessors &accessors, const Access &access) const;
  void store(const Access &access, const uint8_t *value, bool asynchronous);

  std::vector<uint8_t> bytes;
  unsigned shift;
  std::vector<Granule> granules;
  std::vector<WarpClock> clocks;
  uint32_t now = 0, blockStart = 0, lastBarrier = 0;
};

} // namespace emu

#endif // MOD_EMULATOR_MACHINE_SHAREDMEMORY_H
