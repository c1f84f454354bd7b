// One warp's wgmma operations, and the registers that they hold.

#ifndef MOD_EMULATOR_MACHINE_PRODUCTS_H
#define MOD_EMULATOR_MACHINE_PRODUCTS_H

#include "Machine/Ordering.h"

#include <span>

namespace emu {

/// A wgmma computes its result when it is issued, and poisons its registers
/// until a wait covers its group.
class Products {
public:
  void beginBlock(size_t rowCount);
  void fence() { ++fences; }
  /// Checks and records the registers of any instruction but a wgmma.
  void watch(const Instruction &in, unsigned lane);
  void issue(const Stamp &stamp, std::span<const RowId> accumulators,
             std::span<const RowId> inputs);

  Groups groups;

private:
  struct Register {
    /// How many fences came before the last ordinary write.
    uint32_t fences = 0;
    /// The last wgmma to use it.
    uint32_t time = 0, line = 0;
    bool accumulates = false;
  };

  bool isHeld(RowId row) const {
    return registers[row].time > groups.finished.time;
  }
  bool isUnfinished(RowId row) const {
    return isHeld(row) && registers[row].accumulates;
  }
  [[noreturn]] void refuse(RowId row, unsigned lane) const;

  std::vector<Register> registers;
  uint32_t fences = 0;
};

} // namespace emu

#endif // MOD_EMULATOR_MACHINE_PRODUCTS_H
