//===- Attention.cpp - Flash attention on sm_90a --------------------------===//
//
// Each consumer owns 64 queries of one head. It issues the next span's scores
// and the last span's values together, and its softmax overlaps the second:
//
//   tensor cores   | S = Q K'(j) | O += P V(j - 1) |
//   the warps                    | P = softmax(S)  | rescale O |
//
// Consumers take turns to issue, so that one's softmax also overlaps the
// others' products. Keys and values have a ring each, as keys are free sooner.
//
//===----------------------------------------------------------------------===//

#include "../Softmax.h"
#include "Spans.h"
#include "Warpgroup.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;
using namespace mod::codegen::gpu::hopper;

namespace {
struct Inputs {
  Inputs(kernel::AttentionOp op, TargetAttr target)
      : queries(op, target, op.getQuery(), false, op.getKeyWidth()),
        keys(op, target, op.getKey(), true, op.getKeyWidth()),
        values(op, target, op.getValue(), true, op.getValueWidth()) {}

  Heads queries, keys, values;
};

class Attention {
public:
  Attention(Block &b, kernel::AttentionOp op, const Inputs &inputs,
            int64_t owned);
  void emit();

private:
  Val produce(Val head, Spans::Cursor cursor);
  /// Walks the spans from `step` on, and moves that past them.
  void attend(Softmax &softmax, Val &step, Val ownStep, Val head,
              const Turns &turns);
  Val consume(Val head, Spans::Cursor cursor, const Turns &turns);

  Block &b;
  Emitter &e;
  kernel::AttentionOp op;
  int64_t owned;
  HeadTiles queries, keys, values;
  Ring valueRing;
  Spans::Shared shared;
  Spans spans;
};
} // namespace

static int64_t getWidest(kernel::AttentionOp op) {
  return std::max(padHead(op.getKeyWidth()), padHead(op.getValueWidth()));
}

/// The same in every variant, as the order of sums follows it. Wide heads and
/// dropout leave fewer registers for scores.
static int64_t getSpanSize(kernel::AttentionOp op) {
  return 128 >> ((getWidest(op) > 128) + !op.getDropout().empty());
}

Attention::Attention(Block &b, kernel::AttentionOp op, const Inputs &inputs,
                     int64_t owned)
    : b(b), e(b.e), op(op), owned(owned),
      queries(b, inputs.queries, owned, 1, /*needZeros=*/false),
      keys(b, inputs.keys, getSpanSize(op), Spans::stages, /*needZeros=*/false),
      values(b, inputs.values, getSpanSize(op), Spans::stages,
             /*needZeros=*/true),
      valueRing(b, Spans::stages, owned / warpgroupRows), shared(b),
      spans(b, op, /*ownsKeys=*/false, shared, getSpanSize(op)) {}

Val Attention::produce(Val head, Spans::Cursor cursor) {
  Val group = head / (op.getHeads() / op.getGroups());
  auto copy = [&](const HeadTiles &tiles, const Ring &ring,
                  const Delivery &delivery, Spans::Visit visit) {
    tiles.copy(ring, delivery, ring.getStage(visit.step), spans.batch, group,
               visit.first, spans.otherCount);
  };
  return spans.produce(
      cursor, /*members=*/1,
      [&](const Delivery &delivery) {
        queries.copy(shared.own, delivery, b.index(0), spans.batch, head,
                     spans.firstOwn, spans.ownCount);
      },
      [&](const Delivery &delivery, Spans::Visit visit) {
        copy(keys, shared.spans, delivery, visit);
      },
      [&](Spans::Visit visit) {
        valueRing.fill(visit.step, [&](const Delivery &delivery) {
          copy(values, valueRing, delivery, visit);
        });
      });
}

