//===- Attention.cpp - Flash attention on tensor cores --------------------===//
//
// A block owns 64 queries of one head, and walks the keys. Each product hides
// the copy of the other's operand:
//
//   computing   | scores = Q K'  | softmax, result += P V |
//   copying     | V              | the next K             |
//
// Scores never leave registers. A lane holds parts of two queries' rows, and
// the four lanes of a row agree on its largest score by shuffles.
//
//===----------------------------------------------------------------------===//

#include "AttentionMainloop.h"
#include "Math.h"

#include <cfloat>
#include <numbers>

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

using kernel::attentionTile;

static constexpr int64_t blockThreads = attentionTile / mmaRows * warpSize;
static constexpr int64_t lanesPerRow = 4;

namespace {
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

class Attention : AttentionMainloop {
public:
  Attention(Block &b, kernel::AttentionOp op);
  void emit();

private:
  void applySoftmax(Tile &scores, double factor, Progress &progress);
  Progress attend(const Progress &start);
  void storeLogSum(int64_t row, Val largest, Val sum);

  kernel::AttentionOp op;
  /// The widths are padded.
  int64_t keyWidth, valueWidth;
  Val head;
};
} // namespace

Attention::Attention(Block &b, kernel::AttentionOp op)
    : AttentionMainloop(b, op, /*ownsKeys=*/false), op(op),
      keyWidth(padHead(op.getKeyWidth())),
      valueWidth(padHead(op.getValueWidth())) {
  // A wide result leaves fewer registers for scores.
  if (valueWidth > widestHead / 2)
    spanSize /= 2;
  while ((attentionTile * keyWidth + spanSize * (keyWidth + valueWidth)) *
             b.getOperandBytes() >
         mostSharedBytes)
    spanSize /= 2;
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
  OwnTile queries{SharedTile(b, attentionTile, keyWidth)};
  SharedTile keys(b, spanSize, keyWidth), values(b, spanSize, valueWidth);
  Val group = head / (op.getHeads() / op.getGroups());
  auto startKeys = [&](Span span) {
    startSpan(keys, op.getKey(), op.getKeyWidth(), span, group);
  };
  startOwn(queries, op.getQuery(), op.getKeyWidth(), head);
  startKeys(start.span);
  awaitAll();
  // Queries stay in registers if they take no more than 32.
  if (b.getOperandBytes() == 2 && std::max(keyWidth, valueWidth) <= 128)
    queries.hold();

  auto hasSpan = [&](Vals all) { return exists(start.with(all).span); };
  return start.with(e.loopWhile(start.join(), hasSpan, [&](Vals all) {
    Progress progress = start.with(all);
    Span span = progress.span;
    startSpan(values, op.getValue(), op.getValueWidth(), span, group);
    progress.span = findSpan(span.first + spanSize);
    Tile scores = multiply(queries, keys);
    awaitAll(); // The values have arrived, and the keys are free.

    e.when(exists(progress.span), [&] { startKeys(progress.span); });
    double lacking = applyCap(scores); // Softmax applies it for free.
    applyMask(scores, lacking, span, head);
    applySoftmax(scores, lacking * std::numbers::log2e, progress);
    forEachFactor(scores, span, head, [](Offset, Val &weight, Val factor) {
      weight = factor ? weight * factor : weight;
    });
    accumulate(progress.result, scores, values);
    awaitAll(); // The next keys have arrived, and the values are free.
    return progress.join();
  }));
}

void Attention::storeLogSum(int64_t row, Val largest, Val sum) {
  Val logSum = largest * std::numbers::ln2 + sum.apply<mlir::math::LogOp>();
  Site site = getOwnSite(row, head);
  site.push_back(select(equal(sum, 0), HUGE_VAL, logSum));
  b.runTogether(op.getStatistics(), {site}, 0,
                equal(b.lane % lanesPerRow, 0) & (getOwn(row) < ownCount));
}

void Attention::emit() {
  head = widen(b.number % op.getHeads());
  locate(b.number / op.getHeads(), b.get(op.getQueries()), attentionTile);
  e.when(firstOwn < ownCount, [&] {
    // A finite start keeps -inf from meeting itself while no key is visible.
    Progress start{Vals(2, e.real(-FLT_MAX)), Vals(2, e.real(0)),
                   Tile(b, mmaRows, valueWidth), findSpan(b.index(0))};
    Progress end = start.with(e.when(exists(start.span), start.join(),
                                     [&] { return attend(start).join(); }));
    Vals factors;
    for (int64_t i : {0, 1}) {
      Val sum = b.reduce(nn::Reduction::Sum, end.sum[i], lanesPerRow);
      factors.push_back(select(equal(sum, 0), 0, 1.0 / sum));
      if (!op.getStatistics().empty())
        storeLogSum(i * 8, end.largest[i], sum);
    }
    end.result.forEach(
        [&](Offset offset, Val &sum) { sum = sum * factors[offset.rows / 8]; });
    finish(end.result, op.getEpilogue(), op.getValueWidth(), head);
  });
}

SmallVector<Variant> gpu::getVariants(kernel::AttentionOp op) {
  Dim tiles = ceilDiv(getExtent(op.getQueries()), attentionTile);
  return {{getExtent(op.getBatches()) * tiles * op.getHeads(), blockThreads,
           [=](Block &b) { Attention(b, op).emit(); }}};
}
