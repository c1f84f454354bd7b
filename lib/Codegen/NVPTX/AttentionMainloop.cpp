//===- AttentionMainloop.cpp - What attention and its gradient share ------===//

#include "AttentionMainloop.h"

#include "../Common/Masks.h"
#include "Warpgroup.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

using kernel::attentionTile;

int64_t gpu::padHead(int64_t width) {
  require(width <= widestHead, "attention on a GPU: expected heads of at most ",
          widestHead, " elements, got ", width);
  return int64_t(llvm::alignTo(width, 16));
}

//===----------------------------------------------------------------------===//
// Positions
//===----------------------------------------------------------------------===//

/// Under a causal mask the last queries and the first keys take longest, so
/// they start first.
void AttentionMainloop::locate(Val piece, Val count, int64_t size) {
  Val pieces = narrow(divideUp(count, size));
  batch = widen(piece / pieces);
  firstOwn = (ownsKeys ? piece % pieces : pieces - 1 - piece % pieces) * size;
  Vals limits = b.run(limit, {batch});
  ownCount = narrow(limits[ownsKeys]);
  otherCount = narrow(limits[!ownsKeys]);
}

Span AttentionMainloop::findSpan(Val from) {
  auto look = [&](Val first) -> Vals {
    Vals state = e.when(first < otherCount, b.index(kernel::Visible), [&] {
      Site site = {batch, widen(firstOwn / attentionTile),
                   widen(first / attentionTile)};
      if (ownsKeys)
        std::swap(site[1], site[2]);
      return Vals{narrow(b.run(tile, site)[0])};
    });
    return {first, state[0]};
  };
  Vals found = e.loopWhile(
      look(from),
      [&](Vals span) { return equal(span[1], int(kernel::Hidden)); },
      [&](Vals span) { return look(span[0] + attentionTile); });
  return {found[0], found[1]};
}

Val AttentionMainloop::getOwn(int64_t row) const {
  return firstOwn + b.warp * mmaRows + getOwnRow(b) + row;
}

Site AttentionMainloop::getOwnSite(int64_t row, Val head) const {
  return {batch, widen(minimum(getOwn(row), ownCount - 1)), head};
}

Site AttentionMainloop::getPair(Offset offset, Span span, Val head) const {
  Val other = span.first + getOwnColumn(b) + offset.columns;
  Site site = {batch, head, getOwnSite(offset.rows, head)[1],
               widen(minimum(other, otherCount - 1))};
  if (ownsKeys)
    std::swap(site[2], site[3]);
  return site;
}

//===----------------------------------------------------------------------===//
// Operands
//===----------------------------------------------------------------------===//

void OwnTile::hold() {
  if (tile.b.isWarpgroup) // wgmma reads it where it lies.
    return;
  for (int64_t k = 0; k < tile.columns; k += getMmaDepth(tile.b))
    held.push_back(get(k));
}

Fragment OwnTile::get(int64_t depth) const {
  int64_t step = depth / getMmaDepth(tile.b);
  return step < std::ssize(held)
             ? held[step]
             : loadLeft(tile.from(tile.b.warp * mmaRows, tile.b.index(0)),
                        {0, depth});
}

void AttentionMainloop::startCopy(const SharedTile &to, mlir::Region &region,
                                  int64_t width, Val first, Val end, Val head) {
  TileLoader loader(to, region, e.integer(width), [&](Val i) {
    return TileLoader::Row{{batch, widen(minimum(first + i, end - 1)), head},
                           {}};
  });
  loader.fill(to, e.integer(0));
  b.commitCopies();
}

void AttentionMainloop::startOwn(const OwnTile &own, mlir::Region &region,
                                 int64_t width, Val head) {
  startCopy(own.tile, region, width, firstOwn, ownCount, head);
}

void AttentionMainloop::startSpan(const SharedTile &to, mlir::Region &region,
                                  int64_t width, Span span, Val head) {
  startCopy(to, region, width, span.first, otherCount, head);
}

void AttentionMainloop::awaitAll() {
  b.awaitCopies(0);
  b.barrier();
}

//===----------------------------------------------------------------------===//
// Scores
//===----------------------------------------------------------------------===//

