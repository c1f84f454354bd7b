// Counts an mbarrier's arrivals and bytes.

#include "Machine/Mbarrier.h"

using namespace emu;

void Mbarrier::advance() {
  if (arrivals || bytes)
    return;
  ++phase;
  arrivals = count;
  published = gathered;
}

void Mbarrier::expectBytes(uint32_t more, unsigned lane) {
  bytes += more;
  if (bytes > limit)
    fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, lane,
          "an mbarrier can expect at most ", limit, " bytes, found ", bytes);
}

void Mbarrier::expectArrival(unsigned lane) {
  if (++arrivals > limit)
    fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, lane,
          "an mbarrier can expect at most ", limit, " arrivals");
}

void Mbarrier::arrive(uint32_t times, unsigned lane) {
  if (!times || times > arrivals)
    fault(CUDA_ERROR_LAUNCH_FAILED, lane, "an arrival counts ", times,
          " on an mbarrier whose phase lacks ", describeMissing());
  arrivals -= times;
  advance();
}

void Mbarrier::attach(const Stamp &stamp, uint32_t size, unsigned thread) {
  outstanding.push_back({stamp, size, thread});
  if (size)
    unobservedLoad = outstanding.back();
}

bool Mbarrier::land(unsigned lane) {
  auto next = outstanding.begin();
  for (uint64_t start = phase; phase == start && next != outstanding.end();
       ++next) {
    gathered.raise(next->stamp.slot, next->stamp.time + 1);
    bytes -= next->bytes;
    if (next->bytes)
      advance();
    else
      arrive(1, lane);
  }
  bool landed = next != outstanding.begin();
  outstanding.erase(outstanding.begin(), next);
  return landed;
}

const Horizon &Mbarrier::observe() {
  if (unobservedLoad &&
      unobservedLoad->stamp.time < published[unobservedLoad->stamp.slot])
    unobservedLoad.reset();
  return published;
}

std::string Mbarrier::describeMissing() const {
  return concat(arrivals, " arrivals and ", bytes, " bytes");
}
