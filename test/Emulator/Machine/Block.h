// The state of a running thread block, as instruction handlers see it.

#ifndef MOD_EMULATOR_MACHINE_BLOCK_H
#define MOD_EMULATOR_MACHINE_BLOCK_H

#include "Machine/Counters.h"
#include "Machine/GlobalMemory.h"
#include "Machine/SharedMemory.h"

namespace emu {

struct Launch {
  const Kernel *kernel;
  Dim3 grid, block;
  uint32_t dynamicSharedBytes;
  std::vector<uint8_t> parameters;
  /// The warp instructions after which a block is taken to hang.
  uint64_t stepLimit;
};

/// Runs the blocks one after another. A fault throws an `Error` that names the
/// kernel, the PTX line, the block and the thread.
void execute(const Launch &launch, GlobalMemory &global,
             KernelCounters &counters);

class Block;

struct Warp {
  /// Lanes at the same instruction.
  struct Path {
    uint32_t pc = 0;
    LaneMask lanes = 0;
    /// At a `.sync` instruction that other lanes have yet to reach.
    bool stalled = false;
  };
  /// One thread's `cp.async` operations that no wait has covered yet.
  struct CopyQueue {
    struct Copy {
      uint32_t address, bytes, group, line;
    };
    std::vector<Copy> copies;
    uint32_t openGroup = 0;
  };

  Row &operator[](RowId row) { return rows[row]; }

  void write(RowId row, const Row &values, LaneMask lanes) {
    if (lanes == allLanes)
      rows[row] = values;
    else
      forEachLane(lanes,
                  [&](unsigned lane) { rows[row][lane] = values[lane]; });
  }

  /// The lanes in which the predicate holds.
  LaneMask ballot(RowId row) const {
    Bits mask = 0;
    for (unsigned lane = 0; lane < warpSize; ++lane)
      mask |= (rows[row][lane] & 1) << lane;
    return mask;
  }

  Block *block = nullptr;
  unsigned index = 0;
  std::vector<Row> rows;
  /// The lanes that the block has, and those among them that have not exited.
  LaneMask present = 0, live = 0;
  Path path;
  /// The paths that wait while `path` runs.
  std::vector<Path> parked;
  /// The barrier instruction at which the warp waits, or null.
  const Instruction *barrier = nullptr;
  std::array<CopyQueue, warpSize> copyQueues;
};

struct Barrier {
  /// What one warp brings to a barrier.
  struct Arrival {
    Bits id;
    /// Zero for the whole block.
    Bits threads;
    bool waits;
    /// For `bar.red`, the lanes whose predicate holds.
    LaneMask votes;
    /// For `bar.red`, called in each warp once all have arrived.
    void (*deliver)(Warp &, const Instruction &, unsigned votes,
                    unsigned threads);
  };

  const Instruction *first = nullptr;
  Bits threads = 0;
  unsigned warps = 0, voters = 0, votes = 0;
  uint32_t waiting = 0;
  SharedMemory::Horizon horizon = {};
};

/// One object runs every block of a launch in turn.
class Block {
public:
  Block(const Launch &launch, GlobalMemory &global, KernelCounters &counters);

  void run(const Dim3 &index);
  void arrive(Warp &warp, const Instruction &in,
              const Barrier::Arrival &arrival);
  /// Checks and records an access to a thread's local memory.
  uint8_t *accessLocal(const Access &access);

  const Launch &launch;
  GlobalMemory &global;
  KernelCounters &counters;
  SharedMemory shared;

private:
  void start(Warp &warp);
  void runWarp(Warp &warp);
  [[noreturn]] void report(const Error &error, const Warp &warp,
                           const Instruction &in) const;
  Bits specialValue(SpecialRegister which, unsigned thread) const;

  Dim3 blockIndex = {};
  uint64_t steps = 0;
  std::vector<Warp> warps;
  std::array<Barrier, 16> barriers;
  std::vector<uint8_t> local;
  std::vector<bool> localDefined;
};

} // namespace emu

#endif // MOD_EMULATOR_MACHINE_BLOCK_H
