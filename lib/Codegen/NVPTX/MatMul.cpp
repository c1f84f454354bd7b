//===- MatMul.cpp - Matrix products on tensor cores -----------------------===//
//
// A block sums one tile of the result, and each of its warps a quarter:
//
//                        right: depth x columns
//                        +--------+--------+
//   left: rows x depth   | warp 0 | warp 1 |
//                        +--------+--------+
//                        | warp 2 | warp 3 |
//                        +--------+--------+
//
// Operands pass through a ring of stages in shared memory: while one is being
// multiplied, the copies to the others are in flight.
//
// A gather is only the address that a row is copied from. Rows in use are
// packed across batches, and a block whose tile lies past them exits at once.
// Every sum runs in order of depth, so results do not depend on the tiles.
//
//===----------------------------------------------------------------------===//

#include "Tile.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

namespace {
struct Tiling {
  /// A tile is square. A stage holds `stepBytes` of each row of the left.
  int64_t side, stepBytes, stages;
};

class MatMul {
public:
  MatMul(Block &b, kernel::MatMulOp op, Tiling tiling)
      : b(b), e(b.e), op(op), side(tiling.side),
        step(tiling.stepBytes / b.getOperandBytes()), stages(tiling.stages),
        warpRow(b.warp / 2 * (side / 2)), warpColumn(b.warp % 2 * (side / 2)) {}
  void emit();

private:
  void findTile();
  Val packRows();
  /// The batch and the row that row `i` of the tile is.
  Site getRow(Val i) const;
  void fillRight(const SharedTile &tile, Val firstDepth);
  void multiply(Tile &sums, const SharedTile &left, const SharedTile &right);
  Tile sumOverDepth();

  Block &b;
  Emitter &e;
  kernel::MatMulOp op;
  int64_t side, step, stages;
  Val warpRow, warpColumn;
  Val batch, firstRow, firstColumn, rowCount;
  /// Each row's batch and place in it, if a tile may span batches.
  std::optional<Memory> table;
};
} // namespace

/// The largest lets two blocks share an A100's multiprocessor. The smallest
/// cuts 128 routed rows of GPT-2 small into 96 blocks.
static constexpr Tiling tilings[] = {{128, 64, 4}, {64, 128, 4}, {32, 128, 4}};
static constexpr int64_t blockThreads = 4 * warpSize;

/// Blocks go down a band of rows before across, so that those which run
/// together share their operands in L2.
void MatMul::findTile() {
  constexpr int64_t bandTiles = 8;
  Val rows = b.get(op.getRows());
  if (op.getPacked())
    rows = rows * b.get(op.getBatches());
  Val down = narrow(divideUp(rows, side));
  Val across = narrow(divideUp(b.get(op.getColumns()), side));
  Val tile = b.number;
  batch = e.integer(0);
  if (!op.getPacked()) {
    batch = widen(tile / (down * across));
    tile = tile % (down * across);
  }
  Val top = tile / (across * bandTiles) * bandTiles;
  Val height = minimum(down - top, bandTiles), inBand = tile - top * across;
  firstRow = widen(top + inBand % height) * side;
  firstColumn = widen(inBand / height) * side;
}

/// Fills the table, and returns the rows in use in all batches. Rows of the
/// tile past those repeat the last.
Val MatMul::packRows() {
  Val wanted = firstRow + widen(b.thread), zero = e.integer(0);
  Vals found = e.loop(0, b.get(op.getBatches()), 1, {zero, zero, zero},
                      [&](Val next, Vals old) -> Vals {
                        Val count = b.run(op.getLimit(), {next})[0];
                        Val isReached = (count > 0) & (old[0] <= wanted);
                        Val row = minimum(wanted - old[0], count - 1);
                        return {old[0] + count, select(isReached, next, old[1]),
                                select(isReached, row, old[2])};
                      });
  table = b.allocate(e.getI32Type(), 2 * side);
  e.when(b.thread < side, [&] {
    (*table + b.thread).store(narrow(found[1]));
    (*table + side + b.thread).store(narrow(found[2]));
  });
  b.barrier();
  return found[0];
}

Site MatMul::getRow(Val i) const {
  if (!table)
    return {batch, firstRow + widen(minimum(i, rowCount - 1))};
  Val ownBatch = (*table + i).load();
  return {widen(ownBatch), widen((*table + side + i).load())};
}

