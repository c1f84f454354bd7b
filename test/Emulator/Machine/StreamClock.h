// A vector clock over streams, which tells what work is ordered before what.

#ifndef MOD_EMULATOR_MACHINE_STREAMCLOCK_H
#define MOD_EMULATOR_MACHINE_STREAMCLOCK_H

#include <algorithm>
#include <cstdint>
#include <map>

namespace emu {

/// For each stream, how many of its launches, copies and fills have finished.
struct StreamClock {
  void merge(const StreamClock &other) {
    for (auto [stream, count] : other.counts)
      counts[stream] = std::max(counts[stream], count);
  }

  bool covers(const StreamClock &other) const {
    return std::ranges::all_of(other.counts, [&](const auto &theirs) {
      auto own = counts.find(theirs.first);
      return own != counts.end() && own->second >= theirs.second;
    });
  }

  std::map<uint64_t, uint64_t> counts;
};

} // namespace emu

#endif // MOD_EMULATOR_MACHINE_STREAMCLOCK_H
