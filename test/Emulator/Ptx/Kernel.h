// A kernel after decoding: instructions that carry their own handlers.

#ifndef MOD_EMULATOR_PTX_KERNEL_H
#define MOD_EMULATOR_PTX_KERNEL_H

#include "Ptx/Types.h"

#include <array>
#include <string>
#include <utility>
#include <vector>

namespace emu {

constexpr unsigned warpSize = 32;
/// In warps.
constexpr unsigned warpgroupSize = 4;
using LaneMask = uint32_t;
constexpr LaneMask allLanes = ~LaneMask{0};

constexpr uint32_t maxBlockThreads = 1024, maxBlockRegisters = 65536;
/// Also the most shared memory of either kind without an opt-in.
constexpr uint32_t maxStaticSharedBytes = 48 * 1024;

/// Calls `visit` with each set bit's position, lowest first.
template <typename Visit>
void forEachLane(LaneMask lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1)
    visit(static_cast<unsigned>(std::countr_zero(lanes)));
}

/// One register across a warp. Immediates and special registers get rows too,
/// so that a handler sees a single kind of operand.
using Row = std::array<Bits, warpSize>;
using RowId = uint32_t;
constexpr RowId zeroRow = 0;
/// Receives the results that are written to `_`.
constexpr RowId sinkRow = 1;

using Dim3 = std::array<uint32_t, 3>;

inline uint64_t volume(const Dim3 &size) {
  return uint64_t{size[0]} * size[1] * size[2];
}

enum class Space : uint8_t { Generic, Global, Shared, Local, Param };

/// Shared addresses start here, so that a null pointer is out of bounds.
constexpr uint32_t sharedBase = 1024;
/// Where shared, local and parameter memory lie among generic addresses: above
/// every host address and below every device allocation.
constexpr uint64_t sharedWindow = uint64_t{1} << 47;
constexpr uint64_t localWindow = sharedWindow + (uint64_t{1} << 32);
constexpr uint64_t paramWindow = localWindow + (uint64_t{1} << 32);

/// The state space that a generic address falls in.
inline Space spaceOf(uint64_t address) {
  uint64_t window = address >> 32 << 32;
  return window == sharedWindow  ? Space::Shared
         : window == localWindow ? Space::Local
         : window == paramWindow ? Space::Param
                                 : Space::Global;
}

struct Address {
  RowId base = zeroRow;
  Bits offset = 0;
  /// Arithmetic wraps at the width of the base register.
  Bits mask = ~Bits{0};
};

/// An instruction's modifiers.
struct Modes {
  /// The mask and sign bit of `type`, kept apart so that lane loops vectorise.
  Bits mask = 0, sign = 0;
  Type type, from;
  Rounding rounding = Rounding::Nearest;
  bool ftz = false, sat = false, relu = false;
  /// Orders the block's earlier accesses before its later atomics.
  bool releases = false;
  bool nonCoherent = false;
  /// Meanings of these two belong to the handler.
  bool flag = false;
  uint32_t variant = 0;

  void setType(Type newType) {
    type = newType;
    mask = type.mask();
    sign = type.signBit();
  }
  Bits extend(Bits value) const { return ((value & mask) ^ sign) - sign; }
  /// Maps values of `type` to unsigned numbers in the same order.
  Bits ordered(Bits value) const { return (value & mask) ^ sign; }
};

struct Instruction;
struct Warp;
using Handler = void (*)(Warp &, const Instruction &, LaneMask);

/// What the scheduler must do about an instruction.
enum class Flow : uint8_t {
  Plain,
  Branch,
  Exit,
  /// Waits for the lanes that the last operand names.
  SyncMembers,
  /// Waits for the whole warp.
  SyncWarp,
};

struct Instruction {
  Handler run = nullptr;
  /// Destinations and sources, in the order written.
  std::vector<RowId> rows;
  /// The registers among them that it writes.
  std::vector<RowId> written;
  /// `zeroRow` when there is no guard.
  RowId guard = zeroRow;
  bool guardNegated = false;
  /// A `mov` from the second row to the first, and a `wgmma.mma_async`.
  bool copiesRegister = false, isProduct = false;
  Flow flow = Flow::Plain;
  Space space = Space::Generic;
  /// From `.pragma "used_bytes_mask"`: the bytes of a widened load that matter.
  uint16_t usedBytes = 0xFFFF;
  uint32_t target = 0;
  /// Among diverged lanes, those at the lowest rank run first.
  uint32_t rank = 0;
  uint32_t line = 0;
  Modes modes;
  std::array<Address, 3> addresses;
};

/// An index into `specialRegisterNames`.
using SpecialRegister = unsigned;
constexpr std::string_view specialRegisterNames[] = {
    "%tid.x",       "%tid.y",       "%tid.z",       "%ntid.x",
    "%ntid.y",      "%ntid.z",      "%ctaid.x",     "%ctaid.y",
    "%ctaid.z",     "%nctaid.x",    "%nctaid.y",    "%nctaid.z",
    "%laneid",      "%warpid",      "%lanemask_eq", "%lanemask_lt",
    "%lanemask_le", "%lanemask_gt", "%lanemask_ge", "%dynamic_smem_size"};

/// Each has the instructions of those before it. `Sm80` covers all of sm_8x.
enum class Target : uint8_t { Sm80, Sm90, Sm90a };

struct Kernel {
  struct Parameter {
    uint32_t offset, bytes;
  };

  std::string name;
  Target target = Target::Sm80;
  std::vector<Instruction> code;
  std::vector<Parameter> parameters;
  uint32_t parameterBytes = 0;

  uint32_t rowCount = 2;
  std::vector<std::pair<RowId, Bits>> constants;
  std::vector<std::pair<RowId, SpecialRegister>> specials;

  /// Includes the padding that aligns the dynamic part after it.
  uint32_t staticSharedBytes = 0;
  uint32_t localBytes = 0;
  /// The narrowest access that may reach shared memory, at most 4 bytes. Races
  /// are tracked in units of this size.
  uint32_t sharedGranule = 4;
  /// It has barriers that join only some warps, or uses the async proxy.
  bool synchronisesInParts = false;
  /// It has wgmma instructions, so the use of its registers is watched.
  bool hasProducts = false;

  uint64_t maxThreads = maxBlockThreads, maxRegisters = 256, minBlocks = 1;
  std::optional<Dim3> requiredBlock;
};

/// Sets each instruction's `rank` so that diverged lanes meet again where their
/// paths join, even if the join is laid out before one of the paths.
void rankInstructions(Kernel &kernel);

} // namespace emu

#endif // MOD_EMULATOR_PTX_KERNEL_H
