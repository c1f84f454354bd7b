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
  /// it. By default it begins at the first bank.
  Memory allocate(mlir::Type element, int64_t count, int64_t alignment = 128);
  void barrier() const;
  void warpBarrier() const;

  /// Starts to copy a chunk from global to shared memory, or zeros if
  /// `isInside` is false.
  void startCopy(Memory to, Memory from, Val isInside = {}) const;
  /// Ends a group of this thread's copies.
  void commitCopies() const;
  /// Waits for all of this thread's groups but the latest `pending`.
  void awaitCopies(int64_t pending) const;

  /// Runs `body` on this block's share of the tiles from `first` to `end`,
  /// which makes it persistent: the grid need only fill the chip.
  Vals takeTiles(Val first, Val end, ArrayRef<Val> initial,
                 function_ref<Vals(Val tile, Vals)> body);
  Val countBlocks() const;
  /// A parameter for a tensor map. Scratch memory is asked for after those.
  Val addMap(kernel::TensorMapAttr map);
  /// The memory of all blocks, with `bytes` for each.
  Memory addScratch(int64_t bytes);

  /// The `value` of another lane. The whole warp must ask.
  Val getFromLane(Val value, Val source) const;
  /// Sums an i32 over the lanes up to this one.
  Val scanWarp(Val value) const;
  /// Combines `value` over each aligned team of threads, for all of them. A
  /// team is a power of two up to a warp, or the whole block.
  Val reduce(nn::Reduction kind, Val value, int64_t team);
  struct Scan {
    Val before, total;
  };
  /// Sums an integer over the threads ahead of this one, and over the block.
  Scan scan(Val value);
  /// Whether this is the last of `count` blocks to get here with `counter`,
  /// which is then 0 again. If so, it may read all that they have written.
  Val arrivesLast(Memory counter, Val count);

  struct Store {
    void write() const;

    Memory memory;
    /// `offsets` is null unless the lanes scatter.
    Val value, offsets;
  };
  /// Runs `region` at each of `sites`, but for its stores.
  SmallVector<Store> runUpToStores(mlir::Region &region, ArrayRef<Site> sites,
                                   int64_t lanes);
  /// Only then makes the stores, so that the loads overlap. Only threads for
  /// which `isWriter` holds store.
  void runTogether(mlir::Region &region, ArrayRef<Site> sites, int64_t lanes,
                   Val isWriter = {});
  /// Where `region` reads, if all it does is to load elements that follow each
  /// other along `argument`, without a guard.
  std::optional<Memory> findElement(mlir::Region &region, const Site &site,
                                    size_t argument);

  using RegionVectorizer::e;
  const TargetAttr target;
  const Precision precision;
  /// The threads that run the code at hand: at first, the whole block.
  int64_t threads;
  /// This block's number in the grid, and this thread's place among `threads`.
  Val number, thread, warp, lane;
  int64_t sharedTop = 0, sharedBytes = 0;
  /// The threads that share a row's loops.
  int64_t rowTeam = 1;
  bool isPersistent = false;
  int64_t scratchBytes = 0;
  SmallVector<mlir::Attribute> maps;

private:
  Val emit(kernel::ReduceOp op) override;
  void emit(kernel::SweepOp op) override;
  void emit(kernel::StoreOp op, Width width) override;

  Val addParameter(mlir::Type type, ArrayRef<mlir::NamedAttribute> attributes);

  SmallVector<Store> stores;
  Val shared;
};

/// One way to launch a kernel.
struct Variant {
  Dim blocks;
  int64_t threads;
  std::function<void(Block &)> emit;
  /// Among several: the tiles that are expected to have work, and the cycles
  /// that a multiprocessor spends on each.
  Shape estimate = {};
  /// The blocks that must fit a multiprocessor's registers.
  int64_t together = 1;
  /// Whether its tiles are so large for the sizes that it is not worth
  /// compiling.
  bool isOversized = false;
};

/// From the largest tiles to the smallest.
SmallVector<Variant> getVariants(kernel::RowsOp op);
SmallVector<Variant> getVariants(kernel::MatMulOp op, TargetAttr target);
SmallVector<Variant> getVariants(kernel::OuterOp op, TargetAttr target);
SmallVector<Variant> getVariants(kernel::AttentionOp op, TargetAttr target);
SmallVector<Variant> getVariants(kernel::AttentionBackwardOp op,
                                 TargetAttr target);
SmallVector<Variant> getVariants(kernel::AttentionStepOp op);
SmallVector<Variant> getVariants(kernel::SelectOp op);
SmallVector<Variant> getVariants(kernel::JoinOp op);
SmallVector<Variant> getVariants(kernel::ExpandOp op);
SmallVector<Variant> getVariants(kernel::SampleOp op);
/// For a narrow product whose packed matrix holds codes.
SmallVector<Variant> getCodedVariants(kernel::MatMulOp op);

/// Between i32 and i64, for numbers that are not negative.
Val widen(Val position);
Val narrow(Val position);
/// Rounds floats to nearest.
Val roundTo(Val floats, mlir::Type element);
/// Forbids ptxas to unroll the loop that gave these results, and any inside it.
Vals keepRolled(Vals results);

} // namespace mod::codegen::gpu

#endif // MOD_LIB_CODEGEN_NVPTX_BLOCK_H
