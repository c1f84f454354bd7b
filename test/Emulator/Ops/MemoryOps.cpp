// Loads, stores, atomics, fences and asynchronous copies.

#include "Machine/Request.h"
#include "Ops/FloatModes.h"
#include "Ops/Ops.h"

#include <cstring>

using namespace emu;

// For ld and st, `flag` marks the access as atomic.

/// `T` is the element's type, signed if the load sign-extends.
template <typename T>
static void runLoad(Warp &warp, const Instruction &in, LaneMask lanes) {
  Request request(warp, in, in.space, Access::Read, in.rows.size() * sizeof(T));
  request.access.atomic = in.modes.flag;
  request.access.nonCoherent = in.modes.nonCoherent;
  request.locate(in.addresses[0]);
  forEachLane(lanes, [&](unsigned lane) {
    const uint8_t *bytes = request.read(lane);
    for (RowId row : in.rows) {
      T value;
      std::memcpy(&value, bytes, sizeof value);
      warp[row][lane] = static_cast<Bits>(static_cast<int64_t>(value));
      bytes += sizeof value;
    }
  });
  request.count();
}

static void runStore(Warp &warp, const Instruction &in, LaneMask lanes) {
  unsigned size = in.modes.type.bytes();
  Request request(warp, in, in.space, Access::Write, in.rows.size() * size);
  request.access.atomic = in.modes.flag;
  request.locate(in.addresses[0]);
  if (in.modes.releases)
    warp.block->global.noteFence();
  forEachLane(lanes, [&](unsigned lane) {
    // Each element's spare bytes are overwritten by the next, or not stored.
    uint8_t bytes[16 + sizeof(Bits)];
    for (size_t i = 0; i < in.rows.size(); ++i)
      std::memcpy(bytes + i * size, &warp[in.rows[i]][lane], sizeof(Bits));
    request.write(lane, bytes);
  });
  request.count();
}

static void takePrefetchHint(Statement &s) {
  s.take("L2::64B L2::128B L2::256B");
}

static Handler loadHandler(Type type) {
  bool isSigned = type.kind == Type::Signed;
  switch (type.bits) {
  case 8:
    return isSigned ? runLoad<int8_t> : runLoad<uint8_t>;
  case 16:
    return isSigned ? runLoad<int16_t> : runLoad<uint16_t>;
  case 32:
    return isSigned ? runLoad<int32_t> : runLoad<uint32_t>;
  default:
    return runLoad<uint64_t>;
  }
}

static void decodeLoadOrStore(Statement &s) {
  bool isLoad = s.opcode != "st";
  Space space =
      s.takeSpace(isLoad ? "global shared shared::cta local param const"
                         : "global shared shared::cta local");
  int order = s.takeOneOf(isLoad ? "weak volatile relaxed acquire"
                                 : "weak volatile relaxed release");
  bool reachesOtherBlocks = order >= 2 && s.needOneOf("cta gpu sys") > 0;
  s.in.modes.flag = order >= 1;
  s.in.modes.releases = order == 3 && reachesOtherBlocks;
  s.take(isLoad ? "ca cg cs lu cv" : "wb cg cs wt");
  s.take("L1::evict_normal L1::evict_unchanged L1::evict_first "
         "L1::evict_last L1::no_allocate");
  if (isLoad && space == Space::Global) {
    s.in.modes.nonCoherent = s.take("nc");
    takePrefetchHint(s);
  }
  unsigned count = 1U << (s.takeOneOf("v2 v4") + 1);
  Type type =
      s.takeMainType("b32 u32 s32 f32 b64 u64 s64 f64 b16 u16 s16 b8 u8 s8");
  s.require(count * type.bytes() <= 16, "at most 16 bytes");
  s.noteAccess(count * type.bytes());
  if (isLoad)
    s.destVector(type, count, Width::AtLeast);
  s.in.addresses[0] = s.address(space);
  if (!isLoad)
    s.sourceVector(type, count, Width::AtLeast);
  s.in.run = isLoad ? loadHandler(type) : runStore;
}

namespace {
enum Atomic : uint8_t {
  Add,
  Min,
  Max,
  Inc,
  Dec,
  And,
  Or,
  Xor,
  Exchange,
  CompareAndSwap
};
} // namespace

