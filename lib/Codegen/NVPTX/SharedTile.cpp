//===- SharedTile.cpp - Operands in shared memory -------------------------===//

#include "SharedTile.h"

#include <numeric>

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

/// The chunks that span the banks.
static constexpr int64_t bankChunks = 8;

SharedTile::SharedTile(Block &b, int64_t rows, int64_t columns, int64_t stages)
    : b(b), rows(rows), columns(columns),
      chunk(chunkBytes / b.getOperandBytes()),
      strip(std::gcd(columns, bankChunks * chunk)),
      ownRow(b.thread / (strip / chunk)),
      ownColumn(b.thread % (strip / chunk) * chunk),
      memory(b.allocate(b.getOperandType(), stages * rows * columns)) {}

SharedTile SharedTile::getStage(Val stage) const {
  SharedTile tile = *this;
  Memory bytes = memory.as(b.e.getI8Type());
  tile.memory = (bytes + stage * (rows * columns * b.getOperandBytes()))
                    .as(memory.element);
  return tile;
}

Memory SharedTile::at(Val row, Val column, Offset offset) const {
  int64_t across = strip / chunk, size = b.getOperandBytes();
  Val swizzle = row / (bankChunks / across) % across * chunk;
  Val own = column / strip * (rows * strip) + row * strip +
            (column % strip ^ swizzle);
  int64_t far = offset.columns / strip * (rows * strip) + offset.rows * strip;
  Memory bytes =
      memory.as(b.e.getI8Type()) + (own * size ^ offset.columns % strip * size);
  return (bytes + b.index(far * size)).as(memory.element);
}

void SharedTile::forOwnChunks(function_ref<void(Offset, Memory)> body) const {
  auto visit = [&] {
    for (int64_t row = 0; row < rows; row += getRowsAtOnce())
      for (int64_t column = 0; column < columns; column += strip)
        body({row, column},
             at(ownRow, ownColumn, {row, column}).alignedTo(chunkBytes));
  };
  if (rows < getRowsAtOnce())
    b.e.when(ownRow < rows, visit);
  else
    visit();
}

TileLoader::TileLoader(const SharedTile &shape, mlir::Region &region, Val width,
                       function_ref<Row(Val)> getRow)
    : b(shape.b), region(region), width(width),
      piece(std::gcd(width.getConstant().value_or(1), shape.chunk)),
      isRagged(width.getConstant().value_or(1) % shape.columns != 0) {
  for (int64_t row = 0; row < shape.rows; row += shape.getRowsAtOnce())
    rows.push_back(getRow(shape.ownRow + row));
  for (const Row &row : rows) {
    Site site = row.site;
    site.push_back(Lanes::from(widen(shape.ownColumn), shape.chunk));
    std::optional<Memory> source = b.findElement(region, site);
    if (source && source->element == b.getOperandType() &&
        source->alignment >= chunkBytes && piece == shape.chunk)
      sources.push_back(*source);
  }
}

Val TileLoader::isInside(const Row &row, Val column) const {
  if (!isRagged)
    return row.isInside;
  return row.isInside ? row.isInside & (column < width) : column < width;
}

Val TileLoader::compute(const Row &row, Val column, int64_t count) const {
  Site site = row.site;
  site.push_back(
      Lanes::from(isRagged ? minimum(column, width - count) : column, count));
  Val elements = b.run(region, site, count > 1 ? count : 0)[0];
  if (Val inside = isInside(row, column))
    elements = select(inside, elements, 0);
  return roundTo(elements, b.getOperandType());
}

void TileLoader::fill(const SharedTile &tile, Val firstColumn) const {
  Val ownColumn = firstColumn + widen(tile.ownColumn);
  if (!sources.empty())
    return tile.forOwnChunks([&](Offset offset, Memory to) {
      int64_t i = offset.rows / tile.getRowsAtOnce();
      b.startCopy(to, sources[i] + firstColumn + offset.columns,
                  isInside(rows[i], ownColumn + offset.columns));
    });
  b.e.loop(0, tile.chunk, piece, [&](Val i) {
    tile.forOwnChunks([&](Offset offset, Memory to) {
      Val elements = compute(rows[offset.rows / tile.getRowsAtOnce()],
                             ownColumn + i + offset.columns, piece);
      (to + narrow(i)).alignedTo(piece * b.getOperandBytes()).store(elements);
    });
  });
}
