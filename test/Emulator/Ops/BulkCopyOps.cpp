// Bulk copies between global and shared memory, of a range of bytes or of a box
// of a tensor (TMA).
//
// Loads fill what is out of bounds, and stores skip it. A cluster is one block,
// so shared::cluster is the block's own memory. Swizzles act on address bits,
// so a pattern starts at a multiple of eight times its width.

#include "Machine/TensorMap.h"
#include "Ops/MbarrierOps.h"
#include "Ops/Ops.h"

#include <algorithm>
#include <cstring>

using namespace emu;

// For a copy, `flag` marks a load and `variant` is the tensor's rank. The
// addresses are the shared one, the global one or the tensor map's, and the
// mbarrier's. The rows are the coordinates, or the size.

namespace {

/// One thread's copy, which moves a chunk at a time.
class Transfer {
public:
  Transfer(Warp &warp, const Instruction &in, unsigned lane)
      : warp(warp), block(*warp.block), in(in), lane(lane),
        thread(warp.index * warpSize + lane) {
    block.order.release(warp.index, 1U << lane, issuers);
    if (in.modes.flag) {
      mbarrier = &findMbarrier(warp, in, in.addresses[2], lane);
      stamp = block.order.issue(Stamp::BulkLoad,
                                warp.resolve(in.addresses[2], lane), in.line);
    } else {
      stamp = block.order.issue(Stamp::BulkStore, thread, in.line);
    }
  }

  /// Only the first `bytes` of the chunk exist in global memory. A load puts
  /// `fill` in the rest.
  void move(uint64_t shared, uint64_t global, unsigned bytes, uint16_t fill) {
    moved += chunkBytes;
    if (mbarrier) {
      std::array<uint16_t, chunkBytes / 2> words;
      words.fill(fill);
      auto *chunk = reinterpret_cast<uint8_t *>(words.data());
      // A box may overhang the rows in use, so long as no result depends on it.
      if (bytes && in.modes.variant)
        block.global.readOrPoison(count(Access::Read, global, bytes), chunk);
      else if (bytes)
        std::memcpy(chunk,
                    block.global.access(count(Access::Read, global, bytes)),
                    bytes);
      block.shared.writeAsync(accessAt(Access::Write, shared, chunkBytes),
                              chunk, stamp);
    } else if (bytes) {
      const uint8_t *value =
          block.shared.readAsync(accessAt(Access::Read, shared, bytes), stamp);
      std::memcpy(block.global.access(count(Access::Write, global, bytes)),
                  value, bytes);
    }
  }

  void submit() {
    if (mbarrier)
      mbarrier->attach(stamp, moved, thread);
    else
      warp.bulkGroups[lane].issue(stamp);
  }

private:
  Access accessAt(Access::Kind kind, uint64_t address, unsigned bytes) const {
    return {.kind = kind,
            .bytes = bytes,
            .warp = warp.index,
            .lane = lane,
            .line = in.line,
            .address = address,
            .issuers = &issuers};
  }

  /// An access to global memory, which this adds to the traffic.
  Access count(Access::Kind kind, uint64_t address, unsigned bytes) {
    GlobalTraffic &traffic =
        kind == Access::Read ? block.counters.loads : block.counters.stores;
    traffic.sectors += std::exchange(lastSector, address / 32) != address / 32;
    traffic.bytesUsed += bytes;
    return accessAt(kind, address, bytes);
  }

  Warp &warp;
  Block &block;
  const Instruction &in;
  unsigned lane, thread;
  Horizon issuers;
  Mbarrier *mbarrier = nullptr;
  Stamp stamp;
  uint32_t moved = 0;
  uint64_t lastSector = 0;
};

} // namespace

static uint64_t aligned(uint64_t value, unsigned alignment,
                        std::string_view what, unsigned lane) {
  if (value % alignment)
    fault(CUDA_ERROR_MISALIGNED_ADDRESS, lane,
          "misaligned bulk copy: expected ", what, " to be a multiple of ",
          alignment, " bytes, found ", Hex{value});
  return value;
}

static void runRangeCopy(Warp &warp, const Instruction &in, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) {
    uint64_t shared = aligned(warp.resolve(in.addresses[0], lane), chunkBytes,
                              "the shared address", lane);
    uint64_t global = aligned(warp.resolve(in.addresses[1], lane), chunkBytes,
                              "the global address", lane);
    uint64_t size = aligned(b32Type.extend(warp[in.rows[0]][lane]), chunkBytes,
                            "the size", lane);
    if (!size)
      return;
    Transfer transfer(warp, in, lane);
    for (uint64_t done = 0; done < size; done += chunkBytes)
      transfer.move(shared + done, global + done, chunkBytes, 0);
    transfer.submit();
  });
}