static Bits addFloats(const Modes &m, Bits a, Bits b) {
  double sum = readFloat(m, a) + readFloat(m, b);
  return encodeFloat(m.ftz ? flushed(sum, m.type.format) : sum, m.type.format);
}

static Bits applyAtomic(const Modes &m, Bits old, Bits b, Bits c) {
  switch (static_cast<Atomic>(m.variant)) {
  case Add:
    if (!m.type.isFloat())
      return old + b;
    return addFloats(m, old, b) |
           (m.type.packed ? addFloats(m, old >> 16, b >> 16) << 16 : 0);
  case Min:
    return m.ordered(old) < m.ordered(b) ? old : b;
  case Max:
    return m.ordered(old) > m.ordered(b) ? old : b;
  case Inc:
    return old >= b ? 0 : old + 1;
  case Dec:
    return old == 0 || old > b ? b : old - 1;
  case And:
    return old & b;
  case Or:
    return old | b;
  case Xor:
    return old ^ b;
  case Exchange:
    return b;
  case CompareAndSwap:
    break;
  }
  return old == b ? c : old;
}

static void runAtomic(Warp &warp, const Instruction &in, LaneMask lanes) {
  const Modes &m = in.modes;
  Request request(warp, in, in.space, Access::Update, m.type.bytes());
  request.access.atomic = true;
  request.locate(in.addresses[0]);
  if (m.releases)
    warp.block->global.noteFence();
  forEachLane(lanes, [&](unsigned lane) {
    uint8_t *bytes = request.update(lane);
    Bits old = 0;
    std::memcpy(&old, bytes, m.type.bytes());
    Bits result = applyAtomic(m, old, warp[in.rows[1]][lane] & m.mask,
                              warp[in.rows[2]][lane]);
    std::memcpy(bytes, &result, m.type.bytes());
    warp[in.rows[0]][lane] = old;
  });
  request.count();
}

static void decodeAtomic(Statement &s) {
  Modes &m = s.in.modes;
  bool returns = s.opcode == "atom";
  Space space = s.takeSpace("global shared shared::cta");
  bool reachesOtherBlocks = s.takeOneOf("cta gpu sys") != 0;
  if (s.take(returns ? "release acq_rel" : "release"))
    m.releases = reachesOtherBlocks;
  else
    s.take(returns ? "relaxed acquire" : "relaxed");
  m.variant = s.needOneOf(returns ? "add min max inc dec and or xor exch cas"
                                  : "add min max inc dec and or xor");
  Type type = s.takeMainType(m.variant == Add ? "u32 s32 u64 f32 f64 f16 f16x2"
                             : m.variant <= Max            ? "u32 s32 u64 s64"
                             : m.variant <= Dec            ? "u32"
                             : m.variant == CompareAndSwap ? "b16 b32 b64"
                                                           : "b32 b64");
  if (type.isHalf())
    s.needOneOf("noftz");
  m.ftz = type.is(Format::F32) && space != Space::Shared;
  s.noteAccess(type.bytes());
  if (returns)
    s.dest(type);
  else
    s.in.rows.push_back(sinkRow);
  s.in.addresses[0] = s.address(space);
  s.source(type);
  if (m.variant == CompareAndSwap)
    s.source(type);
  else
    s.constant(0);
  s.in.run = runAtomic;
}

/// `variant` is the size. The operand is the source's size, or, if `flag` is
/// set, a predicate that says to ignore the source.
static void runCopy(Warp &warp, const Instruction &in, LaneMask lanes) {
  unsigned size = in.modes.variant;
  Request to(warp, in, Space::Shared, Access::Write, size);
  Request from(warp, in, Space::Global, Access::Read, size);
  to.locate(in.addresses[0]);
  from.locate(in.addresses[1]);
  forEachLane(lanes, [&](unsigned lane) {
    auto operand = static_cast<uint32_t>(warp[in.rows[0]][lane]);
    unsigned given = !in.modes.flag ? operand : operand & 1 ? 0 : size;
    if (given > size)
      fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, lane, "cp.async of ", size,
            " bytes has a source size of ", given);
    uint8_t bytes[16] = {};
    if (given)
      std::memcpy(bytes, from.read(lane, given), given);
    to.beginCopy(lane, bytes);
    Warp::CopyQueue &queue = warp.copyQueues[lane];
    queue.copies.push_back({static_cast<uint32_t>(to.addresses[lane]), size,
                            queue.openGroup, in.line});
  });
  from.count();
  to.count();
}

