//===- Attention.cpp - Flash attention on tensor cores --------------------===//
//
// A block takes 64 queries of one head, and each warp 16 of them. It walks the
// spans of keys that the tile map does not hide. Each product hides the copy of
// the other's operand:
//
//   computing   | scores = Q K'  | softmax, result += P V |
//   copying     | V              | the next K             |
//
// Scores never leave registers. A lane holds parts of two queries' rows, and
// the four lanes of a row agree on its largest score by shuffles.
//
//===----------------------------------------------------------------------===//

#include "Math.h"
#include "Tile.h"

#include <cfloat>
#include <numbers>

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

using kernel::attentionTile;
using std::numbers::log2e;

static constexpr int64_t blockThreads = attentionTile / mmaRows * warpSize;
static constexpr int64_t widestHead = 256, lanesPerRow = 4;

namespace {
/// Some keys, and what the tile map says of them.
struct Span {
  Val first, state;
};

/// What a lane carries from span to span. The first two have one per row: the
/// largest score so far, times log2(e), and this lane's sum of weights.
struct Progress {
  Vals largest, sum;
  Tile result;
  Span span;

  Vals join() const {
    Vals all = {largest[0], largest[1], sum[0], sum[1], span.first, span.state};
    llvm::append_range(all, result.values);
    return all;
  }
  Progress with(ArrayRef<Val> all) const {
    return {Vals(all.take_front(2)),
            Vals(all.slice(2, 2)),
            result.with(all.drop_front(6)),
            {all[4], all[5]}};
  }
};

class Attention {
public:
  Attention(Block &b, kernel::AttentionOp op);
  void emit();

private:
  Span findSpan(Val from);
  void startCopy(const SharedTile &tile, mlir::Region &region, int64_t width,
                 Val first, Val end, Val ownHead);
  Tile computeScores(function_ref<Fragment(int64_t)> getQueries,
                     const SharedTile &keys);
  double adjustScores(Tile &scores, Span span);
  void applySoftmax(Tile &scores, double factor, Progress &progress);
  Progress attend(const Progress &start);

  Block &b;
  Emitter &e;
  kernel::AttentionOp op;
  /// The widths are padded.
  int64_t keyWidth, valueWidth, spanKeys = attentionTile;
  Val batch, head, firstQuery, queryCount, keyCount;
};
} // namespace

Attention::Attention(Block &b, kernel::AttentionOp op)
    : b(b), e(b.e), op(op), keyWidth(llvm::alignTo(op.getKeyWidth(), 16)),
      valueWidth(llvm::alignTo(op.getValueWidth(), 16)) {
  require(std::max(keyWidth, valueWidth) <= widestHead,
          "attention on sm_80: expected heads of at most ", widestHead,
          " elements, got ", std::max(op.getKeyWidth(), op.getValueWidth()));
  // A wide result leaves fewer registers for scores.
  if (valueWidth > widestHead / 2)
    spanKeys /= 2;
  while ((attentionTile * keyWidth + spanKeys * (keyWidth + valueWidth)) *
             b.getOperandBytes() >
         mostSharedBytes)
    spanKeys /= 2;
}

/// The first span that is not hidden. It begins past the keys if there is none.
Span Attention::findSpan(Val from) {
  auto look = [&](Val first) -> Vals {
    Vals state = e.when(first < keyCount, b.index(kernel::Visible), [&] {
      Site tile = {batch, widen(firstQuery / attentionTile),
                   widen(first / attentionTile)};
      return Vals{narrow(b.run(op.getTile(), tile)[0])};
    });
    return {first, state[0]};
  };
  Vals found = e.loopWhile(
      look(from),
      [&](Vals span) { return equal(span[1], int(kernel::Hidden)); },
      [&](Vals span) { return look(span[0] + attentionTile); });
  return {found[0], found[1]};
}