Tile AttentionMainloop::multiply(const OwnTile &own, const SharedTile &span) {
  auto add = [&](Tile sums, const OwnTile &left, const SharedTile &right,
                 int64_t depth) {
    for (int64_t k = 0; k < depth; k += getMmaDepth(b)) {
      Fragment rows = left.get(k);
      for (int64_t i = 0; i < span.rows; i += 2 * mmaColumns)
        sums.addProduct(rows, loadRightTransposed(right, {i, k}), i);
    }
    return sums;
  };
  Tile zeros(b, mmaRows, span.rows);
  if (b.isWarpgroup) {
    Warpgroup products(b, zeros, span.rows);
    for (int64_t k = 0; k < span.columns; k += getMmaDepth(b))
      products.add({own.tile, 0, k, /*isByDepth=*/false},
                   {span, 0, k, /*isByDepth=*/false});
    products.run();
    return zeros;
  }
  if (span.columns * b.getOperandBytes() <= 2 * widestHead)
    return add(zeros, own, span, span.columns);
  // Unrolled, so deep a product makes ptxas load too far ahead, and spill.
  Val zero = b.index(0);
  return zeros.with(e.loop(zero, b.index(span.columns), b.index(span.strip),
                           zeros.values, [&](Val k, const Vals &old) {
                             OwnTile left{own.tile.from(zero, k)};
                             return add(zeros.with(old), left,
                                        span.from(zero, k), span.strip)
                                 .values;
                           }));
}

void AttentionMainloop::accumulate(Tile &sums, const Tile &weights,
                                   const SharedTile &span) {
  if (b.isWarpgroup) {
    Warpgroup products(b, sums, span.columns);
    for (int64_t k = 0; k < span.rows; k += getMmaDepth(b))
      products.add(weights.asLeft(k), {span, 0, k, /*isByDepth=*/true});
    return products.run();
  }
  for (int64_t k = 0; k < span.rows; k += getMmaDepth(b)) {
    Fragment left = weights.asLeft(k);
    for (int64_t i = 0; i < span.columns; i += 2 * mmaColumns)
      sums.addProduct(left, loadRight(span, {k, i}), i);
  }
}

double AttentionMainloop::applyCap(Tile &scores) {
  if (!cap && scale > 0)
    return scale;
  scores.forEach([&](Offset, Val &score) { score = cap.apply(score, scale); });
  return 1;
}

void AttentionMainloop::applyMask(Tile &scores, double lacking, Span span,
                                  Val head) {
  Val isPartial = span.first + spanSize > otherCount;
  Val needsMask = equal(span.state, int(kernel::Mixed)) | isPartial;
  scores.values = e.when(needsMask, scores.values, [&] {
    Tile masked = scores;
    masked.forEach([&](Offset offset, Val &score) {
      Vals values = b.run(mask, getPair(offset, span, head));
      Val other = span.first + getOwnColumn(b) + offset.columns;
      score = select(other < otherCount,
                     codegen::applyMask(score, lacking, values), -HUGE_VAL);
    });
    return masked.values;
  });
}

void AttentionMainloop::clearReplaced(Tile &gradients, Span span, Val head) {
  if (!replacesScores(mask))
    return;
  gradients.values =
      e.when(equal(span.state, int(kernel::Mixed)), gradients.values, [&] {
        Tile kept = gradients;
        kept.forEach([&](Offset offset, Val &gradient) {
          Val isScored = b.run(mask, getPair(offset, span, head)).back();
          gradient = select(isScored, gradient, 0);
        });
        return kept.values;
      });
}

void AttentionMainloop::forEachFactor(
    Tile &scores, Span span, Val head,
    function_ref<void(Offset, Val &, Val)> body) {
  scores.forEach([&](Offset offset, Val &score) {
    body(offset, score,
         dropout.empty() ? Val()
                         : b.run(dropout, getPair(offset, span, head))[0]);
  });
}

void AttentionMainloop::finish(const Tile &sums, mlir::Region &epilogue,
                               int64_t width, Val head) {
  int64_t owned = b.threads / warpSize * mmaRows;
  b.sharedTop = 0;
  Results results(b, owned, padHead(width));
  results.store(sums, b.warp * mmaRows, b.index(0));
  b.barrier();
  Val rows = minimum(ownCount - firstOwn, owned), zero = e.integer(0);
  results.finish(epilogue, rows, zero, e.integer(width), [&](Val i) -> Site {
    return {batch, widen(firstOwn + i), head};
  });
}