void MatMul::fillRight(const SharedTile &tile, Val firstDepth) {
  Val depth = b.get(op.getDepth());
  if (!op.getPacked()) {
    TileLoader loader(tile, op.getRhs(), b.get(op.getColumns()), [&](Val i) {
      Val k = firstDepth + widen(getDepthOfRow(b, i));
      return TileLoader::Row{{batch, minimum(k, depth - 1)}, k < depth};
    });
    return loader.fill(tile, firstColumn);
  }
  Val panelSize = divideUp(depth, panelDepth) * (panelDepth * panelWidth);
  Val own = getDepthOfRow(b, tile.ownRow) * panelWidth + tile.ownColumn;
  Memory first =
      b.getMemory(op.getPacked()) + firstColumn / panelWidth * panelSize +
      firstColumn % panelWidth + widen(own) + firstDepth * panelWidth;
  tile.forOwnChunks([&](Offset offset) {
    b.startCopy(tile.getOwnChunk(offset),
                first + (offset.rows * panelWidth + offset.columns));
  });
}

void MatMul::multiply(Tile &sums, const SharedTile &left,
                      const SharedTile &right) {
  for (int64_t k = 0; k < step; k += getMmaDepth(b)) {
    SmallVector<Fragment> rows;
    for (int64_t row = 0; row < side / 2; row += mmaRows)
      rows.push_back(loadLeft(left, warpRow, {row, k}));
    for (int64_t column = 0; column < side / 2; column += 2 * mmaColumns)
      sums.addProduct(rows, loadRight(right, warpColumn, {k, column}), column);
  }
}

Tile MatMul::sumOverDepth() {
  SharedTile left(b, side, step, stages), right(b, step, side, stages);
  Val depth = b.get(op.getDepth()), steps = narrow(divideUp(depth, step));
  TileLoader leftLoader(left, op.getLhs(), depth,
                        [&](Val i) { return TileLoader::Row{getRow(i), {}}; });
  auto startStep = [&](Val i) {
    e.when(i < steps, [&] {
      leftLoader.fill(left.getStage(i % stages), widen(i) * step);
      fillRight(right.getStage(i % stages), widen(i) * step);
    });
    b.commitCopies();
  };

  Val zero = b.index(0), one = b.index(1);
  e.loop(zero, b.index(stages - 1), one, startStep);
  Tile sums(b, side / 2, side / 2);
  return sums.with(e.loop(zero, steps, one, sums.values, [&](Val i, Vals old) {
    b.awaitCopies(stages - 2);
    b.barrier(); // Step i has arrived, and the stage of step i - 1 is free.
    startStep(i + (stages - 1));
    Tile next = sums.with(old);
    multiply(next, left.getStage(i % stages), right.getStage(i % stages));
    return next.values;
  }));
}

void MatMul::emit() {
  findTile();
  bool spansBatches = op.getPacked() && getExtent(op.getBatches()) != 1;
  Val rows = spansBatches ? packRows() : b.run(op.getLimit(), {batch})[0];
  e.when(firstRow < rows, [&] {
    rowCount = narrow(minimum(rows - firstRow, side));
    int64_t operands = b.sharedTop;
    Tile sums = sumOverDepth();

    b.barrier(); // The results take the operands' place.
    b.sharedTop = operands;
    Results results(b, side, side);
    results.store(sums, warpRow, warpColumn);
    b.barrier();
    results.finish(op.getEpilogue(), rowCount, firstColumn,
                   b.get(op.getColumns()), [&](Val i) { return getRow(i); });
  });
}

SmallVector<Variant> gpu::getVariants(kernel::MatMulOp op) {
  Dim batches = getExtent(op.getBatches()), rows = getExtent(op.getRows());
  Dim columns = getExtent(op.getColumns());
  SmallVector<Variant> variants;
  for (Tiling tiling : tilings) {
    // A tile would be half empty, or its product less work than its epilogue.
    if (tiling.side > std::end(tilings)[-1].side &&
        (columns.isAtMost(tiling.side / 2) ||
         getExtent(op.getDepth()).isAtMost(tiling.side / 2)))
      continue;
    Dim down = op.getPacked() ? ceilDiv(batches * rows, tiling.side)
                              : batches * ceilDiv(rows, tiling.side);
    variants.push_back({down * ceilDiv(columns, tiling.side), blockThreads,
                        [=](Block &b) { MatMul(b, op, tiling).emit(); }});
  }
  return variants;
}
