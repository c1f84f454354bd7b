// What the emulator keeps in the 128 opaque bytes of a CUtensorMap.

#ifndef MOD_EMULATOR_MACHINE_TENSORMAP_H
#define MOD_EMULATOR_MACHINE_TENSORMAP_H

#include "DriverApi.h"

#include <cstdint>

namespace emu {

/// Axes run from the innermost. Those beyond `rank` have a size and box of 1.
struct TensorMap {
  static constexpr unsigned maxRank = 5, alignment = 64;
  static constexpr uint64_t validTag = 0x70614D726F736E54;

  uint64_t tag = validTag;
  uint64_t base = 0;
  uint64_t sizes[maxRank] = {1, 1, 1, 1, 1};
  /// In bytes, so the first is the size of an element.
  uint64_t strides[maxRank] = {};
  uint16_t box[maxRank] = {1, 1, 1, 1, 1};
  uint16_t rank = 0;
  /// The span that `swizzled` takes.
  uint16_t swizzle = 0;
  /// Repeated over the elements that are out of bounds.
  uint16_t fill = 0;
};

static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

} // namespace emu

#endif // MOD_EMULATOR_MACHINE_TENSORMAP_H
