// A block's shared memory, with a happens-before race detector.

#ifndef MOD_EMULATOR_MACHINE_SHAREDMEMORY_H
#define MOD_EMULATOR_MACHINE_SHAREDMEMORY_H

#include "Machine/Ordering.h"

#include <span>

namespace emu {

/// The async proxy reads and writes whole chunks of this many bytes.
constexpr unsigned chunkBytes = 16;

/// Where a swizzle of `span` bytes puts an address: the number of its 128-byte
/// line is xored into that of its chunk. A span of one chunk changes nothing.
inline uint64_t swizzled(uint64_t address, unsigned span) {
  return address ^ (address >> 3 & (span - chunkBytes));
}

class SharedMemory {
public:
  SharedMemory(uint32_t size, const Kernel &kernel, const Ordering &order);

  /// Each of these checks and records an access.
  const uint8_t *read(const Access &access);
  void write(const Access &access, const uint8_t *value);
  uint8_t *update(const Access &access);

  /// Between these two, the destination of a `cp.async` is poisoned: any access
  /// to it is a fault. The copy counts as a write at both ends.
  void beginCopy(const Access &access, const uint8_t *value);
  void completeCopy(const Access &access, uint32_t stampTime);
  /// Also lifts the poison for the threads that learn of `stamp`.
  void stampCopy(const Access &access, const Stamp &stamp);

  /// Accesses to a chunk through the async proxy. A thread may not overwrite
  /// the chunk, nor read a written one, until it learns of `stamp`.
  const uint8_t *readAsync(const Access &access, const Stamp &stamp);
  void writeAsync(const Access &access, const uint8_t *value,
                  const Stamp &stamp);

private:
  /// Threads that accessed a granule: every listed lane of every listed warp.
  struct Accessors {
    uint32_t time = 0, warps = 0;
    LaneMask lanes = 0;
    uint32_t line = 0;
    /// Earlier accessors, as an index into `history`, or zero.
    uint32_t older = 0;
  };
  enum class Writer : uint8_t { Store, Atomic, Copy, BulkLoad };
  struct Granule {
    Accessors writers, readers;
    uint16_t copiesInFlight = 0;
    Writer writer = Writer::Store;
    /// Its entry in `stamps` names the last write.
    bool stamped = false;
  };

  uint32_t offsetOf(const Access &access) const;
  std::span<Granule> granulesAt(uint32_t offset, const Access &access) {
    return {&granules[offset >> shift], access.bytes >> shift};
  }
  size_t indexOf(const Granule &granule) const {
    return &granule - granules.data();
  }
  const Stamp &stampOf(const Granule &granule) const {
    return stamps[indexOf(granule)];
  }
  bool hasLanded(const Granule &granule, const Access &access) const;
  [[noreturn]] void refuseInFlight(const Granule &granule,
                                   const Access &access) const;
  void checkOrder(const Accessors &latest, const Access &access,
                  const char *verb) const;
  void checkReadable(const Granule &granule, const Access &access) const;
  void checkFenced(const Granule &granule, const Access &access) const;
  void checkAsyncReaders(uint32_t offset, const Access &access) const;
  void forgetLandedCopy(Granule &granule, const Access &access) const;
  void archive(Accessors &latest);
  void join(Accessors &accessors, const Access &access);
  void store(const Access &access, const uint8_t *value, Writer writer);

  const Ordering &order;
  std::vector<uint8_t> bytes;
  unsigned shift;
  std::vector<Granule> granules;
  /// Holds nothing from before the block-wide barrier at `historyStart`.
  std::vector<Accessors> history;
  uint32_t historyStart = 0;
  /// For a granule whose writers are atomics, the writers before them, which
  /// every further atomic must follow too. Empty until the first atomic.
  std::vector<Accessors> beforeAtomics;

  /// Whether the accesses of different warps are kept apart. Block-wide
  /// barriers do not need that, nor the tables below, and run faster without.
  bool exact;
  std::vector<Stamp> stamps;
  /// For each chunk, the last read from each queue.
  std::vector<std::vector<Stamp>> asyncReaders;
};

} // namespace emu

#endif // MOD_EMULATOR_MACHINE_SHAREDMEMORY_H
