//===- AttentionBackward.cpp - The gradients of flash attention -----------===//
//
// Every gradient is summed by the one block that owns its position, so there
// are no atomics, and runs repeat to the bit. The price is that blocks of both
// sides recompute the weights P, and the gradient dS of the scores:
//
//   owns      scored    weighed   sums
//   queries   Q, K      dO, V     dQ += dS K
//   keys      K, Q      V, dO     dK += dS' Q and dV += P' dO, over a group
//
// Each pair names the own operand first. Swapping them transposes the scores,
// so both sides run the same code, and dS and P never leave registers:
//
//   computing   | dP = dO V' | S, P, dS, dV += P' dO | dK += dS' Q  |
//   copying     | Q          |                       | the next dO  |
//
// Where dK and dV would not fit in the registers together, each has its blocks.
//
//===----------------------------------------------------------------------===//

#include "AttentionMainloop.h"
#include "Math.h"

#include <numbers>

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

using kernel::AttentionBackwardOp;
using kernel::attentionTile;
using std::numbers::log2e;

namespace {
/// Which gradients a block sums: of its own scored operand, or of the values.
struct Role {
  bool ownsKeys, sumsScored, sumsValues;
};

/// What a lane carries from span to span. A gradient that is not summed is
/// empty.
struct Progress {
  Span span;
  /// Counts the heads of a group, which each span is walked for.
  Val member;
  Tile scored, values;

  Vals join() const {
    Vals all = {span.first, span.state, member};
    llvm::append_range(all, scored.values);
    llvm::append_range(all, values.values);
    return all;
  }
  Progress with(ArrayRef<Val> all) const {
    return {{all[0], all[1]},
            all[2],
            scored.with(all.slice(3, scored.values.size())),
            values.with(all.take_back(values.values.size()))};
  }
};

/// One factor of the scores or of dP, on each side.
struct Operand {
  mlir::Region &ofQueries, &ofKeys;
  int64_t width;

  mlir::Region &get(bool isOfKeys) const {
    return isOfKeys ? ofKeys : ofQueries;
  }
};

/// Of an element's query: minus its log_sum times log2(e), and its delta.
using Statistics = std::array<Val, 2>;

class AttentionBackward : AttentionMainloop {
public:
  AttentionBackward(Block &b, AttentionBackwardOp op, Role role);
  /// `item` numbers the blocks of this role.
  void emit(Val item);

private:
  Val getQueryHead(const Progress &progress) const;
  void startOther(const SharedTile &to, const Operand &operand,
                  const Progress &progress);
  Statistics loadStatistics(const Site &site);
  Statistics getStatistics(Offset offset) const;
  Progress advance(const Progress &progress);
  void differentiate(Tile &scores, Tile &gradients, const Progress &progress);
  Progress walk(const Progress &start);

  AttentionBackwardOp op;
  Role role;
  Operand scored, weighed;
  int64_t owned, members;
  /// A head for queries, and a group for keys.
  Val ownHead;
  /// Those of a lane's two queries, or else where a span's are.
  SmallVector<Statistics> ownStatistics;
  SmallVector<Memory> spanStatistics;
};
} // namespace

static int64_t getBothWidths(AttentionBackwardOp op) {
  return padHead(op.getKeyWidth()) + padHead(op.getValueWidth());
}

static bool fits(int64_t owned, int64_t spanSize, int64_t rowBytes) {
  constexpr int64_t statisticsBytes = 2 * attentionTile * sizeof(float);
  return (owned + spanSize) * rowBytes + statisticsBytes <= mostSharedBytes;
}

AttentionBackward::AttentionBackward(Block &b, AttentionBackwardOp op,
                                     Role role)
    : AttentionMainloop(b, op, role.ownsKeys), op(op), role(role),
      scored{op.getQuery(), op.getKey(), int64_t(op.getKeyWidth())},
      weighed{op.getGradient(), op.getValue(), int64_t(op.getValueWidth())},
      owned(b.threads / warpSize * mmaRows),
      members(op.getHeads() / op.getGroups()) {
  // A lane's share of the sums, the scores, dP and any cap's slopes. The rest
  // of its registers go to fragments and addresses.
  bool isLean = b.getOperandBytes() == 2 && getBothWidths(op) <= widestHead;
  int64_t mostFloats = isLean ? 160 : 144;
  int64_t sums = (role.sumsScored ? padHead(scored.width) / 2 : 0) +
                 (role.sumsValues ? padHead(weighed.width) / 2 : 0);
  int64_t rowBytes = getBothWidths(op) * b.getOperandBytes();
  while (spanSize > mmaRows &&
         (sums + (cap ? 3 : 2) * spanSize / 2 > mostFloats ||
          !fits(owned, spanSize, rowBytes)))
    spanSize /= 2;
}

