//===- Masking.cpp - Attention's masks, and maps of their tiles -----------===//
//
// A mask is a function of position, evaluated where it is needed. A small
// kernel evaluates it everywhere once, to find the tiles that do not need it.
//
//===----------------------------------------------------------------------===//

#include "Masking.h"

#include "RowSpace.h"

using namespace mod;
using namespace mod::kernel;
using mlir::Value;
using nn::getDim;
using Scalars = RegionBuilder::Scalars;

Val kernel::getAddend(RegionBuilder &e, ArrayRef<Value> masks,
                      ArrayRef<Dim> index, mlir::Builder &b) {
  Val sum, visible = e.constant(b.getI1Type(), 1);
  for (Value mask : masks) {
    Val term = e.atBroadcast(mask, index);
    visible =
        visible & (term.isFloat() ? invert(term <= nn::hidingAddend) : term);
    if (term.isFloat())
      sum = sum ? sum + term : term;
  }
  return select(visible, sum ? sum : e.constant(b.getF32Type(), 0), -HUGE_VAL);
}

/// How much of an axis of `size` a sequence uses. `lengths` may be null.
static Val getLength(EntryBuilder &entry, RegionBuilder &e, const Dim &size,
                     const Dim &batch, Value lengths = {}) {
  if (RouteOp route = entry.findRouteAtEnd(size))
    return e.compute(size - route.getSlots()) + e.at(route.getCounts(), batch);
  return lengths ? e.at(lengths, batch) : e.compute(size);
}

static Shape getTileCounts(ArrayRef<Dim> extents) {
  return {extents[0], ceilDiv(extents[1], attentionTile),
          ceilDiv(extents[2], attentionTile)};
}

/// Appends the kernel that maps `masks` over batches, queries and keys.
static Value buildTileMap(EntryBuilder &entry, ArrayRef<Value> masks,
                          ArrayRef<Dim> extents, Value lengths) {
  mlir::Builder &b = entry.getBuilder();
  Shape tiles = getTileCounts(extents);
  Value map = entry.allocate(product(tiles), b.getI32Type());
  RegionBuilder e(entry);
  RowSpace(tiles, {}).build(entry, e, [&](Index tile) {
    auto sumOver = [&](int axis, function_ref<Val(Dim)> body) {
      Dim first = tile[axis] * attentionTile;
      Val left = getLength(entry, e, extents[axis], tile[0],
                           axis == 2 ? lengths : Value()) -
                 e.compute(first);
      return e.reduce(
          nn::Reduction::Sum, minimum(maximum(left, 0), attentionTile),
          attentionTile, [&](const Dim &i) {
            return body(e.name(e.compute(first + i), extents[axis]));
          });
    };
    // One sum counts both the visible keys and, above those, the masked ones.
    constexpr int64_t masked = 2 * attentionTile * attentionTile;
    Val counts = sumOver(1, [&](const Dim &query) {
      return sumOver(2, [&](const Dim &key) {
        Val addend = getAddend(e, masks, {tile[0], 0, query, key}, b);
        Val other = select(equal(addend, -HUGE_VAL), masked, masked + 1);
        return select(equal(addend, 0), 1, other);
      });
    });
    Val shown = select(counts < masked, int(Visible), int(Mixed));
    e.store(select(equal(counts % masked, 0), int(Hidden), shown), map,
            linearize(tile, tiles));
  });
  return map;
}

void Masking::define(EntryBuilder &entry, RegionBuilder &e,
                     TileMaps &tileMaps) const {
  mlir::ImplicitLocOpBuilder &b = entry.getBuilder();
  mlir::Operation *kernel = limit.getParentOp();
  Shape extents = {getDim(query, 0), getDim(query, 1), getDim(key, 1)};
  e.define(limit, extents[0], [&](Index i) -> Scalars {
    return {getLength(entry, e, extents[1], i[0]),
            getLength(entry, e, extents[2], i[0], lengths)};
  });
  e.define(mask, {extents[0], getDim(query, 2), extents[1], extents[2]},
           [&](Index i) -> Scalars { return {getAddend(e, masks, i, b)}; });

  // The map covers the masks that all heads share, on the axes where they vary.
  auto shared = llvm::filter_to_vector(
      masks, [](Value term) { return getDim(term, 1) == 1; });
  Shape varying(4, 1);
  std::string name = toText(lengths.getAsOpaquePointer());
  for (Value term : shared) {
    varying = nn::broadcastShapes(varying, nn::getShape(term));
    name += toText(term.getAsOpaquePointer());
  }
  varying.erase(varying.begin() + 1);
  if (lengths || entry.findRoute(varying[1]) || entry.findRouteIn(varying[2]))
    varying[0] = extents[0];
  Value &map = tileMaps[name];
  if (!map && !shared.empty()) {
    mlir::OpBuilder::InsertionGuard restore(b);
    b.setInsertionPoint(kernel);
    b.setLoc(mlir::NameLoc::get(b.getStringAttr("tile map")));
    map = buildTileMap(entry, shared, varying, lengths);
    b.setLoc(kernel->getLoc());
  }
  e.define(tile, getTileCounts(extents), [&](Index index) -> Scalars {
    for (auto [coordinate, extent] : llvm::zip(index, varying))
      coordinate = extent == 1 ? 0 : coordinate;
    Val state = map ? e.load(map, linearize(index, getTileCounts(varying)))
                    : e.compute(int(Visible));
    return {shared.size() == masks.size()
                ? state
                : select(equal(state, int(Hidden)), state, int(Mixed))};
  });
}
