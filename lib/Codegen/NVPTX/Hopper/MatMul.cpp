//===- MatMul.cpp - Matrix products on sm_90a -----------------------------===//
//
// The rows in use are packed across the batch, each sequence's in whole
// granules of 16. So a warp's rows are one sequence's, and a granule is a box
// for the TMA. A tile that lies within one sequence is a single box.
//
// Frozen weights are stored swizzled, and a strip of them is one range. Other
// operands come by tensor map, or if they have none, as in a true gather, the
// producer's threads copy them.
//
//===----------------------------------------------------------------------===//

#include "../PackedRows.h"
#include "Pipeline.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;
using namespace mod::codegen::gpu::hopper;

namespace {
class MatMul {
public:
  MatMul(Block &b, kernel::MatMulOp op, const Sources &sources,
         Schedule schedule);
  void emit();

private:
  struct Corner {
    Val row, column;
  };
  Corner getCorner(Val tile) const;
  /// The 16 rows from a position on, which may be none.
  PackedRows::Place findBand(Val position) const;
  TileLoader gatherLeft(Val firstRow);
  void gatherRight(const Pipeline::Stage &stage, Val batch, Val column);
  void copyPanels(const Pipeline::Stage &stage, Val batch, Val column);
  void produce(Val tile, function_ref<void(Pipeline::Fill)> forSteps);
  /// A band's batch, row and count of rows, and its column.
  Vals locate(Val tile, Val row) const;
  void finish(ArrayRef<Val> place, const Tile &sums);

  Block &b;
  Emitter &e;
  kernel::MatMulOp op;
  const Sources &sources;
  Schedule schedule;
  Val columns, depth;
  /// Batches with their own right operands share no tile.
  int64_t granule;
  PackedRows rows;
  Pipeline pipeline;
  std::optional<TensorMap> tileMap, granuleMap, rightMap;
};
} // namespace

static bool isTransposed(kernel::MatMulOp op) {
  return op.getTransposed() && !op.getPacked();
}

static Sources findSources(kernel::MatMulOp op, TargetAttr target) {
  Sources sources;
  auto &[left, right, loading, parts] = sources;
  Dim batches = getExtent(op.getBatches()), depth = getExtent(op.getDepth());
  Dim columns = getExtent(op.getColumns());
  std::optional<Dim> rows = findFixedLimit(op.getLimit());
  left = Strided::find(op.getLhs(), target,
                       {batches, rows.value_or(getExtent(op.getRows())), depth},
                       1, 2);
  if (!op.getPacked())
    right = Strided::find(op.getRhs(), target, {batches, depth, columns},
                          isTransposed(op) ? 2 : 1, isTransposed(op) ? 1 : 2);
  loading = left && (right || op.getPacked()) ? Loading::Boxes : Loading::Tiles;
  // A routed product this narrow and deep may have too few tiles for the chip.
  // The op alone decides, so that no sum depends on the rest of the batch.
  constexpr int64_t mostColumns = 1024, leastDepth = 1536;
  if (loading == Loading::Boxes && sharesRight(op) &&
      !isUniform(op.getLimit()) && columns.isAtMost(mostColumns) &&
      Dim(leastDepth).isAtMost(depth))
    parts = 4;
  return sources;
}

MatMul::MatMul(Block &b, kernel::MatMulOp op, const Sources &sources,
               Schedule schedule)
    : b(b), e(b.e), op(op), sources(sources), schedule(schedule),
      columns(b.get(op.getColumns())), depth(b.get(op.getDepth())),
      granule(sharesRight(op) ? mmaRows : schedule.rows),
      rows(b, op.getBatches(), op.getLimit(), granule),
      pipeline(b, schedule,
               isTransposed(op) ? Product::Right : Product::Neither,
               sources.parts) {
  if (sources.left)
    tileMap.emplace(*sources.left, pipeline.left, schedule.rows);
  if (sources.left && granule < schedule.rows &&
      getExtent(op.getBatches()) != 1)
    granuleMap.emplace(*sources.left, pipeline.left, granule);
  if (sources.right)
    rightMap.emplace(*sources.right, pipeline.right, pipeline.right.rows);
}

MatMul::Corner MatMul::getCorner(Val tile) const {
  gpu::Corner corner =
      findTile(tile, {schedule.rows, schedule.columns, 0}, widen(rows.total),
               columns, /*isOnlyMatrix=*/true);
  return {narrow(corner.row), corner.column};
}

PackedRows::Place MatMul::findBand(Val position) const {
  PackedRows::Place place = rows.find(minimum(position, rows.total - mmaRows));
  place.left = select(position < rows.total, place.left, 0);
  return place;
}

/// Rows that are not in use repeat one that is.
TileLoader MatMul::gatherLeft(Val firstRow) {
  return {pipeline.left, op.getLhs(), depth, [&](Val i) {
            auto [batch, row, left] =
                rows.find(minimum(firstRow + i, rows.total - 1));
            return TileLoader::Row{
                {widen(batch), widen(row + minimum(left - 1, 0))}, {}};
          }};
}