static TensorMap readTensorMap(Warp &warp, const Instruction &in,
                               unsigned lane) {
  uint64_t address = aligned(warp.resolve(in.addresses[1], lane),
                             TensorMap::alignment, "the map's address", lane);
  Space space = in.space == Space::Generic ? spaceOf(address) : in.space;
  bool inBlock = space == Space::Shared || space == Space::Local;
  static_assert(sizeof(TensorMap) % chunkBytes == 0);
  std::array<uint8_t, sizeof(TensorMap)> bytes = {};
  Request request(warp, in, in.space, Access::Read, chunkBytes);
  for (unsigned done = 0; !inBlock && done < bytes.size(); done += chunkBytes) {
    request.addresses[lane] = address + done;
    std::memcpy(&bytes[done], request.read(lane), chunkBytes);
  }
  auto map = std::bit_cast<TensorMap>(bytes);
  if (map.tag != TensorMap::validTag)
    fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, lane,
          "expected a tensor map in parameter, constant or global memory at ",
          Hex{address});
  return map;
}

/// The box lies in shared memory row after row, and is then swizzled.
static void copyBox(Warp &warp, const Instruction &in, unsigned lane) {
  TensorMap map = readTensorMap(warp, in, lane);
  if (map.rank != in.modes.variant)
    fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, lane,
          "expected a tensor map of rank ", in.modes.variant, ", found ",
          map.rank);
  int64_t corner[TensorMap::maxRank] = {};
  uint64_t rows = 1;
  for (unsigned axis = 0; axis < map.rank; ++axis) {
    corner[axis] = static_cast<int32_t>(warp[in.rows[axis]][lane]);
    if (corner[axis] < 0 && !in.modes.flag)
      fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, lane,
            "a tensor store starts at the negative coordinate ", corner[axis]);
    rows *= axis ? map.box[axis] : 1;
  }
  // Negative offsets wrap, and so lie beyond the end too.
  uint64_t left = aligned(corner[0] * map.strides[0], chunkBytes,
                          "the box's offset in its row", lane);
  uint64_t width = map.box[0] * map.strides[0],
           end = map.sizes[0] * map.strides[0];
  uint64_t shared = aligned(warp.resolve(in.addresses[0], lane), 128,
                            "the shared address", lane);

  Transfer transfer(warp, in, lane);
  for (uint64_t row = 0; row < rows; ++row) {
    uint64_t start = map.base, rest = row;
    bool inside = true;
    for (unsigned axis = 1; axis < map.rank; rest /= map.box[axis++]) {
      uint64_t index = corner[axis] + rest % map.box[axis];
      inside &= index < map.sizes[axis];
      start += index * map.strides[axis];
    }
    for (uint64_t at = left; at != left + width;
         at += chunkBytes, shared += chunkBytes)
      transfer.move(
          swizzled(shared, map.swizzle), start + at,
          inside && at < end ? std::min<uint64_t>(end - at, chunkBytes) : 0,
          map.fill);
  }
  transfer.submit();
}

static void runTensorCopy(Warp &warp, const Instruction &in, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) { copyBox(warp, in, lane); });
}

static void decodeCopy(Statement &s) {
  Modes &m = s.in.modes;
  if (s.take("tensor")) {
    m.variant = 1 + s.needOneOf("1d 2d 3d 4d 5d");
    s.take("tile");
  }
  // The destination's space is written first.
  m.flag = s.needOneOf("global shared::cta shared::cluster") > 0;
  s.needOneOf(m.flag ? "global" : "shared::cta");
  s.needOneOf(m.flag ? "mbarrier::complete_tx::bytes" : "bulk_group");
  if (m.flag)
    s.in.addresses[0] = s.address(Space::Shared);
  s.in.addresses[1] =
      m.variant ? s.tensorAddress(m.variant) : s.address(Space::Global);
  if (!m.flag)
    s.in.addresses[0] = s.address(Space::Shared);
  if (!m.variant)
    s.source(b32Type);
  if (m.flag)
    s.in.addresses[2] = s.address(Space::Shared);
  if (s.take("L2::cache_hint"))
    s.source(b64Type);
  s.in.run = m.variant ? runTensorCopy : runRangeCopy;
}

static void runCommit(Warp &warp, const Instruction &, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) { warp.bulkGroups[lane].commit(); });
}

static void runWait(Warp &warp, const Instruction &in, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) {
    Groups &groups = warp.bulkGroups[lane];
    groups.wait(in.modes.variant);
    warp.block->order.finish(warp.index, 1U << lane, groups.finished);
  });
}

static void decodePrefetch(Statement &s) {
  s.in.addresses[1] = s.address(s.takeSpace("param const"));
  s.in.run = [](Warp &warp, const Instruction &in, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) { readTensorMap(warp, in, lane); });
  };
}

bool emu::decodeBulkCopyOp(Statement &s) {
  if (s.opcode == "prefetch" && s.take("tensormap")) {
    decodePrefetch(s);
  } else if (s.opcode == "cp" && s.take("bulk")) {
    s.needOneOf("async");
    if (s.take("commit_group")) {
      s.in.run = runCommit;
    } else if (s.take("wait_group")) {
      s.take("read");
      s.in.modes.variant = s.immediate();
      s.in.run = runWait;
    } else {
      decodeCopy(s);
    }
  } else {
    return false;
  }
  s.needTarget(Target::Sm90);
  s.notePartialSynchronisation();
  return true;
}
