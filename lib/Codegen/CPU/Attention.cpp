//===- Attention.cpp - Flash attention ------------------------------------===//
//
// A work item is a tile of queries of one head.
//
//===----------------------------------------------------------------------===//

#include "Flash.h"

#include "llvm/Support/SaveAndRestore.h"

#include <cfloat>
#include <numbers>

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

using kernel::attentionTile;

namespace {
/// Each query's largest score so far, and its sum of weights.
struct Softmax {
  Vals largest, sum;

  static Softmax split(ArrayRef<Val> state) {
    return {Vals(state.take_front(state.size() / 2)),
            Vals(state.take_back(state.size() / 2))};
  }
  Vals join() const {
    return llvm::to_vector(llvm::concat<const Val>(largest, sum));
  }
};

class Attention final : public Flash {
public:
  Attention(kernel::AttentionOp op, const Isa &isa, bool inBf16)
      : Flash(op, isa, inBf16), op(op) {}
  Val countItems(Function &f) override {
    return f.get(op.getBatches()) * op.getHeads() * countTiles(f);
  }
  Val run(Function &f, Val begin, Val end) override;

private:
  Val countTiles(Function &f) {
    return divideUp(f.get(op.getQueries()), attentionTile);
  }
  Softmax accumulate(Function &f, const Queries &q, const Keys &keys,
                     const Softmax &old);
  void storeResults(Function &f, const Queries &q, const Softmax &softmax);
  Val attend(Function &f, const Queries &q);
  Val attendTile(Function &f, const Queries &tile);

  kernel::AttentionOp op;
  Memory rows, results;
};
} // namespace

/// Turns the scores into weights, and adds their values to the results.
Softmax Attention::accumulate(Function &f, const Queries &q, const Keys &keys,
                              const Softmax &old) {
  Emitter &e = f.e;
  TileShape oneKey = {1, width / f.isa.lanes};
  Softmax next;
  next.largest =
      e.loop(0, keys.count, 1, old.largest, [&](Val i, Vals largest) {
        for (auto [most, score] :
             llvm::zip(largest,
                       Tile::load(f, oneKey, scores + i * width, width).values))
          most = select(score > most, score, most);
        return largest;
      });
  Vals decay;
  for (auto [before, after, sum] :
       llvm::zip(old.largest, next.largest, old.sum)) {
    decay.push_back(exp2OfNegative(before - after));
    next.sum.push_back(sum * decay.back());
  }
  int64_t perWord = micro->perWord, lanes = f.isa.lanes;
  if (perWord > 1)
    Tile(oneKey, Vals(oneKey.vectors, e.real(-HUGE_VAL, lanes)))
        .store(scores + keys.count * width, width);
  next.sum = e.loop(0, keys.count, perWord, next.sum, [&](Val i, Vals sums) {
    Tile word(oneKey, {});
    for (int64_t step = 0; step < perWord; ++step) {
      Tile weights = Tile::load(f, oneKey, scores + (i + step) * width, width);
      for (auto [weight, most, sum] :
           llvm::zip(weights.values, next.largest, sums)) {
        weight = exp2OfNegative(weight - most);
        sum = sum + weight;
      }
      for (auto [even, odd] : llvm::zip(word.values, weights.values))
        odd = pairUp(f, even, odd);
      word = weights;
    }
    word.store(scores + i * (width / perWord), width);
    return sums;
  });

  if (!op.getDropout().empty())
    forScores(f, q, keys, [&](Val, Val offset, Val factors) {
      (scores + offset).store((scores + offset).load(f.isa.lanes) * factors);
    });
  addWeighted(f, getValues(keys.first), keys.count, scores, valueWidth, results,
              decay);
  return next;
}

