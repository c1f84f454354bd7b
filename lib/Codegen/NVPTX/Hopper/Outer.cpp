//===- Outer.cpp - Sums of outer products on sm_90a -----------------------===//
//
// The depth is the rows in use in all batches, packed. A step that lies within
// one sequence comes by TMA. One that passes a sequence's end must get nothing
// of what lies there, so the producer's threads gather it.
//
//===----------------------------------------------------------------------===//

#include "../PackedRows.h"
#include "Pipeline.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;
using namespace mod::codegen::gpu::hopper;

static Sources findSources(kernel::OuterOp op, TargetAttr target) {
  Dim batches = getExtent(op.getBatches());
  std::optional<Dim> limit = findFixedLimit(op.getLimit());
  Dim rows = limit.value_or(getExtent(op.getRows()));
  auto left = Strided::find(op.getLhs(), target,
                            {batches, rows, getExtent(op.getHeight())}, 1, 2);
  auto right = Strided::find(op.getRhs(), target,
                             {batches, rows, getExtent(op.getColumns())}, 1, 2);
  Loading loading = !left || !right         ? Loading::Tiles
                    : limit && batches == 1 ? Loading::Boxes
                                            : Loading::Rows;
  return {left, right, loading};
}

static void emitOuter(Block &b, kernel::OuterOp op, const Sources &sources,
                      Schedule schedule) {
  Emitter &e = b.e;
  Val height = b.get(op.getHeight()), columns = b.get(op.getColumns());
  PackedRows rows(b, op.getBatches(), op.getLimit(), /*granule=*/1);
  Pipeline pipeline(b, schedule, Product::Left);
  SmallVector<TensorMap, 2> maps;
  if (sources.loading != Loading::Tiles)
    maps = {{*sources.left, pipeline.left, stageDepth},
            {*sources.right, pipeline.right, stageDepth}};
  auto getCorner = [&](Val tile) {
    return findTile(tile, {schedule.rows, schedule.columns, 0}, height, columns,
                    /*isOnlyMatrix=*/true);
  };

  auto gather = [&](const Pipeline::Stage &stage, Corner corner) {
    int64_t atOnce = stage.left.getRowsAtOnce();
    e.loop(b.index(0), b.index(stageDepth), b.index(atOnce), [&](Val first) {
      Val wanted = stage.depth + first + stage.left.ownRow;
      PackedRows::Place place = rows.find(minimum(wanted, rows.total - 1));
      SmallVector<TileLoader::Row> own = {
          {{widen(place.batch), widen(place.row)}, wanted < rows.total}};
      SharedTile left = stage.left.getRows(first, atOnce);
      SharedTile right = stage.right.getRows(first, atOnce);
      TileLoader(left, op.getLhs(), height, own).fill(left, corner.row);
      TileLoader(right, op.getRhs(), columns, own).fill(right, corner.column);
    });
  };
  auto fill = [&](const Pipeline::Stage &stage, Corner corner) {
    if (maps.empty())
      return pipeline.ring.startGather(stage.delivery,
                                       [&] { gather(stage, corner); });
    PackedRows::Place place = rows.find(stage.depth);
    Val isWhole = sources.loading == Loading::Boxes
                      ? kernel::makeConstant(e, e.getI1Type(), 1)
                      : place.left >= stageDepth;
    e.when(isWhole & equal(b.thread, 0), [&] {
      maps[0].copy(stage.delivery, stage.left,
                   {place.batch, place.row, narrow(corner.row)});
      maps[1].copy(stage.delivery, stage.right,
                   {place.batch, place.row, narrow(corner.column)});
    });
    e.when(invert(isWhole),
           [&] { pipeline.ring.gather([&] { gather(stage, corner); }); });
  };
  auto produce = [&](Val tile, function_ref<void(Pipeline::Fill)> forSteps) {
    Corner corner = getCorner(tile);
    forSteps([&](const Pipeline::Stage &stage) { fill(stage, corner); });
  };
  auto locate = [&](Val tile, Val row) -> Vals {
    Corner corner = getCorner(tile);
    return {narrow(corner.row) + row, narrow(corner.column)};
  };
  auto finish = [&](ArrayRef<Val> place, const Tile &sums) {
    auto getRow = [&](Val i) -> Site { return {widen(place[0] + i)}; };
    Val left = narrow(height) - place[0];
    e.when(left > 0, [&] {
      pipeline.epilogue.run(op.getEpilogue(), sums,
                            {left, getRow, widen(place[1]), columns});
    });
  };
  Val tiles = narrow(divideUp(height, schedule.rows) *
                     divideUp(columns, schedule.columns));
  pipeline.run(sources.loading, maps.empty(), tiles, widen(rows.total), produce,
               locate, finish);
}

SmallVector<Variant> hopper::getVariants(kernel::OuterOp op,
                                         TargetAttr target) {
  Sources sources = findSources(op, target);
  return getScheduledVariants(getSizes(op), sources,
                              [=](Block &b, Schedule schedule) {
                                emitOuter(b, op, sources, schedule);
                              });
}