static void runCommit(Warp &warp, const Instruction &, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) { ++warp.copyQueues[lane].openGroup; });
}

/// Completes only what it must: all but the last `variant` committed groups.
static void runWait(Warp &warp, const Instruction &in, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) {
    Warp::CopyQueue &queue = warp.copyQueues[lane];
    auto copy = queue.copies.begin();
    for (; copy != queue.copies.end() &&
           queue.openGroup - copy->group > in.modes.variant;
         ++copy)
      warp.block->shared.completeCopy({.kind = Access::Write,
                                       .bytes = copy->bytes,
                                       .warp = warp.index,
                                       .lane = lane,
                                       .line = copy->line,
                                       .address = copy->address},
                                      copy->stampTime);
    queue.copies.erase(queue.copies.begin(), copy);
  });
}

static void decodeCopy(Statement &s) {
  Modes &m = s.in.modes;
  s.needOneOf("async");
  if (s.take("commit_group")) {
    s.in.run = runCommit;
  } else if (s.take("wait_group")) {
    m.variant = s.immediate();
    s.in.run = runWait;
  } else if (s.take("wait_all")) {
    s.in.run = [](Warp &warp, const Instruction &in, LaneMask lanes) {
      runCommit(warp, in, lanes);
      runWait(warp, in, lanes);
    };
  } else {
    bool bypassesL1 = s.needOneOf("ca cg");
    s.needOneOf("shared shared::cta");
    s.needOneOf("global");
    takePrefetchHint(s);
    s.in.addresses[0] = s.address(Space::Shared);
    s.in.addresses[1] = s.address(Space::Global);
    Bits size = s.immediate();
    s.require(size == 16 || (!bypassesL1 && (size == 4 || size == 8)),
              "a size of 16, or with .ca of 4 or 8");
    m.variant = size;
    m.flag = s.hasOperand() && s.peek().bits == 1;
    if (m.flag)
      s.source(predType);
    else if (s.hasOperand())
      s.boundedSource(size);
    else
      s.constant(size);
    s.in.run = runCopy;
  }
}

/// `flag` is set unless the fence covers global memory alone.
static void decodeProxyFence(Statement &s) {
  s.needTarget(Target::Sm90);
  s.needOneOf("async");
  s.in.modes.flag = s.takeOneOf("global shared::cta shared::cluster") != 0;
  s.in.run = [](Warp &warp, const Instruction &in, LaneMask lanes) {
    if (in.modes.flag)
      warp.block->order.fenceProxy(warp.index, lanes);
  };
}

static void decodeFence(Statement &s) {
  if (s.opcode == "fence" && s.take("proxy"))
    return decodeProxyFence(s);
  s.in.run = [](Warp &warp, const Instruction &in, LaneMask) {
    if (in.modes.releases)
      warp.block->global.noteFence();
  };
  // A cluster is one block here, within which a barrier does this fence's work.
  if (s.opcode == "fence" && s.take("mbarrier_init")) {
    s.needTarget(Target::Sm90);
    s.needOneOf("release");
    s.needOneOf("cluster");
    return;
  }
  if (s.opcode == "fence")
    s.take("sc acq_rel");
  s.in.modes.releases =
      s.needOneOf(s.opcode == "fence" ? "cta gpu sys" : "cta gl sys") > 0;
}

bool emu::decodeMemoryOp(Statement &s) {
  if (s.opcode == "ld" || s.opcode == "st")
    decodeLoadOrStore(s);
  else if (s.opcode == "atom" || s.opcode == "red")
    decodeAtomic(s);
  else if (s.opcode == "cp")
    decodeCopy(s);
  else if (s.opcode == "fence" || s.opcode == "membar")
    decodeFence(s);
  else
    return false;
  return true;
}
