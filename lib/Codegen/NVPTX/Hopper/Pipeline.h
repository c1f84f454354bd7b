//===- Pipeline.h - Tiles of a product, through a ring ----------*- C++ -*-===//
//
// Two consumers share each tile, 64 rows each, or else take whole tiles in
// turn. Then one's epilogue overlaps the other's products:
//
//   producer     | tile 0 | tile 1 | tile 2 | tile 3 |
//   consumer 0     | sum 0  | finish | sum 2  | finish |
//   consumer 1              | sum 1  | finish | sum 3  |
//
// A step's products stay in flight while the next are issued.
//
// The depth may be cut into parts. Each is summed from zero, and those sums are
// added in order. So one consumer may sum them all, or where tiles are few, a
// block each: the results have the same bits.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_CODEGEN_NVPTX_HOPPER_PIPELINE_H
#define MOD_LIB_CODEGEN_NVPTX_HOPPER_PIPELINE_H

#include "../Product.h"
#include "Epilogue.h"
#include "TensorMap.h"

namespace mod::codegen::gpu::hopper {

/// A stage holds a row of 128 bytes for each row and column.
inline constexpr int64_t stageDepth = 64;

struct Schedule {
  int64_t rows, columns;
  bool takesTurns;
  /// Whether blocks may share out the parts of the depth.
  bool splits = false;
};

/// How a product gets its operands, whatever the schedule.
struct Sources {
  /// Those that the TMA can find.
  std::optional<Strided> left, right;
  Loading loading;
  /// Of the depth.
  int64_t parts = 1;
};

/// A variant for each schedule that such a producer can feed.
SmallVector<Variant>
getScheduledVariants(const ProductSizes &sizes, const Sources &sources,
                     const std::function<void(Block &, Schedule)> &emit);

class Pipeline {
public:
  Pipeline(Block &b, Schedule schedule, Product::Transposed transposed,
           int64_t parts = 1);

  /// What the producer fills, for the step that begins at `depth`.
  struct Stage {
    SharedTile left, right;
    Val depth;
    const Delivery &delivery;
  };
  using Fill = function_ref<void(const Stage &)>;
  /// Prepares for a tile, and calls `forSteps` once.
  using Produce =
      function_ref<void(Val tile, function_ref<void(Fill)> forSteps)>;
  /// Where a warp's 16 rows of a tile go, from `row` on, as any i32s. This
  /// overlaps the last products.
  using Locate = function_ref<Vals(Val tile, Val row)>;
  using Finish = function_ref<void(ArrayRef<Val> place, const Tile &sums)>;
  /// If the producer `startsGathers`, the consumers fence them.
  void run(Loading loading, bool startsGathers, Val tiles, Val depth,
           Produce produce, Locate locate, Finish finish);

private:
  /// A tile's steps from `first` to `end`: all of them, or one part's.
  struct Work {
    Val tile, first, end;
  };
  Work getWork(Val item) const;
  void runProducer(Produce produce);
  void runConsumer(Locate locate, Finish finish);
  /// The sums of `count` steps of the ring.
  Tile sumSteps(Val first, Val count, function_ref<void()> onceIssued);
  Tile sumWork(const Work &work, Val first, function_ref<void()> onceIssued);
  /// Replaces a part's sums by all parts', and says whether this warp did so.
  Val combineParts(Val item, Tile &sums);

  Block &b;
  Emitter &e;
  Schedule schedule;
  Product::Transposed transposed;
  int64_t parts, stages;
  bool fences = false;
  /// `shares` items make a tile.
  Val items, shares, steps, partSteps;
  Memory scratch;

public:
  const SharedTile left, right;
  const Epilogue epilogue;
  const Ring ring;
};

} // namespace mod::codegen::gpu::hopper

#endif // MOD_LIB_CODEGEN_NVPTX_HOPPER_PIPELINE_H
