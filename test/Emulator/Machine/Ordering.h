// Which accesses to shared memory each thread of a block is ordered after.

#ifndef MOD_EMULATOR_MACHINE_ORDERING_H
#define MOD_EMULATOR_MACHINE_ORDERING_H

#include "Machine/Access.h"
#include "Ptx/Kernel.h"

#include <map>

namespace emu {

/// A vector clock: for each slot, the time before which its events are known.
/// There is a slot for each thread's accesses, one for those of them that a
/// proxy fence has followed, and one for each queue of asynchronous operations.
class Horizon {
public:
  uint32_t operator[](uint32_t slot) const {
    return slot < times.size() ? times[slot] : 0;
  }
  void raise(uint32_t slot, uint32_t time);
  /// Adds what `other` knows.
  void merge(const Horizon &other);
  /// Keeps only what `other` knows too.
  void intersect(const Horizon &other);

private:
  std::vector<uint32_t> times;
};

/// Names an asynchronous operation. It takes effect when it is issued, but a
/// thread counts it as finished only once a wait has brought it the news.
struct Stamp {
  enum Kind : uint8_t { Copy, BulkLoad, BulkStore, Product };

  /// For example, "the wgmma at PTX line 3".
  std::string describe() const;

  uint32_t slot = 0, time = 0, line = 0;
  Kind kind = Copy;
};

/// A queue of operations that are committed and waited for in groups.
class Groups {
public:
  void issue(const Stamp &stamp) { newest = stamp; }
  void commit() { committed.push_back(newest); }
  /// Finishes all but the last `spared` committed groups.
  void wait(uint64_t spared);
  bool isIdle() const { return newest.time == finished.time; }

  /// The last operation to be issued, and the last to finish.
  Stamp newest, finished;

private:
  std::vector<Stamp> committed;
};

/// Time advances at every synchronisation. An access is ordered after an
/// earlier one if the same thread made both, or a chain of barriers leads from
/// one to the other. The order in which warps happen to run therefore never
/// hides a race.
class Ordering {
public:
  explicit Ordering(unsigned warps)
      : threads(warps * warpSize), clocks(warps) {}

  void beginBlock();
  void syncBlock();
  void syncLanes(unsigned warp, LaneMask lanes);
  /// The two halves of a barrier that only some threads take part in.
  void release(unsigned warp, LaneMask lanes, Horizon &barrier);
  void acquire(unsigned warp, LaneMask lanes, const Horizon &barrier);
  /// Shows the async proxy the writes that the lanes are ordered after.
  void fenceProxy(unsigned warp, LaneMask lanes);

  /// Operations of one kind and one owner finish in order.
  Stamp issue(Stamp::Kind kind, uint32_t owner, uint32_t line);
  /// The lanes have waited for the operation.
  void finish(unsigned warp, LaneMask lanes, const Stamp &stamp);

  /// Whether the access follows what happened in `slot` at `time`.
  bool follows(const Access &access, uint32_t slot, uint32_t time) const;
  uint32_t fencedSlot(unsigned thread) const { return threads + thread; }
  /// The last time that all lanes of the warp synchronised.
  uint32_t lastWarpBarrier(unsigned warp) const { return clocks[warp].whole; }

  uint32_t now = 0, blockStart = 0, lastBarrier = 0;

private:
  /// For each lane of a warp, the time before which its accesses are known.
  using LaneTimes = std::array<uint32_t, warpSize>;

  struct WarpClock {
    /// What every lane knows, and what only `someLanes` do.
    Horizon all, some;
    LaneMask someLanes = 0;
    /// The last time that all lanes synchronised.
    uint32_t whole = 0;
    /// What each lane has learnt from barriers with only some of the others.
    std::array<LaneTimes, warpSize> byLane = {};
  };

  /// What the lanes know of their own warp, between them.
  LaneTimes knownTo(const WarpClock &clock, LaneMask lanes) const;
  Horizon &knowledgeOf(unsigned warp, LaneMask lanes);

  unsigned threads;
  std::vector<WarpClock> clocks;
  std::map<std::pair<Stamp::Kind, uint32_t>, uint32_t> queueSlots;
};

} // namespace emu

#endif // MOD_EMULATOR_MACHINE_ORDERING_H