void Attention::attend(Softmax &softmax, Val &step, Val ownStep, Val head,
                       const Turns &turns) {
  auto startScores = [&](Val i) {
    turns.take();
    return startProducts(spans.getOwnRows(queries),
                         keys[shared.spans.getStage(i)]);
  };
  auto startValues = [&](Tile &result, ArrayRef<Val> weights, Val i) {
    valueRing.await(i);
    startAdding(result, weights, values[valueRing.getStage(i)]);
  };
  // A lane carries the softmax, the weights whose values are still to be added,
  // their step, and whether that is the last.
  size_t softmaxSize = softmax.join().size();
  auto join = [](const Softmax &state, const Tile &weights, Val i, Val isLast) {
    Vals all = state.join();
    llvm::append_range(all, roundToLeft(weights));
    all.append({i, isLast});
    return all;
  };
  auto getWeights = [&](ArrayRef<Val> all) {
    return all.drop_front(softmaxSize).drop_back(2);
  };

  Spans::Note first = spans.awaitSpan(step);
  Tile scores = startScores(step);
  turns.pass();
  awaitProducts(b, 0, &scores);
  shared.spans.release(step);
  softmax.weigh(spans, scores, first.span, head);

  Vals end = e.loopWhile(
      join(softmax, scores, step, first.isLast),
      [](Vals all) { return invert(all.back()); },
      [&](Vals all) {
        Softmax state = softmax.with(all);
        Val last = all.end()[-2], next = last + 1;
        Spans::Note note = spans.awaitSpan(next);
        Tile weights = startScores(next);
        startValues(state.result, getWeights(all), last);
        turns.pass();
        awaitProducts(b, 1, &weights);
        shared.spans.release(next);
        Vals decays = state.weigh(spans, weights, note.span, head);
        settle(weights);
        valueRing.holdBack(last);
        awaitProducts(b, 0, {&state.result, &weights});
        valueRing.release(last);
        state.rescale(decays);
        return join(state, weights, next, note.isLast);
      });

  shared.own.release(ownStep);
  softmax = softmax.with(end);
  Val last = end.end()[-2];
  startValues(softmax.result, getWeights(end), last);
  awaitProducts(b, 0, &softmax.result);
  valueRing.release(last);
  step = last + 1;
}

Val Attention::consume(Val head, Spans::Cursor cursor, const Turns &turns) {
  Softmax softmax(b, padHead(op.getValueWidth()));
  Val hasSpans = spans.awaitOwn(cursor.own);
  e.when(invert(hasSpans), [&] { shared.own.release(cursor.own); });
  Vals all = softmax.join();
  all.push_back(cursor.span);
  all = e.when(hasSpans, all, [&] {
    Softmax state = softmax;
    Val step = cursor.span;
    attend(state, step, cursor.own, head, turns);
    Vals end = state.join();
    end.push_back(step);
    return end;
  });
  softmax = softmax.with(all);
  softmax.finish(spans, op, head);
  spans.finish(softmax.result, op.getEpilogue(), op.getValueWidth(), head);
  return all.back();
}

void Attention::emit() {
  Val zero = b.index(0), positions = b.get(op.getQueries());
  auto forItems = [&](function_ref<Val(Val, Spans::Cursor)> body) {
    Val items = narrow(b.get(op.getBatches()) * divideUp(positions, owned) *
                       op.getHeads());
    spans.forItems(zero, items, positions, op.getHeads(), {zero, zero}, body);
  };
  // Narrow heads can spare the registers for finding rows in a cache.
  Loading loading = HeadTiles::getLoading({&queries, &keys, &values});
  if (loading == Loading::Rows && getWidest(op) <= 64)
    loading = Loading::Tiles;
  specialise(
      b, loading,
      [&] {
        forItems([&](Val head, Spans::Cursor cursor) {
          return produce(head, cursor);
        });
      },
      [&] {
        Turns turns(b);
        forItems([&](Val head, Spans::Cursor cursor) {
          return consume(head, cursor, turns);
        });
      });
}

/// With narrow heads, softmax takes as long as the products, and a third
/// consumer hides more of it. That leaves the producer too few registers to
/// copy, and each consumer 160: too few for lengths that are not arguments, or
/// for a mask of several terms.
static bool fitsThree(kernel::AttentionOp op, const Inputs &inputs) {
  return getWidest(op) <= 64 && getSpanSize(op) == 128 &&
         !kernel::ScoreCap(op) && inputs.queries.tensor && inputs.keys.tensor &&
         inputs.values.tensor && inputs.values.endsAtLimit &&
         llvm::hasSingleElement(op.getLimit().front()) &&
         llvm::range_size(op.getMask().getOps<kernel::LoadOp>()) <= 1;
}

SmallVector<Variant> hopper::getVariants(kernel::AttentionOp op,
                                         TargetAttr target) {
  Inputs inputs(op, target);
  SmallVector<Variant> variants;
  for (int64_t consumers = fitsThree(op, inputs) ? 3 : 2; consumers >= 2;
       --consumers) {
    int64_t owned = consumers * warpgroupRows;
    Dim items = getExtent(op.getBatches()) *
                ceilDiv(getExtent(op.getQueries()), owned) * op.getHeads();
    // For each key: the products, and the softmax that they leave bare.
    int64_t cycles = getWidest(op) * (2 * consumers + 1) / 32;
    variants.push_back(
        {items,
         (1 + consumers) * warpgroupThreads,
         [=](Block &b) { Attention(b, op, inputs, owned).emit(); },
         {items, getExtent(op.getKeys()) * cycles}});
    variants.back().isOversized = consumers > 2 && getWidest(op) < 64;
  }
  return variants;
}
