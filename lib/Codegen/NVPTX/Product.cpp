//===- Product.cpp - One tile of a matrix product -------------------------===//

#include "Product.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

/// The largest lets two blocks share an A100's multiprocessor. The smallest
/// cuts 128 routed rows of GPT-2 small into 96 blocks.
static constexpr Tiling squareTilings[] = {
    {128, 128, 64}, {64, 64, 128}, {32, 32, 128}};
/// Each keeps 24 KiB of the right in flight, and reads whole sectors.
static constexpr Tiling narrowTilings[] = {
    {16, 64, 128}, {16, 32, 256}, {16, 16, 512}};
static constexpr int64_t warps = 4, stages = 4;

ArrayRef<Tiling> gpu::getTilings(bool isNarrow) {
  return isNarrow ? narrowTilings : squareTilings;
}

/// The three products of f32 take so many registers that the largest tile must
/// be half as wide, and its steps a loop.
static bool isCrowded(Precision precision, Tiling tiling) {
  return precision == Precision::F32 && tiling.rows > 64;
}

Dim ProductSizes::countTiles(int64_t tileRows, int64_t tileColumns) const {
  return matrices * ceilDiv(rows, tileRows) * ceilDiv(columns, tileColumns);
}

Dim ProductSizes::expectTiles(int64_t tileRows, int64_t tileColumns) const {
  ProductSizes used = *this;
  used.rows = ceilDiv(rows * usedPercent, 100);
  return used.countTiles(tileRows, tileColumns);
}

ProductSizes gpu::getSizes(kernel::MatMulOp op) {
  Dim batches = getExtent(op.getBatches()), rows = getExtent(op.getRows());
  return {sharesRight(op) ? 1 : batches,
          sharesRight(op) ? batches * rows : rows, getExtent(op.getColumns()),
          getExtent(op.getDepth()), int64_t(op.getUsedPercent())};
}

ProductSizes gpu::getSizes(kernel::OuterOp op) {
  return {1, getExtent(op.getHeight()), getExtent(op.getColumns()),
          getExtent(op.getBatches()) * getExtent(op.getRows())};
}

/// A tile waits for the tensor cores or for L2, at about an A100's rates.
static Dim estimateCycles(TargetAttr target, Tiling tiling, const Dim &depth) {
  constexpr int64_t halfProducts = 1024, l2Bytes = 32, results = 16,
                    start = 500;
  int64_t bytes = getOperandBytes(target), area = tiling.rows * tiling.columns;
  int64_t passes = target.getPrecision() == Precision::F32 ? 6 : bytes / 2;
  int64_t step = std::max(area * passes / halfProducts,
                          (tiling.rows + tiling.columns) * bytes / l2Bytes);
  return depth * step + (area / results + start);
}

SmallVector<Variant>
gpu::getTiledVariants(TargetAttr target, const ProductSizes &sizes,
                      ArrayRef<Tiling> tilings,
                      const std::function<void(Block &, Tiling)> &emit) {
  SmallVector<Variant> variants;
  for (Tiling tiling : tilings) {
    if (isCrowded(target.getPrecision(), tiling))
      tiling.columns /= 2;
    variants.push_back({sizes.countTiles(tiling.rows, tiling.columns),
                        warps * warpSize,
                        [=](Block &b) { emit(b, tiling); },
                        {sizes.expectTiles(tiling.rows, tiling.columns),
                         estimateCycles(target, tiling, sizes.depth)}});
    variants.back().isOversized =
        tiling.columns > tilings.back().columns &&
        sizes.isDwarfedBy(tiling.rows, tiling.columns);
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

Product::Product(Block &b, Tiling tiling, Transposed transposed)
    : b(b), transposed(transposed), tiling(tiling),
      across(tiling.isNarrow() ? 1 : 2), deep(warps / (across * across)),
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
  int64_t stride = deep * getMmaDepth(b);
  // Unrolled, ptxas would load too far ahead, and spill.
  int64_t unrolled = isCrowded(b.precision, tiling) ? stride : step;
  auto multiplyFrom = [&](Val first, const Vals &old) {
    SharedTile a = transposed == Left
                       ? left.getStage(stage).from(first, warpRow)
                       : left.getStage(stage).from(warpRow, first);
    SharedTile c = transposed == Right
                       ? right.getStage(stage).from(warpColumn, first)
                       : right.getStage(stage).from(first, warpColumn);
    Tile more = sums.with(old);
    for (int64_t k = 0; k < unrolled; k += stride) {
      SmallVector<Fragment> rows;
      for (int64_t i = 0; i < tiling.rows / across; i += mmaRows)
        rows.push_back(transposed == Left ? loadLeftTransposed(a, {k, i})
                                          : loadLeft(a, {i, k}));
      for (int64_t j = 0; j < tiling.columns / across; j += 2 * mmaColumns)
        more.addProduct(rows,
                        transposed == Right ? loadRightTransposed(c, {j, k})
                                            : loadRight(c, {k, j}),
                        j);
    }
    return more.values;
  };
  Val first = warpPart * getMmaDepth(b);
  sums.values =
      unrolled == step
          ? multiplyFrom(first, sums.values)
          : keepRolled(b.e.loop(first, b.index(step), b.index(unrolled),
                                sums.values, multiplyFrom));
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
  Tile sums(b, tiling.rows / across, tiling.columns / across);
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
  return share(sums.with(ArrayRef(all).drop_front(carried.size())));
}

Results Product::share(const Tile &sums) {
  Results results(b, tiling.rows, tiling.columns, deep);
  results.store(sums, warpPart * tiling.rows + warpRow, warpColumn);
  b.barrier();
  return results;
}