void Attention::storeResults(Function &f, const Queries &q,
                             const Softmax &softmax) {
  TileShape oneRow = {1, width / f.isa.lanes};
  Vals factors = llvm::map_to_vector(
      softmax.sum, [](Val sum) { return select(equal(sum, 0), 0, 1.0 / sum); });
  f.e.loop(0, valueWidth, 1, [&](Val i) {
    Tile row = Tile::load(f, oneRow, results + i * width, width);
    row.scale(factors);
    row.store(results + i * width, width);
  });
  storeColumns(f, q, op.getEpilogue(), valueWidth, rows, results);
  if (op.getStatistics().empty())
    return;

  Tile logSums(oneRow, {});
  for (auto [largest, sum] : llvm::zip(softmax.largest, softmax.sum))
    logSums.values.push_back(
        select(equal(sum, 0), HUGE_VAL,
               largest * std::numbers::ln2 + sum.apply<mlir::math::LogOp>()));
  logSums.store(rows, width);
  f.e.loop(0, q.count, 1, [&](Val i) {
    f.run(op.getStatistics(),
          {q.batch, q.first + i, q.head, (rows + i).load()});
  });
}

/// Returns how many keys it did not skip.
Val Attention::attend(Function &f, const Queries &q) {
  int64_t lanes = f.isa.lanes, vectors = width / f.isa.lanes;
  loadColumns(f, q, op.getQuery(), keyWidth, rows, queries);
  clear(f, results, (valueStride + lanes) * width);

  // A finite start keeps -inf from meeting itself while no key is visible.
  Softmax start{Vals(vectors, f.e.real(-FLT_MAX, lanes)),
                Vals(vectors, f.e.real(0, lanes))};
  Vals state =
      forKeys(f, q, start.join(), [&](const Keys &keys, const Vals &old) {
        computeScores(f, q, keys);
        return accumulate(f, q, keys, Softmax::split(old)).join();
      });
  storeResults(f, q, Softmax::split(ArrayRef(state).drop_back()));
  return state.back();
}

/// Few queries go a vector at a time. Returns the pairs that it did not skip.
Val Attention::attendTile(Function &f, const Queries &tile) {
  auto attendAll = [&](int64_t together, Val begin, Val end) {
    llvm::SaveAndRestore narrowed(width, together);
    return f.e.loop(begin, end, width, f.e.integer(0),
                    [&](Val i, Vals done) -> Vals {
                      Queries q = tile;
                      q.first = tile.first + i;
                      q.count = minimum(end - i, width);
                      return {done[0] + attend(f, q) * q.count};
                    })[0];
  };
  Val zero = f.e.integer(0);
  if (!f.isa.isWide())
    return attendAll(width, zero, tile.count);
  Val few = select(tile.count > width - f.isa.lanes, zero, tile.count);
  Val pairs = attendAll(f.isa.lanes, zero, few);
  return pairs + attendAll(width, few, tile.count);
}

Val Attention::run(Function &f, Val begin, Val end) {
  Emitter &e = f.e;
  prepare(f);
  rows = f.allocateFloats(width * std::max(keyStride, valueStride));
  results = allocateTile(f, valueStride);
  allocateHead(f, op.getKeys());

  // Consecutive items share their keys and values, which are copied once.
  Val tiles = countTiles(f);
  int64_t sharers = op.getHeads() / op.getGroups();
  return e.loop(
      begin, end, 1, {e.integer(-1), e.integer(0)}, [&](Val item, Vals state) {
        Val batch = item / tiles / op.getHeads(),
            number = item / tiles % op.getHeads();
        Val first = item % tiles * attentionTile,
            source = item / tiles / sharers;
        Vals limits = f.run(op.getLimit(), {batch});
        return e.when(first < limits[0], state, [&]() -> Vals {
          e.when(invert(equal(source, state[0])),
                 [&] { copyHead(f, batch, number / sharers, limits[1]); });
          Val last = minimum(first + attentionTile, limits[0]);
          Queries q{batch, number, first, last - first, limits[1]};
          return {source,
                  state[1] + attendTile(f, q) * (keyWidth + valueWidth)};
        });
      })[1];
}

std::unique_ptr<Kernel> cpu::createKernel(kernel::AttentionOp op,
                                          const Isa &isa, bool inBf16) {
  return std::make_unique<Attention>(op, isa, inBf16);
}
