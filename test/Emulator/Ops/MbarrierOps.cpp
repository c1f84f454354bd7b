// The mbarrier instructions. The first poll of one with copies outstanding
// fails, so that a kernel has to loop.

#include "Ops/MbarrierOps.h"

#include "Ops/Ops.h"

#include <cstring>

using namespace emu;

/// The state lives in `Block::mbarriers`. Shared memory holds this in its
/// place, so that each use is checked as a read, and a stray store shows.
static constexpr uint64_t liveTag = 0x726569727261626D;

static Request locate(Warp &warp, const Instruction &in, const Address &address,
                      Access::Kind kind) {
  Request request(warp, in, Space::Shared, kind, sizeof liveTag);
  request.locate(address);
  return request;
}

Mbarrier &emu::findMbarrier(Warp &warp, const Instruction &in,
                            const Address &address, unsigned lane) {
  Request request = locate(warp, in, address, Access::Read);
  Bits at = request.addresses[lane];
  auto entry = warp.block->mbarriers.find(at);
  if (entry == warp.block->mbarriers.end())
    fault(CUDA_ERROR_LAUNCH_FAILED, lane, "no mbarrier is initialised at ",
          Hex{at});
  if (std::memcmp(request.read(lane), &liveTag, sizeof liveTag) != 0)
    fault(CUDA_ERROR_LAUNCH_FAILED, lane, "the mbarrier at ", Hex{at},
          " was overwritten");
  return entry->second;
}

static uint32_t operand(Warp &warp, const Instruction &in, unsigned index,
                        unsigned lane) {
  return warp[in.rows[index]][lane];
}

/// Ends the life of any mbarrier at the lane's address, and stores `tag` there.
static void replace(Warp &warp, Request &request, unsigned lane, uint64_t tag) {
  auto old = warp.block->mbarriers.extract(request.addresses[lane]);
  if (old && old.mapped().unobservedLoad)
    fault(CUDA_ERROR_LAUNCH_FAILED, lane, "the mbarrier is still in use: ",
          old.mapped().unobservedLoad->stamp.describe(),
          " has not been waited for");
  request.write(lane, reinterpret_cast<const uint8_t *>(&tag));
}

static void runInit(Warp &warp, const Instruction &in, LaneMask lanes) {
  Request request = locate(warp, in, in.addresses[0], Access::Write);
  forEachLane(lanes, [&](unsigned lane) {
    uint32_t count = operand(warp, in, 0, lane);
    if (!count || count > Mbarrier::limit)
      fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, lane,
            "expected an mbarrier count of 1 to ", Mbarrier::limit, ", found ",
            count);
    replace(warp, request, lane, liveTag);
    warp.block->mbarriers.emplace(request.addresses[lane], count);
  });
}

static void runInvalidate(Warp &warp, const Instruction &in, LaneMask lanes) {
  Request request = locate(warp, in, in.addresses[0], Access::Write);
  forEachLane(lanes, [&](unsigned lane) {
    findMbarrier(warp, in, in.addresses[0], lane);
    replace(warp, request, lane, 0);
  });
}

static void runExpect(Warp &warp, const Instruction &in, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) {
    findMbarrier(warp, in, in.addresses[0], lane)
        .expectBytes(operand(warp, in, 0, lane), lane);
  });
}

/// Calls `visit` once for each mbarrier that the lanes name, with those lanes.
template <typename Visit>
static void forEachMbarrier(Warp &warp, const Instruction &in, LaneMask lanes,
                            Visit visit) {
  std::array<Mbarrier *, warpSize> named = {};
  forEachLane(lanes, [&](unsigned lane) {
    named[lane] = &findMbarrier(warp, in, in.addresses[0], lane);
  });
  while (lanes) {
    Mbarrier *mbarrier = named[std::countr_zero(lanes)];
    LaneMask same = 0;
    forEachLane(lanes, [&](unsigned lane) {
      same |= LaneMask{named[lane] == mbarrier} << lane;
    });
    visit(*mbarrier, same);
    lanes &= ~same;
  }
}

/// The rows are the state, the count and the bytes. `flag` marks arrive_drop.
static void runArrive(Warp &warp, const Instruction &in, LaneMask lanes) {
  forEachMbarrier(warp, in, lanes, [&](Mbarrier &mbarrier, LaneMask same) {
    warp.block->order.release(warp.index, same, mbarrier.gathered);
    forEachLane(same, [&](unsigned lane) {
      uint64_t phase = mbarrier.phase;
      uint32_t count = operand(warp, in, 1, lane);
      mbarrier.expectBytes(operand(warp, in, 2, lane), lane);
      if (in.modes.flag)
        mbarrier.drop(count);
      mbarrier.arrive(count, lane);
      warp[in.rows[0]][lane] = phase;
    });
  });
  warp.block->noteProgress();
}