/// Rows from `end` on repeat the last, which is sure to have been written.
void Attention::startCopy(const SharedTile &tile, mlir::Region &region,
                          int64_t width, Val first, Val end, Val ownHead) {
  TileLoader loader(tile, region, e.integer(width), [&](Val i) {
    return TileLoader::Row{{batch, widen(minimum(first + i, end - 1)), ownHead},
                           {}};
  });
  loader.fill(tile, e.integer(0));
  b.commitCopies();
}

Tile Attention::computeScores(function_ref<Fragment(int64_t)> getQueries,
                              const SharedTile &keys) {
  Tile scores(b, mmaRows, spanKeys);
  for (int64_t k = 0; k < keyWidth; k += getMmaDepth(b)) {
    Fragment queries = getQueries(k);
    for (int64_t key = 0; key < spanKeys; key += 2 * mmaColumns)
      scores.addProduct(queries, loadRightTransposed(keys, {key, k}), key);
  }
  return scores;
}

/// Caps and masks the scores. Returns a positive factor that they still lack,
/// which softmax applies for free.
double Attention::adjustScores(Tile &scores, Span span) {
  double scale = op.getScale().convertToDouble();
  double cap = op.getSoftcap() ? op.getSoftcap()->convertToDouble() : 0;
  if (cap != 0 || scale <= 0) {
    scores.forEach([&](Offset, Val &score) {
      score = cap == 0
                  ? score * scale
                  : (score * (scale / cap)).apply<mlir::math::TanhOp>() * cap;
    });
    scale = 1;
  }

  Val isPartial = span.first + spanKeys > keyCount;
  Val needsMask = equal(span.state, int(kernel::Mixed)) | isPartial;
  scores.values = e.when(needsMask, scores.values, [&] {
    Tile masked = scores;
    Val ownQuery = firstQuery + b.warp * mmaRows + masked.getOwnRow();
    Val ownKey = span.first + masked.getOwnColumn();
    masked.forEach([&](Offset offset, Val &score) {
      Val query = minimum(ownQuery + offset.rows, queryCount - 1);
      Val key = ownKey + offset.columns;
      Site site = {batch, head, widen(query),
                   widen(minimum(key, keyCount - 1))};
      Val addend = b.run(op.getMask(), site)[0];
      score = select(key < keyCount, score + addend * (1 / scale), -HUGE_VAL);
    });
    return masked.values;
  });
  return scale * log2e;
}

/// Turns the scores into weights, and rescales what came before to suit.
void Attention::applySoftmax(Tile &scores, double factor, Progress &progress) {
  Vals largest(2), decay;
  scores.forEach([&](Offset offset, Val &score) {
    Val &most = largest[offset.rows / 8];
    most = most ? maximum(most, score) : score;
  });
  for (auto [most, old, sum] :
       llvm::zip(largest, progress.largest, progress.sum)) {
    most =
        maximum(b.reduce(nn::Reduction::Max, most, lanesPerRow) * factor, old);
    decay.push_back(exp2(old - most));
    sum = sum * decay.back();
    old = most;
  }
  scores.forEach([&](Offset offset, Val &score) {
    int64_t row = offset.rows / 8;
    score = exp2(multiplyAdd(score, e.real(factor), -largest[row]));
    progress.sum[row] = progress.sum[row] + score;
  });
  progress.result.forEach(
      [&](Offset offset, Val &sum) { sum = sum * decay[offset.rows / 8]; });
}

