//===- Product.cpp - One tile of a matrix product -------------------------===//

#include "Product.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

/// The largest lets two blocks share an A100's multiprocessor. The smallest
/// cuts 128 routed rows of GPT-2 small into 96 blocks.
static constexpr Tiling tilings[] = {{128, 64, 4}, {64, 128, 4}, {32, 128, 4}};
static constexpr int64_t blockThreads = 4 * warpSize;

SmallVector<Variant>
gpu::getTiledVariants(const Dim &matrices, const Dim &rows, const Dim &columns,
                      const Dim &depth,
                      const std::function<void(Block &, Tiling)> &emit) {
  SmallVector<Variant> variants;
  for (Tiling tiling : tilings) {
    // A tile would be half empty, or its product less work than its epilogue.
    if (tiling.side > std::end(tilings)[-1].side &&
        (columns.isAtMost(tiling.side / 2) || depth.isAtMost(tiling.side / 2)))
      continue;
    Dim tiles = ceilDiv(rows, tiling.side) * ceilDiv(columns, tiling.side);
    variants.push_back(
        {matrices * tiles, blockThreads, [=](Block &b) { emit(b, tiling); }});
  }
  return variants;
}

/// Blocks go down a band of rows before across, so that those which run
/// together share their operands in L2.
Corner gpu::findTile(Block &b, int64_t side, Val rows, Val columns,
                     bool isOnlyMatrix) {
  constexpr int64_t bandTiles = 8;
  Val down = narrow(divideUp(rows, side));
  Val across = narrow(divideUp(columns, side));
  Val tile = b.number, matrix = b.e.integer(0);
  if (!isOnlyMatrix) {
    matrix = widen(tile / (down * across));
    tile = tile % (down * across);
  }
  Val top = tile / (across * bandTiles) * bandTiles;
  Val height = minimum(down - top, bandTiles), inBand = tile - top * across;
  return {matrix, widen(top + inBand % height) * side,
          widen(inBand / height) * side};
}

Product::Product(Block &b, Tiling tiling, Transposed transposed)
    : b(b), transposed(transposed), side(tiling.side),
      step(tiling.stepBytes / b.getOperandBytes()), stages(tiling.stages),
      operandsStart(b.sharedTop), warpRow(b.warp / 2 * (side / 2)),
      warpColumn(b.warp % 2 * (side / 2)),
      left(transposed == Left ? SharedTile(b, step, side, stages)
                              : SharedTile(b, side, step, stages)),
      right(transposed == Right ? SharedTile(b, side, step, stages)
                                : SharedTile(b, step, side, stages)) {}

void Product::multiply(Tile &sums, Val stage) {
  SharedTile a = left.getStage(stage), c = right.getStage(stage);
  for (int64_t k = 0; k < step; k += getMmaDepth(b)) {
    SmallVector<Fragment> rows;
    for (int64_t i = 0; i < side / 2; i += mmaRows)
      rows.push_back(transposed == Left ? loadLeftTransposed(a, warpRow, {k, i})
                                        : loadLeft(a, warpRow, {i, k}));
    for (int64_t j = 0; j < side / 2; j += 2 * mmaColumns)
      sums.addProduct(rows,
                      transposed == Right
                          ? loadRightTransposed(c, warpColumn, {j, k})
                          : loadRight(c, warpColumn, {k, j}),
                      j);
  }
}

Results Product::sum(Val depth, ArrayRef<Val> carried, Fill fill) {
  Emitter &e = b.e;
  Val steps = narrow(divideUp(depth, step));
  auto startStep = [&](Val i, const Vals &old) {
    Vals next = e.when(i < steps, old, [&] {
      return fill(left.getStage(i % stages), right.getStage(i % stages),
                  widen(i) * step, old);
    });
    b.commitCopies();
    return next;
  };

  Val zero = b.index(0), one = b.index(1);
  Tile sums(b, side / 2, side / 2);
  Vals all = e.loop(zero, b.index(stages - 1), one, carried, startStep);
  llvm::append_range(all, sums.values);
  all = e.loop(zero, steps, one, all, [&](Val i, const Vals &old) {
    b.awaitCopies(stages - 2);
    b.barrier(); // Step i has arrived, and the stage of step i - 1 is free.
    Vals next = startStep(i + (stages - 1),
                          Vals(ArrayRef(old).take_front(carried.size())));
    Tile more = sums.with(ArrayRef(old).drop_front(carried.size()));
    multiply(more, i % stages);
    llvm::append_range(next, more.values);
    return next;
  });

  b.barrier(); // The operands are free.
  b.sharedTop = operandsStart;
  Results results(b, side, side);
  results.store(sums.with(ArrayRef(all).drop_front(carried.size())), warpRow,
                warpColumn);
  b.barrier();
  return results;
}