/// The rows are the result, and a state or, if `flag` is set, a parity.
static void runWait(Warp &warp, const Instruction &in, LaneMask lanes) {
  if (warp.yieldsBeforePoll())
    return;
  Block &block = *warp.block;
  forEachMbarrier(warp, in, lanes, [&](Mbarrier &mbarrier, LaneMask same) {
    LaneMask done = 0;
    forEachLane(same, [&](unsigned lane) {
      Bits awaited = warp[in.rows[1]][lane];
      bool complete = in.modes.flag ? (awaited ^ mbarrier.phase) & 1
                                    : awaited < mbarrier.phase;
      warp[in.rows[0]][lane] = complete;
      done |= LaneMask{complete} << lane;
    });
    if (done)
      block.order.acquire(warp.index, done, mbarrier.observe());
    if (done == same)
      return;
    unsigned lane = std::countr_zero(same & ~done);
    if (mbarrier.land(lane))
      block.noteProgress();
    if (!block.pollInVain(warp, in))
      fault(CUDA_ERROR_LAUNCH_TIMEOUT, lane,
            "deadlock: the mbarrier's phase lacks ", mbarrier.describeMissing(),
            block.describePolls());
  });
}

/// `flag` is set by .noinc.
static void runArriveAfterCopies(Warp &warp, const Instruction &in,
                                 LaneMask lanes) {
  Block &block = *warp.block;
  forEachLane(lanes, [&](unsigned lane) {
    Mbarrier &mbarrier = findMbarrier(warp, in, in.addresses[0], lane);
    unsigned thread = warp.index * warpSize + lane;
    Stamp stamp = block.order.issue(Stamp::Copy, thread, in.line);
    auto &copies = warp.copyQueues[lane].copies;
    for (auto copy = copies.rbegin(); copy != copies.rend() && !copy->stampTime;
         ++copy) {
      block.shared.stampCopy({.bytes = copy->bytes, .address = copy->address},
                             stamp);
      copy->stampTime = stamp.time;
    }
    if (!in.modes.flag)
      mbarrier.expectArrival(lane);
    mbarrier.attach(stamp, 0, thread);
  });
}

/// Takes the type and the state space, and then the address.
static void takeAddress(Statement &s, bool allowsCluster = false) {
  s.takeType("b64");
  bool isShared = s.take("shared shared::cta");
  if (!isShared && allowsCluster && s.take("shared::cluster")) {
    s.needTarget(Target::Sm90);
    isShared = true;
  }
  s.in.addresses[0] = s.sharedAddress(!isShared);
}

static void decodeArrive(Statement &s) {
  s.take("release");
  s.take("cta cluster");
  bool expects = s.take("expect_tx");
  s.dest(b64Type);
  takeAddress(s, true);
  if (s.hasOperand())
    s.needTarget(Target::Sm90);
  if (!expects && s.hasOperand())
    s.source(b32Type);
  else
    s.constant(1);
  if (expects)
    s.source(b32Type);
  else
    s.constant(0);
  s.in.run = runArrive;
}

static void decodeWait(Statement &s, bool maySuspend) {
  if (maySuspend)
    s.needTarget(Target::Sm90);
  s.take("acquire");
  s.take("cta cluster");
  s.in.modes.flag = s.take("parity");
  s.dest(predType);
  takeAddress(s);
  s.source(s.in.modes.flag ? b32Type : b64Type);
  // A time limit changes nothing, as the wait never suspends.
  if (maySuspend && s.hasOperand())
    s.source(b32Type);
  s.in.run = runWait;
}

static void decodeMbarrier(Statement &s) {
  if (int drops = s.takeOneOf("arrive arrive_drop"); drops >= 0) {
    s.in.modes.flag = drops;
    decodeArrive(s);
  } else if (int tries = s.takeOneOf("test_wait try_wait"); tries >= 0) {
    decodeWait(s, tries);
  } else if (s.take("expect_tx")) {
    s.needTarget(Target::Sm90);
    s.take("relaxed");
    s.take("cta cluster");
    takeAddress(s, true);
    s.source(b32Type);
    s.in.run = runExpect;
  } else if (s.needOneOf("init inval")) {
    takeAddress(s);
    s.in.run = runInvalidate;
  } else {
    takeAddress(s);
    s.source(b32Type);
    s.in.run = runInit;
  }
}

bool emu::decodeMbarrierOp(Statement &s) {
  if (s.opcode == "mbarrier") {
    decodeMbarrier(s);
  } else if (s.opcode == "cp" && s.take("mbarrier")) {
    s.needOneOf("async");
    s.needOneOf("arrive");
    s.in.modes.flag = s.take("noinc");
    takeAddress(s);
    s.in.run = runArriveAfterCopies;
  } else {
    return false;
  }
  s.notePartialSynchronisation();
  return true;
}
