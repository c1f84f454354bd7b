//===- MatMul.cpp - Matrix products on tensor cores -----------------------===//
//
// A block sums one tile, as in Product.h. A gather is only the address that a
// row is copied from. Where batches share the right operand, their rows in use
// are packed, and a block whose tile lies past them exits at once.
//
// On sm_90a, weights come by TMA, and blocks are persistent: they take turns at
// just the tiles in use.
//
//===----------------------------------------------------------------------===//

#include "Product.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

namespace {
class MatMul {
public:
  MatMul(Block &b, kernel::MatMulOp op, Tiling tiling)
      : b(b), e(b.e), op(op), tiling(tiling), columns(b.get(op.getColumns())),
        depth(b.get(op.getDepth())) {}
  void emit();

private:
  Val packRows();
  /// The batch and the row that row `i` of the tile is.
  Site getRow(Val i) const;
  bool usesTma() {
    return op.getPacked() && b.isWarpgroup && !tiling.isNarrow() &&
           tiling.columns >= panelWidth;
  }
  /// Where the panel of `column` has the row `k`.
  Memory getPanelRow(Val column, Val k);
  void fillRight(const SharedTile &tile, Val firstDepth);
  void fillByTma(const Product &product, const SharedTile &tile,
                 Val firstDepth);
  Results sumOverDepth();
  void emitTile(Val tile, Val bound);

  Block &b;
  Emitter &e;
  kernel::MatMulOp op;
  Tiling tiling;
  int64_t panelDepth = b.target.getFloatFormat().getRows();
  int64_t panelWidth = b.target.getFloatFormat().getColumns();
  Val columns, depth, rowCount;
  Corner corner;
  /// Each row's batch and place in it, if a tile may span batches.
  std::optional<Memory> table;
};
} // namespace

static bool sharesRight(kernel::MatMulOp op) {
  return op.getPacked() || op.getShared();
}

/// Fills the table, and returns the rows in use in all batches. Rows of the
/// tile past those repeat the last.
Val MatMul::packRows() {
  Val wanted = corner.row + widen(b.thread), zero = e.integer(0);
  Vals found = e.loop(0, b.get(op.getBatches()), 1, {zero, zero, zero},
                      [&](Val next, Vals old) -> Vals {
                        Val count = b.run(op.getLimit(), {next})[0];
                        Val isReached = (count > 0) & (old[0] <= wanted);
                        Val row = minimum(wanted - old[0], count - 1);
                        return {old[0] + count, select(isReached, next, old[1]),
                                select(isReached, row, old[2])};
                      });
  table = b.allocate(e.getI32Type(), 2 * tiling.rows);
  e.when(b.thread < tiling.rows, [&] {
    (*table + b.thread).store(narrow(found[1]));
    (*table + tiling.rows + b.thread).store(narrow(found[2]));
  });
  b.barrier();
  return found[0];
}

Site MatMul::getRow(Val i) const {
  if (!table)
    return {corner.matrix, corner.row + widen(minimum(i, rowCount - 1))};
  Val ownBatch = (*table + i).load();
  return {widen(ownBatch), widen((*table + tiling.rows + i).load())};
}

Memory MatMul::getPanelRow(Val column, Val k) {
  Val panelSize = divideUp(depth, panelDepth) * (panelDepth * panelWidth);
  return b.getMemory(op.getPacked()) + column / panelWidth * panelSize +
         k * panelWidth;
}

/// Each strip is a range of one panel. A strip past the last panel repeats it.
void MatMul::fillByTma(const Product &product, const SharedTile &tile,
                       Val firstDepth) {
  SmallVector<BulkCopies::Range> strips;
  for (int64_t i = 0; i < tile.columns; i += panelWidth)
    strips.push_back(
        {tile.getMemory() + b.index(i * tile.rows),
         getPanelRow(minimum(corner.column + i, columns - 1), firstDepth),
         tile.rows * panelWidth * b.getOperandBytes()});
  product.startBulkCopies(firstDepth, strips);
}

