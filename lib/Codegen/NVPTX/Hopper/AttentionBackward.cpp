//===- AttentionBackward.cpp - The gradients of attention on sm_90a -------===//
//
// Each of two consumers owns 64 positions, and a block takes items of each role
// in Softmax.h in turn. The weights overlap the second product, and the two
// consumers drift apart, so that one's products overlap the rest:
//
//   tensor cores   | S = Q K' | dP = dO V' |    | dV += P' dO | dK += dS' Q |
//   the warps                 | P          | dS |
//
//===----------------------------------------------------------------------===//

#include "../Softmax.h"
#include "Spans.h"
#include "Warpgroup.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;
using namespace mod::codegen::gpu::hopper;

using kernel::AttentionBackwardOp;

static constexpr int64_t owned = 2 * warpgroupRows;

namespace {
/// The operands of one side, as a block owns them or walks them.
struct Side {
  HeadTiles scored, weighed;
};

class AttentionBackward {
public:
  AttentionBackward(Block &b, AttentionBackwardOp op);
  void emit();

private:
  std::vector<Side> allocateSides(int64_t rows, int64_t stages);
  /// Where a stage has each statistic of its queries.
  SmallVector<Memory> getStatistics(Val step) const;
  Val produce(Spans &spans, Role role, Val ownHead, Spans::Cursor cursor);
  /// Adds one span's share to the gradients of the scored operand and of the
  /// values, and says whether it was the last.
  Val addSpan(Spans &spans, SoftmaxGradient &softmax, Role role, Val ownHead,
              Val step, Tile &ofScored, Tile &ofValues);
  Val consume(Spans &spans, Role role, Val ownHead, Spans::Cursor cursor);
  void forItems(decltype(&AttentionBackward::produce) body);

  Block &b;
  Emitter &e;
  AttentionBackwardOp op;
  int64_t members, spanSize;
  /// The queries' and then the keys', which share their memory.
  std::vector<Side> own, other;
  Memory statistics;
  Spans::Shared shared;
};
} // namespace

/// A lane's sums, scores, dP and any cap's slopes.
static int64_t countFloats(AttentionBackwardOp op, int64_t spanSize) {
  int64_t both = getBothWidths(op);
  int64_t sums = both <= widestHead ? both
                                    : std::max(padHead(op.getKeyWidth()),
                                               padHead(op.getValueWidth()));
  int64_t tiles = 2 + bool(kernel::ScoreCap(op)) + !op.getDropout().empty();
  return (sums + tiles * spanSize) / 2;
}

/// The most for which those leave it room for addresses, and the stages fit.
static int64_t chooseSpanSize(AttentionBackwardOp op) {
  constexpr int64_t spareBytes = 12 << 10;
  // A producer that copies the ends of sequences takes more registers.
  bool isFixed =
      findFixedLimit(op.getLimit(), 0) && findFixedLimit(op.getLimit(), 1);
  int64_t mostFloats = isFixed ? 192 : 176;
  int64_t size = isFixed ? 128 : 64;
  while (size > mmaRows &&
         (countFloats(op, size) > mostFloats ||
          (owned + Spans::stages * size) * getBothWidths(op) * 2 >
              allSharedBytes - spareBytes))
    size /= 2;
  return size;
}

std::vector<Side> AttentionBackward::allocateSides(int64_t rows,
                                                   int64_t stages) {
  std::vector<Side> sides;
  int64_t start = b.sharedTop;
  for (bool isOfKeys : {false, true}) {
    auto allocate = [&](mlir::Region &region, int64_t width) {
      return HeadTiles(b, {op, b.target, region, isOfKeys, width}, rows, stages,
                       /*needZeros=*/stages > 1);
    };
    b.sharedTop = start;
    sides.push_back(
        {allocate(isOfKeys ? op.getKey() : op.getQuery(), op.getKeyWidth()),
         allocate(isOfKeys ? op.getValue() : op.getGradient(),
                  op.getValueWidth())});
  }
  return sides;
}

AttentionBackward::AttentionBackward(Block &b, AttentionBackwardOp op)
    : b(b), e(b.e), op(op), members(op.getHeads() / op.getGroups()),
      spanSize(chooseSpanSize(op)), own(allocateSides(owned, 1)),
      other(allocateSides(spanSize, Spans::stages)),
      statistics(b.allocate(e.getF32Type(), Spans::stages * 2 * spanSize)),
      shared(b) {}

SmallVector<Memory> AttentionBackward::getStatistics(Val step) const {
  Memory first = statistics + shared.spans.getStage(step) * (2 * spanSize);
  return {first, first + b.index(spanSize)};
}

Val AttentionBackward::produce(Spans &spans, Role role, Val ownHead,
                               Spans::Cursor cursor) {
  auto copyOwn = [&](const Delivery &delivery) {
    const Side &side = own[role.ownsKeys];
    for (const HeadTiles *tiles : {&side.scored, &side.weighed})
      if (tiles == &side.scored || role.sumsScored)
        tiles->copy(shared.own, delivery, b.index(0), spans.batch, ownHead,
                    spans.firstOwn, spans.ownCount);
  };
  auto copySpan = [&](const Delivery &delivery, Spans::Visit visit) {
    const Side &side = other[!role.ownsKeys];
    Val head = role.ownsKeys ? ownHead * members + widen(visit.member)
                             : ownHead / members;
    for (const HeadTiles *tiles : {&side.scored, &side.weighed})
      tiles->copy(shared.spans, delivery, shared.spans.getStage(visit.step),
                  spans.batch, head, visit.first, spans.otherCount);
    if (!role.ownsKeys)
      return;
    SoftmaxGradient softmax(spans, op);
    e.when(equal(b.warp, 0), [&] {
      e.loop(b.lane, b.index(spanSize), b.index(warpSize), [&](Val i) {
        for (auto [memory, value] :
             llvm::zip(getStatistics(visit.step),
                       softmax.load(visit.first + i, head)))
          (memory + i).store(value);
      });
    });
  };
  return spans.produce(cursor, role.ownsKeys ? members : 1, copyOwn, copySpan);
}