Val AttentionBackward::getQueryHead(const Progress &progress) const {
  return ownsKeys ? ownHead * members + widen(progress.member) : ownHead;
}

void AttentionBackward::startOther(const SharedTile &to, const Operand &operand,
                                   const Progress &progress) {
  startSpan(to, operand.get(!ownsKeys), operand.width, progress.span,
            ownsKeys ? getQueryHead(progress) : ownHead / members);
}

Statistics AttentionBackward::loadStatistics(const Site &site) {
  Vals both = b.run(op.getStatistics(), site);
  return {both[0] * -log2e, both[1]};
}

Statistics AttentionBackward::getStatistics(Offset offset) const {
  if (!ownsKeys)
    return ownStatistics[offset.rows / 8];
  auto load = [&](Memory memory) {
    Memory pair = memory + getOwnColumn(b) + b.index(offset.columns / 2 * 2);
    Val both = pair.alignedTo(2 * sizeof(float)).load(2);
    return e.wrap(
        mlir::vector::ExtractOp::create(e, both.value, offset.columns % 2));
  };
  return {load(spanStatistics[0]), load(spanStatistics[1])};
}

Progress AttentionBackward::advance(const Progress &progress) {
  Progress next = progress;
  Span span = progress.span;
  bool hasMembers = ownsKeys && members > 1;
  next.member = hasMembers ? (progress.member + 1) % members : b.index(0);
  Vals found = e.when(equal(next.member, 0), {span.first, span.state}, [&] {
    Span later = findSpan(span.first + spanSize);
    return Vals{later.first, later.state};
  });
  next.span = {found[0], found[1]};
  return next;
}

/// Turns `scores` into the weights that the values had, and `gradients` from dP
/// into dS, but for the scale.
void AttentionBackward::differentiate(Tile &scores, Tile &gradients,
                                      const Progress &progress) {
  Val head = getQueryHead(progress);
  double lacking = applyCap(scores);
  Tile capped = scores;
  applyMask(scores, lacking, progress.span, head);
  forEachFactor(
      scores, progress.span, head, [&](Offset offset, Val &score, Val factor) {
        auto [shift, delta] = getStatistics(offset);
        Val weight = exp2(multiplyAdd(score, e.real(lacking * log2e), shift));
        score = factor ? weight * factor : weight;
        if (!role.sumsScored)
          return;
        Val &gradient = gradients[offset];
        gradient = weight * ((factor ? gradient * factor : gradient) - delta);
        if (cap)
          gradient = gradient * cap.getSlope(capped[offset]);
      });
  if (role.sumsScored)
    clearReplaced(gradients, progress.span, head);
}

