// Finds races, uninitialised reads and unfinished copies in shared memory.

#include "Machine/SharedMemory.h"

#include <algorithm>
#include <cstring>

using namespace emu;

SharedMemory::SharedMemory(uint32_t size, uint32_t granule, unsigned warps)
    : bytes(size), shift(std::countr_zero(granule)),
      granules((size >> shift) + 1), clocks(warps) {}

void SharedMemory::beginBlock() { blockStart = lastBarrier = ++now; }

void SharedMemory::syncBlock() { lastBarrier = ++now; }

void SharedMemory::syncLanes(unsigned warp, LaneMask lanes) {
  ++now;
  if (lanes == allLanes) {
    clocks[warp].whole = now;
    return;
  }
  for (unsigned a = 0; a < warpSize; ++a)
    for (unsigned b = 0; b < warpSize; ++b)
      if (lanes >> a & lanes >> b & 1)
        clocks[warp].pairs[a][b] = now;
}

void SharedMemory::arrive(unsigned warp, Horizon &barrier) {
  for (size_t other = 0; other < clocks.size(); ++other)
    barrier[other] = std::max(barrier[other], clocks[warp].others[other]);
  barrier[warp] = ++now;
}

void SharedMemory::depart(unsigned warp, const Horizon &barrier) {
  WarpClock &clock = clocks[warp];
  for (size_t other = 0; other < clocks.size(); ++other)
    clock.others[other] = std::max(clock.others[other], barrier[other]);
  clock.whole = barrier[warp];
}

uint32_t SharedMemory::offsetOf(const Access &access) const {
  uint64_t offset = access.address - sharedBase;
  if (offset >= bytes.size() || offset + access.bytes > bytes.size())
    access.refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds", "shared",
                  concat("offset ", static_cast<int64_t>(offset), " in ",
                         bytes.size(), " bytes"));
  return offset;
}

int SharedMemory::findRival(const Accessors &earlier,
                            const Access &access) const {
  const WarpClock &clock = clocks[access.warp];
  for (uint32_t warps = earlier.warps; warps; warps &= warps - 1) {
    int warp = std::countr_zero(warps);
    bool own = static_cast<unsigned>(warp) == access.warp;
    if (earlier.time < (own ? clock.whole : clock.others[warp]))
      continue;
    for (LaneMask lanes = earlier.lanes; lanes; lanes &= lanes - 1) {
      int lane = std::countr_zero(lanes);
      if (!own || (static_cast<unsigned>(lane) != access.lane &&
                   earlier.time >= clock.pairs[access.lane][lane]))
        return warp * 32 + lane;
    }
  }
  return -1;
}

void SharedMemory::checkOrder(const Accessors &earlier, const Access &access,
                              const char *verb) const {
  if (int rival = findRival(earlier, access); rival >= 0)
    access.refuse(CUDA_ERROR_LAUNCH_FAILED, "race on a", "shared",
                  concat("no barrier since thread ", rival, " ", verb,
                         " there at PTX line ", earlier.line));
}

[[noreturn]] static void refuseInFlight(const Access &access, uint32_t line) {
  access.refuse(
      CUDA_ERROR_LAUNCH_FAILED, "premature", "shared",
      concat("the cp.async at PTX line ", line, " has not been waited for"));
}

inline void SharedMemory::checkReadable(const Granule &granule,
                                        const Access &access) const {
  if (granule.writers.time < blockStart)
    access.refuse(CUDA_ERROR_LAUNCH_FAILED, "uninitialised", "shared");
  if (granule.copiesInFlight)
    refuseInFlight(access, granule.writers.line);
  if (granule.writers.time >= lastBarrier &&
      !(access.atomic && granule.writtenAtomically))
    checkOrder(granule.writers, access, "wrote");
}

inline void SharedMemory::join(Accessors &accessors,
                               const Access &access) const {
  uint32_t warp = 1U << access.warp, lane = 1U << access.lane;
  if (accessors.time < lastBarrier ||
      (accessors.warps == warp && accessors.time < clocks[access.warp].whole))
    accessors = {now, warp, lane, access.line};
  else
    accessors = {now, accessors.warps | warp, accessors.lanes | lane,
                 access.line};
}

const uint8_t *SharedMemory::read(const Access &access) {
  uint32_t offset = offsetOf(access);
  unsigned step = 1U << shift;
  Granule *granule = &granules[offset >> shift];
  for (unsigned byte = 0; byte < access.bytes; byte += step, ++granule) {
    if (!(access.usedBytes >> byte & ((1U << step) - 1)))
      continue;
    checkReadable(*granule, access);
    join(granule->readers, access);
  }
  return &bytes[offset];
}

void SharedMemory::store(const Access &access, const uint8_t *value,
                         bool asynchronous) {
  uint32_t offset = offsetOf(access);
  // Threads that hold copies of one value may all store it.
  auto repeats = [&] {
    return !std::memcmp(&bytes[offset], value, access.bytes);
  };
  Granule *granule = &granules[offset >> shift];
  for (Granule *end = granule + (access.bytes >> shift); granule != end;
       ++granule) {
    if (granule->writers.time < blockStart)
      granule->copiesInFlight = 0;
    if (granule->copiesInFlight && !(asynchronous && repeats()))
      refuseInFlight(access, granule->writers.line);
    if (granule->readers.time >= lastBarrier)
      checkOrder(granule->readers, access, "read");
    if (granule->writers.time >= lastBarrier && !repeats()) {
      checkOrder(granule->writers, access, "wrote");
      granule->writers.time = 0;
    }
    join(granule->writers, access);
    granule->writtenAtomically = false;
    granule->copiesInFlight += asynchronous;
  }
  std::memcpy(&bytes[offset], value, access.bytes);
}

void SharedMemory::write(const Access &access, const uint8_t *value) {
  store(access, value, false);
}

uint8_t *SharedMemory::update(const Access &access) {
  uint32_t offset = offsetOf(access);
  Granule *granule = &granules[offset >> shift];
  for (Granule *end = granule + (access.bytes >> shift); granule != end;
       ++granule) {
    checkReadable(*granule, access);
    if (granule->readers.time >= lastBarrier)
      checkOrder(granule->readers, access, "read");
    join(granule->writers, access);
    granule->writtenAtomically = true;
  }
  return &bytes[offset];
}

void SharedMemory::beginCopy(const Access &access, const uint8_t *value) {
  store(access, value, true);
}

void SharedMemory::completeCopy(const Access &access) {
  Granule *granule = &granules[offsetOf(access) >> shift];
  for (Granule *end = granule + (access.bytes >> shift); granule != end;
       ++granule) {
    join(granule->writers, access);
    --granule->copiesInFlight;
  }
}
