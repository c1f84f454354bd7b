//===- AttentionBackward.cpp - The gradients of flash attention -----------===//
//
// A work item is a group of heads of one sequence. It alone adds to the
// gradients of that group's keys and values, so each tile of weights is
// computed once and nothing is atomic.
//
//===----------------------------------------------------------------------===//

#include "Flash.h"

#include "../Common/Masks.h"

#include <numbers>

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

namespace {
class AttentionBackward final : public Flash {
public:
  AttentionBackward(kernel::AttentionBackwardOp op, const Isa &isa)
      : Flash(op, isa), op(op) {}
  Val countItems(Function &f) override {
    return f.get(op.getBatches()) * op.getGroups();
  }
  Val run(Function &f, Val begin, Val end) override;

private:
  /// Of `headSums`, whose rows each hold a key and its value.
  int64_t getStride() const { return keyStride + valueStride; }
  void addToKeys(Function &f, Memory weights, Val keys, Memory rows, Val count,
                 int64_t stride, Memory sums);
  void pullBackTile(Function &f, const Queries &q, const Keys &keys);
  Val pullBackQueries(Function &f, const Queries &q);
  Val pullBackGroup(Function &f, Val batch, Val group);

  kernel::AttentionBackwardOp op;
  /// The queries and the result's gradient as rows, and the latter as columns.
  Memory queryRows, gradientRows, gradients;
  /// The gradients of a tile of scores, of its queries, and of the whole head.
  Memory pulls, querySums, headSums;
  Memory slopes, logSums, deltas;
};
} // namespace

/// sums[key][:] += weights[key][query] * rows[query][:], for `count` queries.
void AttentionBackward::addToKeys(Function &f, Memory weights, Val keys,
                                  Memory rows, Val count, int64_t stride,
                                  Memory sums) {
  for (int64_t first = 0; first < stride; first += width) {
    int64_t vectors = std::min(width, stride - first) / f.isa.lanes;
    forTiles(f, keys, vectors, [&](Val row, TileShape shape) {
      Memory own = sums + (row * getStride() + first);
      Tile sum = Tile::load(f, shape, own, getStride());
      sum.values = f.e.loop(0, count, 1, sum.values, [&](Val i, Vals carried) {
        Tile next(shape, std::move(carried));
        next.addProduct(weights + row * width + i, width,
                        rows + (i * stride + first));
        return next.values;
      });
      sum.store(own, getStride());
    });
  }
}

void AttentionBackward::pullBackTile(Function &f, const Queries &q,
                                     const Keys &keys) {
  int64_t lanes = f.isa.lanes;
  computeScores(f, q, keys, slopes);
  multiply(f, getValues(keys.first), keys.count, gradients, valueWidth, 1,
           pulls);
  forScores(f, q, keys, [&](Val query, Val offset, Val factors) {
    auto at = [&](Memory memory, Val i) { return (memory + i).load(lanes); };
    Val weight = exp2OfNegative(at(scores, offset) - at(logSums, query));
    Val pull = factors ? at(pulls, offset) * factors : at(pulls, offset);
    pull = (pull - at(deltas, query)) * weight * scale;
    (pulls + offset).store(cap ? pull * at(slopes, offset) : pull);
    (scores + offset).store(factors ? weight * factors : weight);
  });
  if (replacesScores(op.getMask()))
    forMasked(f, q, keys, [&](Val offset, ArrayRef<Val> mask) {
      Memory pull = pulls + offset;
      pull.store(select(mask.back(), pull.load(lanes), 0));
    });
  Memory sums = headSums + keys.first * getStride();
  addToKeys(f, scores, keys.count, gradientRows, q.count, valueStride,
            sums + keyStride);
  addToKeys(f, pulls, keys.count, queryRows, q.count, keyStride, sums);
  addWeighted(f, getKeys(keys.first), keys.count, pulls, keyWidth, querySums);
}

/// Returns how many keys it did not skip.
Val AttentionBackward::pullBackQueries(Function &f, const Queries &q) {
  loadColumns(f, q, op.getQuery(), keyWidth, queryRows, queries);
  loadColumns(f, q, op.getGradient(), valueWidth, gradientRows, gradients);
  f.e.loop(0, width, 1, [&](Val i) {
    Vals own = f.run(op.getStatistics(),
                     {q.batch, q.first + minimum(i, q.count - 1), q.head});
    (logSums + i).store(own[0] * std::numbers::log2e);
    (deltas + i).store(own[1]);
  });
  clear(f, querySums, (keyStride + f.isa.lanes) * width);
  Val seen = forKeys(f, q, {}, [&](const Keys &keys, const Vals &) {
    pullBackTile(f, q, keys);
    return Vals();
  })[0];
  storeColumns(f, q, op.getQueryEpilogue(), keyWidth, queryRows, querySums);
  return seen;
}

/// Returns how many pairs of a query and a key it did not skip.
Val AttentionBackward::pullBackGroup(Function &f, Val batch, Val group) {
  Emitter &e = f.e;
  Vals limits = f.run(op.getLimit(), {batch});
  copyHead(f, batch, group, limits[1]);
  clear(f, headSums, (limits[1] + f.isa.lanes) * getStride());
  int64_t sharers = op.getHeads() / op.getGroups();
  Val pairs = e.loop(
      group * sharers, (group + 1) * sharers, 1, e.integer(0),
      [&](Val number, const Vals &before) {
        return e.loop(0, limits[0], width, before,
                      [&](Val first, Vals done) -> Vals {
                        Queries q{batch, number, first,
                                  minimum(limits[0] - first, width), limits[1]};
                        return {done[0] + pullBackQueries(f, q) * q.count};
                      });
      })[0];
  e.loop(0, limits[1], 1, [&](Val t) {
    Memory sums = headSums + t * getStride();
    storeRow(f, op.getKeyEpilogue(), {batch, t, group}, keyWidth, sums);
    storeRow(f, op.getValueEpilogue(), {batch, t, group}, valueWidth,
             sums + keyStride);
  });
  return pairs;
}

Val AttentionBackward::run(Function &f, Val begin, Val end) {
  prepare(f);
  queryRows = f.allocateFloats(width * keyStride);
  gradientRows = f.allocateFloats(width * valueStride);
  gradients = f.allocateFloats(valueStride * width);
  pulls = allocateTile(f, kernel::attentionTile);
  querySums = allocateTile(f, keyStride);
  slopes = f.allocateFloats(cap ? kernel::attentionTile * width : 0);
  logSums = f.allocateFloats(width);
  deltas = f.allocateFloats(width);
  headSums = allocateHead(f, op.getKeys(), 1);

  return f.e.loop(
      begin, end, 1, f.e.integer(0), [&](Val item, Vals work) -> Vals {
        Val pairs =
            pullBackGroup(f, item / op.getGroups(), item % op.getGroups());
        return {work[0] + pairs * (3 * keyWidth + 2 * valueWidth)};
      })[0];
}

std::unique_ptr<Kernel> cpu::createKernel(kernel::AttentionBackwardOp op,
                                          const Isa &isa) {
  return std::make_unique<AttentionBackward>(op, isa);
}