/// Walks the spans from that of `start`, which exists. A span's `early` operand
/// is copied during the span before, and its `late` one during the first
/// product.
Progress AttentionBackward::walk(const Progress &start) {
  const Operand &early = role.sumsScored ? weighed : scored;
  const Operand &late = role.sumsScored ? scored : weighed;
  SharedTile earlyTile(b, spanSize, padHead(early.width));
  SharedTile lateTile(b, spanSize, padHead(late.width));
  SmallVector<OwnTile, 2> own;
  for (const Operand *operand : {&early, &late}) {
    if (operand == &late && !role.sumsScored)
      break;
    own.push_back({SharedTile(b, owned, padHead(operand->width))});
    startOwn(own.back(), operand->get(ownsKeys), operand->width, ownHead);
  }
  startOther(earlyTile, early, start);
  for (int64_t row : {0, 8}) {
    if (ownsKeys)
      spanStatistics.push_back(b.allocate(e.getF32Type(), spanSize));
    else
      ownStatistics.push_back(loadStatistics(getOwnSite(row, ownHead)));
  }
  awaitAll();
  // Own operands stay in registers if they take no more than 32.
  if (getBothWidths(op) * b.getOperandBytes() <= 256)
    for (OwnTile &tile : own)
      tile.hold();

  auto hasSpan = [&](Vals all) { return exists(start.with(all).span); };
  return start.with(e.loopWhile(start.join(), hasSpan, [&](Vals all) {
    Progress progress = start.with(all);
    startOther(lateTile, late, progress);
    Statistics statistics;
    if (ownsKeys) {
      Val query = progress.span.first + b.thread % spanSize;
      statistics = loadStatistics({batch, widen(minimum(query, otherCount - 1)),
                                   getQueryHead(progress)});
    }
    Progress next = advance(progress);
    Tile gradients = multiply(own[0], earlyTile);
    if (ownsKeys)
      e.when(b.thread < spanSize, [&] {
        for (auto [memory, value] : llvm::zip(spanStatistics, statistics))
          (memory + b.thread).store(value);
      });
    awaitAll(); // The late operand has arrived.

    auto startNext = [&] {
      e.when(exists(next.span), [&] { startOther(earlyTile, early, next); });
    };
    bool sumsBoth = role.sumsScored && role.sumsValues;
    if (!sumsBoth)
      startNext();
    Tile scores = role.sumsScored ? multiply(own[1], lateTile) : gradients;
    differentiate(scores, gradients, progress);
    if (role.sumsValues)
      accumulate(next.values, scores, sumsBoth ? earlyTile : lateTile);
    if (sumsBoth) {
      b.barrier(); // Only now is the early operand free.
      startNext();
    }
    if (role.sumsScored)
      accumulate(next.scored, gradients, lateTile);
    awaitAll(); // The next early operand has arrived, and the late one is free.
    return next.join();
  }));
}

void AttentionBackward::emit(Val item) {
  int64_t heads = ownsKeys ? op.getGroups() : op.getHeads();
  ownHead = widen(item % heads);
  locate(item / heads, b.get(ownsKeys ? op.getKeys() : op.getQueries()), owned);
  b.sharedTop = 0;
  e.when(firstOwn < ownCount, [&] {
    Progress start{
        findSpan(b.index(0)), b.index(0),
        Tile(b, mmaRows, role.sumsScored ? padHead(scored.width) : 0),
        Tile(b, mmaRows, role.sumsValues ? padHead(weighed.width) : 0)};
    Progress end = start.with(e.when(exists(start.span), start.join(),
                                     [&] { return walk(start).join(); }));
    if (role.sumsValues)
      finish(end.values, op.getValueEpilogue(), weighed.width, ownHead);
    if (role.sumsValues && role.sumsScored)
      b.barrier(); // The second results take the place of the first.
    end.scored.forEach([&](Offset, Val &sum) { sum = sum * scale; });
    if (role.sumsScored)
      finish(end.scored, ownsKeys ? op.getKeyEpilogue() : op.getQueryEpilogue(),
             scored.width, ownHead);
  });
}

/// Blocks that own keys take longer, so they come first.
static SmallVector<Role> getRoles(AttentionBackwardOp op) {
  constexpr Role queries{false, true, false};
  if (getBothWidths(op) <= widestHead)
    return {{true, true, true}, queries};
  return {{true, true, false}, {true, false, true}, queries};
}

static void emitRoles(Block &b, AttentionBackwardOp op, int64_t owned) {
  Val first = b.index(0);
  for (Role role : getRoles(op)) {
    Val positions = b.get(role.ownsKeys ? op.getKeys() : op.getQueries());
    Val end =
        first + narrow(b.get(op.getBatches()) * divideUp(positions, owned) *
                       (role.ownsKeys ? op.getGroups() : op.getHeads()));
    b.e.when((first <= b.number) & (b.number < end),
             [&] { AttentionBackward(b, op, role).emit(b.number - first); });
    first = end;
  }
}

SmallVector<Variant> gpu::getVariants(AttentionBackwardOp op,
                                      TargetAttr target) {
  int64_t owned = attentionTile;
  if (!fits(owned, mmaRows, getBothWidths(op) * getOperandBytes(target)))
    owned /= 2;
  Dim blocks;
  for (Role role : getRoles(op))
    blocks = blocks +
             (role.ownsKeys
                  ? ceilDiv(getExtent(op.getKeys()), owned) * op.getGroups()
                  : ceilDiv(getExtent(op.getQueries()), owned) * op.getHeads());
  return {{getExtent(op.getBatches()) * blocks, owned / mmaRows * warpSize,
           [=](Block &b) { emitRoles(b, op, owned); }}};
}