void MatMul::fillRight(const SharedTile &tile, Val firstDepth) {
  if (!op.getPacked()) {
    TileLoader loader(tile, op.getRhs(), columns, [&](Val i) {
      Val k = firstDepth + widen(getDepthOfRow(b, i));
      return TileLoader::Row{{corner.matrix, minimum(k, depth - 1)}, k < depth};
    });
    return loader.fill(tile, corner.column);
  }
  Val ownDepth = getDepthOfRow(b, tile.ownRow);
  Val ownColumn = narrow(corner.column % panelWidth) + tile.ownColumn;
  if (b.isWarpgroup) // The panel's swizzle.
    ownColumn = ownColumn ^ ownDepth % 8 * tile.chunk;
  Memory first = getPanelRow(corner.column, firstDepth) +
                 widen(ownDepth * panelWidth + ownColumn);
  tile.forOwnChunks([&](Offset offset) {
    // A step that is deeper than a panel's padding may pass its end.
    Val isInside = tile.rows > panelDepth
                       ? firstDepth + widen(ownDepth) + offset.rows < depth
                       : Val();
    b.startCopy(tile.getOwnChunk(offset),
                first + (offset.rows * panelWidth + offset.columns), isInside);
  });
}

Results MatMul::sumOverDepth() {
  bool isTransposed = op.getTransposed() && !op.getPacked();
  Product product(b, tiling, isTransposed ? Product::Right : Product::Neither,
                  usesTma());
  TileLoader rows(product.left, op.getLhs(), depth, [&](Val i) {
    // Repeating a narrow tile's last row would cost as much as the right does.
    return TileLoader::Row{getRow(i), tiling.isNarrow() ? i < rowCount : Val()};
  });
  auto getColumn = [&](Val i) {
    Val column = minimum(corner.column + widen(i), columns - 1);
    return TileLoader::Row{{corner.matrix, column}, {}};
  };
  std::optional<TileLoader> transposed;
  if (isTransposed)
    transposed.emplace(product.right, op.getRhs(), depth, getColumn,
                       /*argument=*/1);
  return product.sum(depth, {},
                     [&](const SharedTile &left, const SharedTile &right,
                         Val firstDepth, const Vals &) {
                       rows.fill(left, firstDepth);
                       if (transposed)
                         transposed->fill(right, firstDepth);
                       else if (usesTma())
                         fillByTma(product, right, firstDepth);
                       else
                         fillRight(right, firstDepth);
                       return Vals();
                     });
}

void MatMul::emitTile(Val tile, Val bound) {
  corner = findTile(tile, tiling, bound, columns, sharesRight(op));
  bool spansBatches = sharesRight(op) && getExtent(op.getBatches()) != 1;
  Val rows =
      spansBatches ? packRows() : b.run(op.getLimit(), {corner.matrix})[0];
  e.when(corner.row < rows, [&] {
    rowCount = narrow(minimum(rows - corner.row, tiling.rows));
    sumOverDepth().finish(op.getEpilogue(), rowCount, corner.column, columns,
                          [&](Val i) { return getRow(i); });
  });
}

void MatMul::emit() {
  Val batches = b.get(op.getBatches()), bound = b.get(op.getRows());
  if (!usesTma())
    return emitTile(b.number, sharesRight(op) ? bound * batches : bound);
  Val rows = b.countRows(op.getBatches(), op.getLimit());
  b.takeTiles(
      narrow(divideUp(rows, tiling.rows) * divideUp(columns, tiling.columns)),
      [&](Val tile) { emitTile(tile, rows); });
}

SmallVector<Variant> gpu::getVariants(kernel::MatMulOp op, TargetAttr target) {
  Dim batches = getExtent(op.getBatches()), rows = getExtent(op.getRows());
  return getTiledVariants(
      sharesRight(op) ? 1 : batches, sharesRight(op) ? batches * rows : rows,
      getExtent(op.getColumns()), getExtent(op.getDepth()),
      getTilings(target, op.getNarrow()),
      [=](Block &b, Tiling tiling) { MatMul(b, op, tiling).emit(); });
}
