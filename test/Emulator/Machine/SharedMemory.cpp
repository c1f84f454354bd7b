// Finds races, uninitialised reads, unfinished asynchronous operations and
// missing proxy fences in shared memory.

#include "Machine/SharedMemory.h"

#include <algorithm>
#include <cstring>

using namespace emu;

SharedMemory::SharedMemory(uint32_t size, const Kernel &kernel,
                           const Ordering &order)
    : order(order), bytes(size), shift(std::countr_zero(kernel.sharedGranule)),
      granules((size >> shift) + 1), exact(kernel.synchronisesInParts),
      stamps(exact ? granules.size() : 0),
      asyncReaders(exact ? size / chunkBytes + 1 : 0) {}

uint32_t SharedMemory::offsetOf(const Access &access) const {
  uint64_t offset = access.address - sharedBase;
  if (offset >= bytes.size() || offset + access.bytes > bytes.size())
    access.refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds", "shared",
                  concat("offset ", static_cast<int64_t>(offset), " in ",
                         bytes.size(), " bytes"));
  return offset;
}

void SharedMemory::checkOrder(const Accessors &latest, const Access &access,
                              const char *verb) const {
  for (const Accessors *earlier = &latest;;
       earlier = &history[earlier->older]) {
    forEachLane(earlier->warps, [&](unsigned warp) {
      if (warp == access.warp && !access.issuers &&
          earlier->time < order.lastWarpBarrier(warp))
        return;
      forEachLane(earlier->lanes, [&](unsigned lane) {
        if (unsigned rival = warp * warpSize + lane;
            !order.follows(access, rival, earlier->time))
          access.refuse(CUDA_ERROR_LAUNCH_FAILED, "race on a", "shared",
                        concat("no barrier since thread ", rival, " ", verb,
                               " there at PTX line ", earlier->line));
      });
    });
    if (!earlier->older)
      return;
  }
}

bool SharedMemory::hasLanded(const Granule &granule,
                             const Access &access) const {
  return granule.stamped &&
         order.follows(access, stampOf(granule).slot, stampOf(granule).time);
}

void SharedMemory::refuseInFlight(const Granule &granule,
                                  const Access &access) const {
  Stamp copy{.line = granule.writers.line,
             .kind = granule.writer == Writer::BulkLoad ? Stamp::BulkLoad
                                                        : Stamp::Copy};
  access.refuse(CUDA_ERROR_LAUNCH_FAILED, "premature", "shared",
                concat(copy.describe(), " has not been waited for"));
}

inline void SharedMemory::checkReadable(const Granule &granule,
                                        const Access &access) const {
  if (granule.writers.time < order.blockStart)
    access.refuse(CUDA_ERROR_LAUNCH_FAILED, "uninitialised", "shared");
  if (granule.copiesInFlight) {
    if (!hasLanded(granule, access))
      refuseInFlight(granule, access);
  } else if (granule.writers.time >= order.lastBarrier &&
             !hasLanded(granule, access)) {
    const Accessors &rivals = access.atomic && granule.writer == Writer::Atomic
                                  ? beforeAtomics[indexOf(granule)]
                                  : granule.writers;
    if (rivals.time >= order.lastBarrier)
      checkOrder(rivals, access, "wrote");
  }
}

/// What `cp.async` wrote needs no fence here, as Triton emits none for it.
void SharedMemory::checkFenced(const Granule &granule,
                               const Access &access) const {
  const Accessors &writers = granule.writers;
  if (granule.writer >= Writer::Copy || writers.time < order.blockStart)
    return;
  unsigned first = std::countr_zero(writers.warps) * warpSize;
  forEachLane(writers.lanes, [&](unsigned lane) {
    if (!order.follows(access, order.fencedSlot(first + lane), writers.time))
      access.refuse(CUDA_ERROR_LAUNCH_FAILED, "unfenced", "shared",
                    concat("no fence.proxy.async since thread ", first + lane,
                           " wrote there at PTX line ", writers.line));
  });
}

void SharedMemory::checkAsyncReaders(uint32_t offset,
                                     const Access &access) const {
  for (const Stamp &reader : asyncReaders[offset / chunkBytes])
    if (reader.time >= order.blockStart &&
        !order.follows(access, reader.slot, reader.time))
      access.refuse(CUDA_ERROR_LAUNCH_FAILED, "premature", "shared",
                    concat(reader.describe(),
                           " reads there and has not been waited for"));
}

/// Prepares for a write: an earlier block's state, or a copy that the writer
/// has waited for, no longer matters.
inline void SharedMemory::forgetLandedCopy(Granule &granule,
                                           const Access &access) const {
  if (granule.writers.time < order.blockStart || hasLanded(granule, access)) {
    granule.writers.time = 0;
    granule.copiesInFlight = 0;
  }
  granule.stamped = false;
}

/// Copies the record into its own history. A thread's later access stands for
/// its earlier ones, which keeps the history short.
void SharedMemory::archive(Accessors &latest) {
  if (historyStart != order.lastBarrier) {
    historyStart = order.lastBarrier;
    history.resize(1);
  }
  Accessors *spare = nullptr;
  for (uint32_t i = latest.older; i; i = history[i].older) {
    if (history[i].warps == latest.warps)
      history[i].lanes &= ~latest.lanes;
    if (!history[i].lanes)
      spare = &history[i];
  }
  if (spare) {
    *spare = {latest.time, latest.warps, latest.lanes, latest.line,
              spare->older};
  } else {
    history.push_back(latest);
    latest.older = history.size() - 1;
  }
}

