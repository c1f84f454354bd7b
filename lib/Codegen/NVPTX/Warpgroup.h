//===- Warpgroup.h - Products on the tensor cores of sm_90a -----*- C++ -*-===//
//
// wgmma multiplies 64 rows with all four warps, straight from shared memory.
// Each warp gets 16 of the rows, in the registers that mma.sync would use, and
// a SharedTile's permutation is the hardware's swizzle. So only the products
// differ from sm_80's.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_CODEGEN_NVPTX_WARPGROUP_H
#define MOD_LIB_CODEGEN_NVPTX_WARPGROUP_H

#include "Tile.h"

namespace mod::codegen::gpu {

inline constexpr int64_t warpgroupRows = 64;

/// Collects steps of products, and runs them as one group.
class Warpgroup {
public:
  /// Each 16 rows of `sums` are this warp's share of 64.
  Warpgroup(Block &b, Tile &sums, int64_t columns)
      : b(b), sums(sums), columns(columns) {}

  /// Where a step of an operand begins. A tile is [row or column][depth],
  /// unless it `isByDepth`.
  struct Shared {
    const SharedTile &tile;
    int64_t position, depth;
    bool isByDepth;
  };
  /// Adds to the 64 rows from `left.position` on.
  void add(const Shared &left, const Shared &right);
  /// Adds to the first 64.
  void add(const Fragment &left, const Shared &right);
  /// Issues the steps, and waits for them.
  void run();

private:
  std::string addInput(Val value, char constraint);
  std::string describe(const Shared &operand);
  void addStep(int64_t row, StringRef left, const Shared &right,
               StringRef leftFlag);

  Block &b;
  Tile &sums;
  int64_t columns;
  std::string steps, constraints;
  SmallVector<mlir::Value> inputs;
};

} // namespace mod::codegen::gpu

#endif // MOD_LIB_CODEGEN_NVPTX_WARPGROUP_H