Val AttentionBackward::addSpan(Spans &spans, SoftmaxGradient &softmax,
                               Role role, Val ownHead, Val step, Tile &ofScored,
                               Tile &ofValues) {
  Spans::Note note = spans.awaitSpan(step);
  Val stage = shared.spans.getStage(step);
  Val head = role.ownsKeys ? ownHead * members + widen(note.member) : ownHead;
  const Side &mine = own[role.ownsKeys], &theirs = other[!role.ownsKeys];
  softmax.ofSpan = getStatistics(step);

  Tile weights =
      startProducts(spans.getOwnRows(mine.scored), theirs.scored[stage]);
  std::optional<Tile> gradients;
  if (role.sumsScored)
    gradients =
        startProducts(spans.getOwnRows(mine.weighed), theirs.weighed[stage]);
  awaitProducts(b, role.sumsScored, &weights);
  Tile capped = softmax.weigh(weights, note.span, head);
  if (gradients) {
    settle(weights);
    shared.spans.holdBack(step);
    awaitProducts(b, 0, {&*gradients, &weights});
  }
  softmax.differentiate(weights, gradients ? &*gradients : nullptr, capped,
                        note.span, head);

  if (role.sumsValues)
    startAdding(ofValues, roundToLeft(weights), theirs.weighed[stage]);
  if (gradients)
    startAdding(ofScored, roundToLeft(*gradients), theirs.scored[stage]);
  awaitProducts(b, 0, {&ofScored, &ofValues});
  shared.spans.release(step);
  return note.isLast;
}

Val AttentionBackward::consume(Spans &spans, Role role, Val ownHead,
                               Spans::Cursor cursor) {
  Tile ofScored(b, mmaRows, role.sumsScored ? padHead(op.getKeyWidth()) : 0);
  Tile ofValues(b, mmaRows, role.sumsValues ? padHead(op.getValueWidth()) : 0);
  auto join = [&](Val step, Val isOver) {
    Vals all = {step, isOver};
    llvm::append_range(all, ofScored.values);
    llvm::append_range(all, ofValues.values);
    return all;
  };
  auto split = [&](ArrayRef<Val> all) {
    ofScored = ofScored.with(all.slice(2, ofScored.values.size()));
    ofValues = ofValues.with(all.take_back(ofValues.values.size()));
  };
  SoftmaxGradient softmax(spans, op);
  if (!role.ownsKeys)
    softmax.loadOwn(ownHead);
  Vals end = keepRolled(e.loopWhile(
      join(cursor.span, invert(spans.awaitOwn(cursor.own))),
      [](Vals all) { return invert(all[1]); },
      [&](Vals all) {
        split(all);
        Val isLast =
            addSpan(spans, softmax, role, ownHead, all[0], ofScored, ofValues);
        return join(all[0] + 1, isLast);
      }));
  shared.own.release(cursor.own);

  split(end);
  if (role.sumsValues)
    spans.finish(ofValues, op.getValueEpilogue(), op.getValueWidth(), ownHead);
  ofScored.forEach([&](Offset, Val &sum) { sum = sum * spans.scale; });
  if (role.sumsScored)
    spans.finish(ofScored,
                 role.ownsKeys ? op.getKeyEpilogue() : op.getQueryEpilogue(),
                 op.getKeyWidth(), ownHead);
  return end[0];
}

void AttentionBackward::forItems(decltype(&AttentionBackward::produce) body) {
  Val first = b.index(0);
  Spans::Cursor cursor{first, first};
  for (Role role : getRoles(op, b.target)) {
    Spans spans(b, op, role.ownsKeys, shared, spanSize);
    Val end = first + countPieces(b, op, role, owned);
    cursor = spans.forItems(
        first, end, b.get(role.ownsKeys ? op.getKeys() : op.getQueries()),
        role.ownsKeys ? op.getGroups() : op.getHeads(), cursor,
        [&](Val head, Spans::Cursor at) {
          return (this->*body)(spans, role, head, at);
        });
    first = end;
  }
}

void AttentionBackward::emit() {
  Loading loading =
      HeadTiles::getLoading({&other[0].scored, &other[0].weighed,
                             &other[1].scored, &other[1].weighed});
  // Consumers of narrow heads have registers to give.
  constexpr int64_t fewFloats = 96;
  if (loading == Loading::Rows && countFloats(op, spanSize) <= fewFloats)
    loading = Loading::Tiles;
  specialise(
      b, loading, [&] { forItems(&AttentionBackward::produce); },
      [&] { forItems(&AttentionBackward::consume); });
}

SmallVector<Variant> hopper::getVariants(AttentionBackwardOp op,
                                         TargetAttr target) {
  return {{countPieces(op, target, owned), 3 * warpgroupThreads,
           [=](Block &b) { AttentionBackward(b, op).emit(); }}};
}
