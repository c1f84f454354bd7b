// Passes what threads know through barriers, fences and waits.

#include "Machine/Ordering.h"

#include <algorithm>

using namespace emu;

void Horizon::raise(uint32_t slot, uint32_t time) {
  if (slot >= times.size())
    times.resize(slot + 1);
  times[slot] = std::max(times[slot], time);
}

void Horizon::merge(const Horizon &other) {
  times.resize(std::max(times.size(), other.times.size()));
  for (size_t slot = 0; slot < other.times.size(); ++slot)
    times[slot] = std::max(times[slot], other.times[slot]);
}

void Horizon::intersect(const Horizon &other) {
  times.resize(std::min(times.size(), other.times.size()));
  for (size_t slot = 0; slot < times.size(); ++slot)
    times[slot] = std::min(times[slot], other.times[slot]);
}

std::string Stamp::describe() const {
  constexpr std::string_view names[] = {"cp.async", "bulk load", "bulk store",
                                        "wgmma"};
  return concat("the ", names[kind], " at PTX line ", line);
}

void Groups::wait(uint64_t spared) {
  if (committed.size() <= spared)
    return;
  auto end = committed.end() - static_cast<ptrdiff_t>(spared);
  finished = end[-1];
  committed.erase(committed.begin(), end);
}

void Ordering::beginBlock() {
  blockStart = lastBarrier = ++now;
  for (WarpClock &clock : clocks) {
    clock.all = clock.some = {};
    clock.someLanes = 0;
  }
}

void Ordering::syncBlock() {
  lastBarrier = ++now;
  Horizon &pooled = clocks[0].all;
  for (WarpClock &clock : clocks) {
    pooled.merge(clock.all);
    if (std::exchange(clock.someLanes, 0))
      pooled.merge(clock.some);
  }
  for (size_t warp = 1; warp < clocks.size(); ++warp)
    clocks[warp].all = pooled;
}

Ordering::LaneTimes Ordering::knownTo(const WarpClock &clock,
                                      LaneMask lanes) const {
  LaneTimes known;
  for (unsigned other = 0; other < warpSize; ++other) {
    uint32_t time = now;
    if (!(lanes >> other & 1)) {
      time = clock.whole;
      forEachLane(lanes, [&](unsigned lane) {
        time = std::max(time, clock.byLane[lane][other]);
      });
    }
    known[other] = time;
  }
  return known;
}

void Ordering::syncLanes(unsigned warp, LaneMask lanes) {
  WarpClock &clock = clocks[warp];
  ++now;
  if (lanes == allLanes) {
    clock.whole = now;
    if (std::exchange(clock.someLanes, 0))
      clock.all.merge(clock.some);
    return;
  }
  if (clock.someLanes & lanes)
    clock.someLanes |= lanes;
  LaneTimes known = knownTo(clock, lanes);
  forEachLane(lanes, [&](unsigned lane) { clock.byLane[lane] = known; });
}

void Ordering::release(unsigned warp, LaneMask lanes, Horizon &barrier) {
  const WarpClock &clock = clocks[warp];
  ++now;
  barrier.merge(clock.all);
  if (clock.someLanes & lanes)
    barrier.merge(clock.some);
  LaneTimes known = knownTo(clock, lanes);
  for (unsigned lane = 0; lane < warpSize; ++lane)
    barrier.raise(warp * warpSize + lane, known[lane]);
}

Horizon &Ordering::knowledgeOf(unsigned warp, LaneMask lanes) {
  WarpClock &clock = clocks[warp];
  if (lanes == allLanes)
    return clock.all;
  clock.someLanes |= lanes;
  return clock.some;
}

void Ordering::acquire(unsigned warp, LaneMask lanes, const Horizon &barrier) {
  knowledgeOf(warp, lanes).merge(barrier);
}

void Ordering::fenceProxy(unsigned warp, LaneMask lanes) {
  Horizon known;
  release(warp, lanes, known);
  Horizon &fenced = knowledgeOf(warp, lanes);
  for (unsigned thread = threads; thread-- > 0;)
    fenced.raise(fencedSlot(thread), std::max(known[thread], lastBarrier));
}

Stamp Ordering::issue(Stamp::Kind kind, uint32_t owner, uint32_t line) {
  auto entry =
      queueSlots.try_emplace({kind, owner}, 2 * threads + queueSlots.size());
  return {entry.first->second, ++now, line, kind};
}

void Ordering::finish(unsigned warp, LaneMask lanes, const Stamp &stamp) {
  if (stamp.time)
    knowledgeOf(warp, lanes).raise(stamp.slot, stamp.time + 1);
}

bool Ordering::follows(const Access &access, uint32_t slot,
                       uint32_t time) const {
  if (access.issuers)
    return time < (*access.issuers)[slot];
  const WarpClock &clock = clocks[access.warp];
  if (unsigned lane = slot % warpSize;
      slot / warpSize == access.warp &&
      (lane == access.lane || time < clock.whole ||
       time < clock.byLane[access.lane][lane]))
    return true;
  return time < clock.all[slot] ||
         (clock.someLanes >> access.lane & 1 && time < clock.some[slot]);
}
