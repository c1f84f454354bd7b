// What the emulator counts, and the models of coalescing and of banks.
//
// The file is rewritten at each host synchronisation, when the context is
// released, and at exit. Totals are per process, until the context is reset.

#ifndef MOD_EMULATOR_MACHINE_COUNTERS_H
#define MOD_EMULATOR_MACHINE_COUNTERS_H

#include "Ptx/Kernel.h"

#include <map>

namespace emu {

/// Sectors are the distinct 32 bytes in each warp's request, with no cache. So
/// bytesUsed / (32 * sectors) of what is requested is used. Atomics count as
/// stores, and a bulk copy is one request.
struct GlobalTraffic {
  uint64_t sectors = 0, bytesUsed = 0;

  /// Counts one warp's request, of `sizes[lane]` bytes from each address.
  void count(const Row &addresses, const Row &sizes, LaneMask lanes);
};

struct KernelCounters {
  uint64_t launches = 0, blocks = 0, warpInstructions = 0;
  GlobalTraffic loads, stores;
  /// Shared memory serves 128 bytes at a time, and each extra pass that those
  /// need is a conflict. Bulk copies, mbarriers and wgmma add none.
  uint64_t sharedWavefronts = 0, bankConflicts = 0;
  std::map<uint32_t, uint64_t> bankConflictsByLine;
  /// A wgmma is one instruction in each of its warps.
  uint64_t mmaInstructions = 0, mmaMultiplyAdds = 0;

  /// Counts one warp's request to shared memory.
  void countShared(const Row &addresses, unsigned bytes, LaneMask lanes,
                   uint32_t line);
};

struct Counters {
  std::map<std::string, KernelCounters> kernels;
  uint64_t allocations = 0, graphLaunches = 0;
  /// The Synchronize calls, and the blocking copies to or from the host.
  uint64_t hostSynchronizations = 0;
  uint64_t dependentLaunches = 0, uploads = 0;
  uint64_t bytesToDevice = 0, bytesToHost = 0;

  std::string toJson() const;
};

} // namespace emu

#endif // MOD_EMULATOR_MACHINE_COUNTERS_H
