// The phases of one mbarrier object.

#ifndef MOD_EMULATOR_MACHINE_MBARRIER_H
#define MOD_EMULATOR_MACHINE_MBARRIER_H

#include "Machine/Ordering.h"

namespace emu {

/// Asynchronous operations report to it as late as they can: only after a wait
/// has failed, and only until the phase completes.
class Mbarrier {
public:
  /// The most arrivals, and the most bytes, that a phase can expect.
  static constexpr uint32_t limit = (1 << 20) - 1;

  explicit Mbarrier(uint32_t count) : count(count), arrivals(count) {}

  /// Each of these faults, in `lane`, if a count leaves its range.
  void expectBytes(uint32_t more, unsigned lane);
  void expectArrival(unsigned lane);
  void arrive(uint32_t times, unsigned lane);
  /// Lowers the count of every later phase.
  void drop(uint32_t times) { count -= times; }

  /// An operation that will report `size` bytes, or if that is zero, arrive.
  void attach(const Stamp &stamp, uint32_t size, unsigned thread);
  /// Follows a wait that failed. Returns whether anything was outstanding.
  bool land(unsigned lane);
  /// Follows a wait that succeeded, and returns what the waiter learns.
  const Horizon &observe();

  /// For example, "2 arrivals and 16 bytes".
  std::string describeMissing() const;

  struct Operation {
    Stamp stamp;
    uint32_t bytes = 0;
    unsigned thread = 0;
  };
  /// The last bulk load, until a wait has covered it.
  std::optional<Operation> unobservedLoad;
  /// The number of completed phases.
  uint64_t phase = 0;
  /// What the arriving threads knew.
  Horizon gathered;

private:
  void advance();

  uint32_t count, arrivals;
  int64_t bytes = 0;
  std::vector<Operation> outstanding;
  /// `gathered`, as the last completed phase left it.
  Horizon published;
};

} // namespace emu

#endif // MOD_EMULATOR_MACHINE_MBARRIER_H
