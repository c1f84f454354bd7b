//===- Product.cpp - One tile of a matrix product -------------------------===//

#include "Product.h"

#include "Warpgroup.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

/// The largest lets two blocks share an A100's multiprocessor. The smallest
/// cuts 128 routed rows of GPT-2 small into 96 blocks.
static constexpr Tiling squareTilings[] = {
    {128, 128, 64}, {64, 64, 128}, {32, 32, 128}};
static constexpr Tiling warpgroupTilings[] = {
    {128, 128, 64}, {64, 64, 128}, {64, 32, 128}};
/// Each keeps 24 KiB of the right in flight, and reads whole sectors.
static constexpr Tiling narrowTilings[] = {
    {16, 64, 128}, {16, 32, 256}, {16, 16, 512}};
static constexpr int64_t warps = 4, stages = 4;

ArrayRef<Tiling> gpu::getTilings(TargetAttr target, bool isNarrow) {
  return isNarrow            ? narrowTilings
         : target.hasWgmma() ? warpgroupTilings
                             : squareTilings;
}

SmallVector<Variant>
gpu::getTiledVariants(const Dim &matrices, const Dim &rows, const Dim &columns,
                      const Dim &depth, ArrayRef<Tiling> tilings,
                      const std::function<void(Block &, Tiling)> &emit) {
  SmallVector<Variant> variants;
  for (Tiling tiling : tilings) {
    // A tile would be half empty, or its product less work than its epilogue.
    if (tiling.columns > tilings.back().columns &&
        (columns.isAtMost(tiling.columns / 2) ||
         depth.isAtMost(tiling.rows / 2)))
      continue;
    Dim tiles = ceilDiv(rows, tiling.rows) * ceilDiv(columns, tiling.columns);
    variants.push_back({matrices * tiles, warps * warpSize,
                        [=](Block &b) { emit(b, tiling); }});
  }
  return variants;
}

/// Blocks go down a band of rows before across, so that those which run
/// together share their operands in L2.
Corner gpu::findTile(Val tile, Tiling tiling, Val rows, Val columns,
                     bool isOnlyMatrix) {
  constexpr int64_t bandTiles = 8;
  Val down = narrow(divideUp(rows, tiling.rows));
  Val across = narrow(divideUp(columns, tiling.columns));
  Val matrix = kernel::makeInteger(*tile.builder, 0);
  if (!isOnlyMatrix) {
    matrix = widen(tile / (down * across));
    tile = tile % (down * across);
  }
  Val top = tile / (across * bandTiles) * bandTiles;
  Val height = minimum(down - top, bandTiles), inBand = tile - top * across;
  return {matrix, widen(top + inBand % height) * tiling.rows,
          widen(inBand / height) * tiling.columns};
}

Product::Product(Block &b, Tiling tiling, Transposed transposed, bool usesTma)
    : b(b), transposed(transposed), tiling(tiling),
      isWarpgroup(b.isWarpgroup && !tiling.isNarrow()),
      across(tiling.isNarrow() ? 1 : 2), deep(warps / (across * across)),
      bulkCopies(usesTma ? std::make_optional<BulkCopies>(b, stages)
                         : std::nullopt),
      step(tiling.stepBytes / b.getOperandBytes()), operandsStart(b.sharedTop),
      warpRow(b.warp / across % across * (tiling.rows / across)),
      warpColumn(b.warp % across * (tiling.columns / across)),
      warpPart(b.warp % deep),
      left(transposed == Left ? SharedTile(b, step, tiling.rows, stages)
                              : SharedTile(b, tiling.rows, step, stages)),
      right(transposed == Right ? SharedTile(b, tiling.columns, step, stages)
                                : SharedTile(b, step, tiling.columns, stages)) {
}

void Product::multiply(Tile &sums, Val stage) {
  Val first = warpPart * getMmaDepth(b);
  SharedTile a = transposed == Left ? left.getStage(stage).from(first, warpRow)
                                    : left.getStage(stage).from(warpRow, first);
  SharedTile c = transposed == Right
                     ? right.getStage(stage).from(warpColumn, first)
                     : right.getStage(stage).from(first, warpColumn);
  for (int64_t k = 0; k < step; k += deep * getMmaDepth(b)) {
    SmallVector<Fragment> rows;
    for (int64_t i = 0; i < tiling.rows / across; i += mmaRows)
      rows.push_back(transposed == Left ? loadLeftTransposed(a, {k, i})
                                        : loadLeft(a, {i, k}));
    for (int64_t j = 0; j < tiling.columns / across; j += 2 * mmaColumns)
      sums.addProduct(rows,
                      transposed == Right ? loadRightTransposed(c, {j, k})
                                          : loadRight(c, {k, j}),
                      j);
  }
}

void Product::multiplyTogether(Tile &sums, Val stage) {
  SharedTile a = left.getStage(stage), c = right.getStage(stage);
  Warpgroup products(b, sums, tiling.columns);
  for (int64_t k = 0; k < step; k += getMmaDepth(b))
    for (int64_t row = 0; row < tiling.rows; row += warpgroupRows)
      products.add({a, row, k, transposed == Left},
                   {c, 0, k, transposed != Right});
  products.run();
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
  Tile sums = isWarpgroup
                  ? Tile(b, tiling.rows / warps, tiling.columns)
                  : Tile(b, tiling.rows / across, tiling.columns / across);
  Vals all = e.loop(zero, b.index(stages - 1), one, carried, startStep);
  llvm::append_range(all, sums.values);
  all = e.loop(zero, steps, one, all, [&](Val i, const Vals &old) {
    b.awaitCopies(stages - 2);
    b.barrier(); // Step i has arrived, and the stage of step i - 1 is free.
    Vals next = startStep(i + (stages - 1),
                          Vals(ArrayRef(old).take_front(carried.size())));
    Tile more = sums.with(ArrayRef(old).drop_front(carried.size()));
    if (bulkCopies)
      bulkCopies->await(i);
    if (isWarpgroup)
      multiplyTogether(more, i % stages);
    else
      multiply(more, i % stages);
    llvm::append_range(next, more.values);
    return next;
  });

  b.barrier(); // The operands are free.
  if (bulkCopies)
    bulkCopies->finish();
  b.sharedTop = operandsStart;
  return share(sums.with(ArrayRef(all).drop_front(carried.size())));
}

void Product::startBulkCopies(Val firstDepth,
                              ArrayRef<BulkCopies::Range> ranges) const {
  if (bulkCopies)
    bulkCopies->start(narrow(firstDepth / step), ranges);
}

Results Product::share(const Tile &sums) {
  Results results(b, tiling.rows, tiling.columns, deep);
  if (isWarpgroup) {
    Tile part(b, mmaRows, tiling.columns);
    size_t size = part.values.size();
    for (int64_t i = 0; i < tiling.rows / warpgroupRows; ++i)
      results.store(part.with(ArrayRef(sums.values).slice(i * size, size)),
                    b.warp * mmaRows + i * warpgroupRows, b.index(0));
  } else {
    results.store(sums, warpPart * tiling.rows + warpRow, warpColumn);
  }
  b.barrier();
  return results;
}
