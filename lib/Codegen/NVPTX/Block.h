//===- Block.h - The code of one thread block -------------------*- C++ -*-===//
//
// Positions within a block are i32. Positions in a tensor are i64, as they are
// in a kernel's regions.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_CODEGEN_NVPTX_BLOCK_H
#define MOD_LIB_CODEGEN_NVPTX_BLOCK_H

#include "../Common/RegionVectorizer.h"

namespace mod::codegen::gpu {

inline constexpr int64_t warpSize = 32;
/// The widest access, which is also a row of what ldmatrix loads.
inline constexpr int64_t chunkBytes = 16;
/// What an A10, an L4 or an RTX card allows a block.
inline constexpr int64_t mostSharedBytes = 101376;

using kernel::Precision;
using kernel::TargetAttr;

inline int64_t getOperandBytes(TargetAttr target) {
  return target.getOperandType().getIntOrFloatBitWidth() / 8;
}

/// The arguments of one run of a region.
using Site = SmallVector<Lanes>;

class Block : public RegionVectorizer {
public:
  Block(Emitter &e, TargetAttr target, mlir::func::FuncOp kernel,
        ArrayRef<Val> arguments, Val shared, int64_t threads);

  /// An i32.
  Val index(int64_t value) const;
  /// The type that products take their operands in.
  mlir::Type getOperandType() const { return target.getOperandType(); }
  int64_t getOperandBytes() const { return gpu::getOperandBytes(target); }

  /// Sets aside shared memory at `sharedTop`, which may be set back to reuse
  /// it.
  Memory allocate(mlir::Type element, int64_t count);
  void barrier() const;

  /// Starts to copy a chunk from global to shared memory, or zeros if
  /// `isInside` is false.
  void startCopy(Memory to, Memory from, Val isInside = {}) const;
  /// Ends a group of this thread's copies.
  void commitCopies() const;
  /// Waits for all of this thread's groups but the latest `pending`. After a
  /// barrier, products may read those and its stores.
  void awaitCopies(int64_t pending) const;
  /// Orders ordinary accesses to shared memory before wgmma's and TMA's.
  void fenceProxies() const;

  /// Runs `body` on this block's share of `count` tiles, which makes it
  /// persistent: the grid need only fill the chip.
  void takeTiles(Val count, function_ref<void(Val tile)> body);

  /// Combines `value` over each aligned team of threads, for all of them. A
  /// team is a power of two up to a warp, or the whole block.
  Val reduce(nn::Reduction kind, Val value, int64_t team);
  struct Scan {
    Val before, total;
  };
  /// Sums an i32 over the threads ahead of this one, and over the block.
  Scan scan(Val value);

  /// Runs `region` at each of `sites`, and only then makes its stores, so that
  /// the loads overlap. Only threads for which `isWriter` holds store.
  void runTogether(mlir::Region &region, ArrayRef<Site> sites, int64_t lanes,
                   Val isWriter = {});
  /// Where `region` reads, if all it does is to load elements that follow each
  /// other along `argument`, without a guard.
  std::optional<Memory> findElement(mlir::Region &region, const Site &site,
                                    size_t argument);

  using RegionVectorizer::e;
  const TargetAttr target;
  const Precision precision;
  const int64_t threads;
  /// Whether its four warps multiply together.
  const bool isWarpgroup;
  /// This block's number in the grid, and this thread's place in the block.
  Val number, thread, warp, lane;
  int64_t sharedTop = 0, sharedBytes = 0;
  /// The threads that share a row's loops.
  int64_t rowTeam = 1;
  bool isPersistent = false;

private:
  Val emit(kernel::ReduceOp op) override;
  void emit(kernel::SweepOp op) override;
  void emit(kernel::StoreOp op, Width width) override;

  struct Store {
    Memory memory;
    /// `offsets` is null unless the lanes scatter.
    Val value, offsets;
  };
  SmallVector<Store> stores;
  Val shared;
};

/// One way to launch a kernel.
struct Variant {
  Dim blocks;
  int64_t threads;
  std::function<void(Block &)> emit;
};

/// From the largest tiles to the smallest.
SmallVector<Variant> getVariants(kernel::RowsOp op);
SmallVector<Variant> getVariants(kernel::MatMulOp op, TargetAttr target);
SmallVector<Variant> getVariants(kernel::OuterOp op, TargetAttr target);
SmallVector<Variant> getVariants(kernel::AttentionOp op);
SmallVector<Variant> getVariants(kernel::AttentionBackwardOp op,
                                 TargetAttr target);
SmallVector<Variant> getVariants(kernel::SelectOp op);

/// Between i32 and i64, for numbers that are not negative.
Val widen(Val position);
Val narrow(Val position);
/// Rounds floats to nearest.
Val roundTo(Val floats, mlir::Type element);

} // namespace mod::codegen::gpu

#endif // MOD_LIB_CODEGEN_NVPTX_BLOCK_H