void MatMul::gatherRight(const Pipeline::Stage &stage, Val batch, Val column) {
  Val firstDepth = widen(stage.depth);
  if (isTransposed(op)) {
    auto getColumn = [&](Val i) {
      return TileLoader::Row{
          {widen(batch), minimum(column + widen(i), columns - 1)}, {}};
    };
    return TileLoader(stage.right, op.getRhs(), depth, getColumn,
                      /*argument=*/1)
        .fill(stage.right, firstDepth);
  }
  TileLoader(stage.right, op.getRhs(), columns, [&](Val i) {
    Val k = firstDepth + widen(i);
    return TileLoader::Row{{widen(batch), minimum(k, depth - 1)}, k < depth};
  }).fill(stage.right, column);
}

/// A strip past the last panel repeats it.
void MatMul::copyPanels(const Pipeline::Stage &stage, Val batch, Val column) {
  const SharedTile &tile = stage.right;
  int64_t strips = tile.columns / tile.strip;
  int64_t bytes = tile.rows * tile.strip * b.getOperandBytes();
  stage.delivery.expect(strips * bytes);
  for (int64_t i = 0; i < strips; ++i)
    stage.delivery.copyRange(
        tile.advance(b.index(i), {0, tile.strip}).getMemory(),
        getPanelRow(b, op, widen(batch),
                    minimum(column + i * tile.strip, columns - 1),
                    widen(stage.depth)),
        bytes);
}

void MatMul::produce(Val tile, function_ref<void(Pipeline::Fill)> forSteps) {
  Corner corner = getCorner(tile);
  // Each of the first lanes stands for a granule.
  int64_t granules = granuleMap ? schedule.rows / granule : 1;
  PackedRows::Place own = findBand(corner.row + b.lane % granules * granule);
  Val isOneBox = kernel::makeConstant(e, e.getI1Type(), 1);
  if (granuleMap)
    isOneBox = equal(b.getFromLane(own.batch, b.index(0)),
                     b.getFromLane(own.batch, b.index(granules - 1)));
  std::optional<TileLoader> gathered;
  if (!tileMap)
    gathered.emplace(gatherLeft(corner.row));
  bool gathersRight = !op.getPacked() && !rightMap;

  forSteps([&](const Pipeline::Stage &stage) {
    if (sources.loading == Loading::Tiles)
      pipeline.ring.startGather(stage.delivery, [&] {
        if (gathered)
          gathered->fill(stage.left, widen(stage.depth));
        if (gathersRight)
          gatherRight(stage, own.batch, corner.column);
      });
    Vals left = {own.batch, own.row, stage.depth};
    if (granuleMap)
      e.when(invert(isOneBox) & (b.thread < granules), [&] {
        granuleMap->copy(stage.delivery,
                         stage.left.advance(b.thread, {granule, 0}), left);
      });
    e.when(equal(b.thread, 0), [&] {
      if (tileMap)
        e.when(isOneBox,
               [&] { tileMap->copy(stage.delivery, stage.left, left); });
      if (rightMap)
        rightMap->copy(stage.delivery, stage.right,
                       {own.batch, stage.depth, narrow(corner.column)});
      if (op.getPacked())
        copyPanels(stage, own.batch, corner.column);
    });
  });
}

Vals MatMul::locate(Val tile, Val row) const {
  Corner corner = getCorner(tile);
  PackedRows::Place band = findBand(corner.row + row);
  return {band.batch, band.row, band.left, narrow(corner.column)};
}

void MatMul::finish(ArrayRef<Val> place, const Tile &sums) {
  auto getRow = [&](Val i) -> Site {
    return {widen(place[0]), widen(place[1] + i)};
  };
  e.when(place[2] > 0, [&] {
    pipeline.epilogue.run(op.getEpilogue(), sums,
                          {place[2], getRow, widen(place[3]), columns});
  });
}

void MatMul::emit() {
  Val tiles = divideUp(rows.total, schedule.rows) *
              narrow(divideUp(columns, schedule.columns));
  pipeline.run(
      sources.loading, sources.loading == Loading::Tiles, tiles, depth,
      [&](Val tile, function_ref<void(Pipeline::Fill)> forSteps) {
        produce(tile, forSteps);
      },
      [&](Val tile, Val row) { return locate(tile, row); },
      [&](ArrayRef<Val> place, const Tile &sums) { finish(place, sums); });
}

SmallVector<Variant> hopper::getVariants(kernel::MatMulOp op,
                                         TargetAttr target) {
  Sources sources = findSources(op, target);
  ProductSizes sizes = getSizes(op);
  if (sharesRight(op))
    sizes.rows = getExtent(op.getBatches()) *
                 ceilDiv(getExtent(op.getRows()), mmaRows) * mmaRows;
  return getScheduledVariants(sizes, sources, [=](Block &b, Schedule schedule) {
    MatMul(b, op, sources, schedule).emit();
  });
}