inline void SharedMemory::join(Accessors &accessors, const Access &access) {
  uint32_t now = order.now, warp = 1U << access.warp, lane = 1U << access.lane;
  if (accessors.time < order.lastBarrier) {
    accessors = {now, warp, lane, access.line};
  } else if (accessors.warps == warp &&
             accessors.time < order.lastWarpBarrier(access.warp)) {
    accessors = {now, warp, lane, access.line, accessors.older};
  } else if (accessors.warps == warp ? accessors.time != now : exact) {
    archive(accessors);
    accessors = {now, warp, lane, access.line, accessors.older};
  } else {
    accessors = {now, accessors.warps | warp, accessors.lanes | lane,
                 access.line, accessors.older};
  }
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
                         Writer writer) {
  uint32_t offset = offsetOf(access);
  if (exact)
    checkAsyncReaders(offset, access);
  // Threads that hold copies of one value may all store it.
  auto repeats = [&] {
    return !std::memcmp(&bytes[offset], value, access.bytes);
  };
  bool copies = writer == Writer::Copy;
  for (Granule &granule : granulesAt(offset, access)) {
    forgetLandedCopy(granule, access);
    if (granule.copiesInFlight &&
        !(copies && granule.writer == Writer::Copy && repeats()))
      refuseInFlight(granule, access);
    if (granule.readers.time >= order.lastBarrier)
      checkOrder(granule.readers, access, "read");
    if (granule.writers.time >= order.lastBarrier &&
        (granule.writer == Writer::Atomic || !repeats())) {
      checkOrder(granule.writers, access, "wrote");
      granule.writers.time = 0;
    }
    join(granule.writers, access);
    granule.writer = writer;
    granule.copiesInFlight += copies;
  }
  std::memcpy(&bytes[offset], value, access.bytes);
}

void SharedMemory::write(const Access &access, const uint8_t *value) {
  store(access, value, Writer::Store);
}

uint8_t *SharedMemory::update(const Access &access) {
  uint32_t offset = offsetOf(access);
  if (exact)
    checkAsyncReaders(offset, access);
  beforeAtomics.resize(granules.size());
  for (Granule &granule : granulesAt(offset, access)) {
    checkReadable(granule, access);
    forgetLandedCopy(granule, access);
    if (granule.readers.time >= order.lastBarrier)
      checkOrder(granule.readers, access, "read");
    if (granule.writer != Writer::Atomic)
      beforeAtomics[indexOf(granule)] = std::exchange(granule.writers, {});
    join(granule.writers, access);
    granule.writer = Writer::Atomic;
  }
  return &bytes[offset];
}

void SharedMemory::beginCopy(const Access &access, const uint8_t *value) {
  store(access, value, Writer::Copy);
}

void SharedMemory::completeCopy(const Access &access, uint32_t stampTime) {
  for (Granule &granule : granulesAt(offsetOf(access), access)) {
    // A thread that learnt of the stamp may have overwritten the copy.
    if (stampTime && !(granule.stamped && stampOf(granule).time == stampTime))
      continue;
    join(granule.writers, access);
    --granule.copiesInFlight;
  }
}

void SharedMemory::stampCopy(const Access &access, const Stamp &stamp) {
  for (Granule &granule : granulesAt(offsetOf(access), access)) {
    granule.stamped = true;
    stamps[indexOf(granule)] = stamp;
  }
}

const uint8_t *SharedMemory::readAsync(const Access &access,
                                       const Stamp &stamp) {
  uint32_t offset = offsetOf(access);
  for (unsigned byte = 0; byte < access.bytes; byte += 1U << shift) {
    const Granule &granule = granules[(offset + byte) >> shift];
    checkReadable(granule, access);
    checkFenced(granule, access);
  }
  std::vector<Stamp> &readers = asyncReaders[offset / chunkBytes];
  auto same = std::find_if(readers.begin(), readers.end(), [&](Stamp other) {
    return other.slot == stamp.slot;
  });
  (same == readers.end() ? readers.emplace_back() : *same) = stamp;
  return &bytes[offset];
}

void SharedMemory::writeAsync(const Access &access, const uint8_t *value,
                              const Stamp &stamp) {
  uint32_t offset = offsetOf(access);
  checkAsyncReaders(offset, access);
  asyncReaders[offset / chunkBytes].clear();
  for (Granule &granule : granulesAt(offset, access)) {
    if (granule.writers.time >= order.blockStart) {
      checkReadable(granule, access);
      checkFenced(granule, access);
    }
    if (granule.readers.time >= order.lastBarrier)
      checkOrder(granule.readers, access, "read");
    granule = {.writers = {.time = stamp.time, .line = stamp.line},
               .copiesInFlight = 1,
               .writer = Writer::BulkLoad};
  }
  stampCopy(access, stamp);
  std::memcpy(&bytes[offset], value, access.bytes);
}