/// Walks the spans from that of `start`, which is not past the keys.
Progress Attention::attend(const Progress &start) {
  SharedTile queries(b, attentionTile, keyWidth), keys(b, spanKeys, keyWidth),
      values(b, spanKeys, valueWidth);
  Val group = head / (op.getHeads() / op.getGroups());
  auto startKeys = [&](Span span) {
    startCopy(keys, op.getKey(), op.getKeyWidth(), span.first, keyCount, group);
  };
  auto awaitAll = [&] {
    b.awaitCopies(0);
    b.barrier();
  };
  startCopy(queries, op.getQuery(), op.getKeyWidth(), firstQuery, queryCount,
            head);
  startKeys(start.span);
  awaitAll();

  // Queries stay in registers if they take no more than 32.
  SmallVector<Fragment> held;
  auto getQueries = [&](int64_t k) {
    return k / getMmaDepth(b) < std::ssize(held)
               ? held[k / getMmaDepth(b)]
               : loadLeft(queries, b.warp * mmaRows, {0, k});
  };
  if (b.getOperandBytes() == 2 && std::max(keyWidth, valueWidth) <= 128)
    for (int64_t k = 0; k < keyWidth; k += getMmaDepth(b))
      held.push_back(getQueries(k));

  auto hasSpan = [&](Vals all) {
    return start.with(all).span.first < keyCount;
  };
  return start.with(e.loopWhile(start.join(), hasSpan, [&](Vals all) {
    Progress progress = start.with(all);
    Span span = progress.span;
    startCopy(values, op.getValue(), op.getValueWidth(), span.first, keyCount,
              group);
    progress.span = findSpan(span.first + spanKeys);
    Tile scores = computeScores(getQueries, keys);
    awaitAll(); // The values have arrived, and the keys are free.

    e.when(progress.span.first < keyCount, [&] { startKeys(progress.span); });
    applySoftmax(scores, adjustScores(scores, span), progress);
    for (int64_t key = 0; key < spanKeys; key += getMmaDepth(b)) {
      Fragment weights = scores.asLeft(key);
      for (int64_t i = 0; i < valueWidth; i += 2 * mmaColumns)
        progress.result.addProduct(weights,
                                   loadRight(values, b.index(0), {key, i}), i);
    }
    awaitAll(); // The next keys have arrived, and the values are free.
    return progress.join();
  }));
}

void Attention::emit() {
  // Under a causal mask the last queries take longest, so they start first.
  Val tiles = narrow(divideUp(b.get(op.getQueries()), attentionTile));
  Val item = b.number / op.getHeads();
  head = widen(b.number % op.getHeads());
  batch = widen(item / tiles);
  firstQuery = (tiles - 1 - item % tiles) * attentionTile;
  Vals limits = b.run(op.getLimit(), {batch});
  queryCount = narrow(limits[0]);
  keyCount = narrow(limits[1]);

  e.when(firstQuery < queryCount, [&] {
    // A finite start keeps -inf from meeting itself while no key is visible.
    Progress start{Vals(2, e.real(-FLT_MAX)), Vals(2, e.real(0)),
                   Tile(b, mmaRows, valueWidth), findSpan(b.index(0))};
    Progress end = start.with(e.when(start.span.first < keyCount, start.join(),
                                     [&] { return attend(start).join(); }));
    Vals factors = llvm::map_to_vector(end.sum, [&](Val own) {
      Val sum = b.reduce(nn::Reduction::Sum, own, lanesPerRow);
      return select(equal(sum, 0), 0, 1.0 / sum);
    });
    end.result.forEach(
        [&](Offset offset, Val &sum) { sum = sum * factors[offset.rows / 8]; });

    b.sharedTop = 0; // The results take the operands' place.
    Results results(b, attentionTile, valueWidth);
    results.store(end.result, b.warp * mmaRows, b.index(0));
    b.barrier();
    Val rows = minimum(queryCount - firstQuery, attentionTile),
        zero = e.integer(0);
    results.finish(
        op.getEpilogue(), rows, zero, e.integer(op.getValueWidth()),
        [&](Val i) -> Site { return {batch, widen(firstQuery + i), head}; });
  });
}

SmallVector<Variant> gpu::getVariants(kernel::AttentionOp op) {
  Dim tiles = ceilDiv(getExtent(op.getQueries()), attentionTile);
  return {{getExtent(op.getBatches()) * tiles * op.getHeads(), blockThreads,
           [=](Block &b) { Attention(b, op).emit(); }}};
}
