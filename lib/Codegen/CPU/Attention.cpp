//===- Attention.cpp - Flash attention ------------------------------------===//
//
// A work item is a tile of queries of one head. Lanes are queries throughout:
//
//   scores[key][query]  = keys[key][:] . queries[:][query]
//   result[i][query]   += values[:][i] . weights[:][query]
//
// So softmax never reduces across lanes, and keys and values are used as the
// rows that they are. Only the queries and the result are transposed.
//
//===----------------------------------------------------------------------===//

#include "Cpu.h"

#include <cfloat>
#include <numbers>

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

using kernel::attentionTile;

/// 2^x for x <= 0, within 2e-7. It is exactly 0 from -127 down.
static Val exp2OfNegative(Val x) {
  x = select(x < -127, -127, x);
  // Adding this leaves round(x) + 127 in the low bits, ready to be an exponent.
  constexpr double shifter = 0x1.8p23 + 127;
  Val shifted = x + shifter, fraction = x - (shifted - shifter);
  Val series = fraction * 0.00132647271 + 0.00967151286;
  for (double coefficient : {0.0555073375, 0.240222421, 0.693146978, 1.0})
    series = series * fraction + coefficient;
  Val bits = shifted.convert<mlir::arith::BitcastOp>(x.builder->getI32Type())
             << 23;
  return series * bits.convert<mlir::arith::BitcastOp>(x.getElement());
}

namespace {
/// The queries that fit a tile's vectors, and the keys that they may see.
struct Queries {
  Val batch, head, first, count, keys;
};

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

class Attention final : public Kernel {
public:
  explicit Attention(kernel::AttentionOp op) : op(op) {}
  Val countItems(Function &f) override {
    return f.get(op.getBatches()) * op.getHeads() * countTiles(f);
  }
  Val run(Function &f, Val begin, Val end) override;

private:
  Val countTiles(Function &f) {
    return divideUp(f.get(op.getQueries()), attentionTile);
  }
  void copyHead(Function &f, Val batch, Val group, Val keys);
  void loadQueries(Function &f, const Queries &q);
  void storeResults(Function &f, const Queries &q, ArrayRef<Val> sums);
  void computeScores(Function &f, const Queries &q, Val firstKey, Val count,
                     Val state);
  Softmax accumulate(Function &f, Val firstKey, Val count, const Softmax &old);
  Val attend(Function &f, const Queries &q);
  Memory getKey(Val position) const {
    return head + position * (keyStride + valueStride);
  }
  Memory getValue(Val position) const { return getKey(position) + keyStride; }

  kernel::AttentionOp op;
  /// The queries at a time, and the padded sizes of a key and a value.
  int64_t width = 0, keyStride = 0, valueStride = 0;
  Memory rows, queries, scores, results, head;
};
} // namespace

/// Covers `count` rows with full tiles and then short ones, which may overrun.
static void forTiles(Function &f, Val count,
                     function_ref<void(Val, TileShape)> body) {
  TileShape full = f.isa.attention, last = {4, full.vectors};
  Val whole = count / full.rows * full.rows;
  f.e.loop(0, whole, full.rows, [&](Val row) { body(row, full); });
  f.e.loop(whole, count, last.rows, [&](Val row) { body(row, last); });
}

void Attention::copyHead(Function &f, Val batch, Val group, Val keys) {
  Val zero = f.e.integer(0);
  f.e.loop(0, keys, 1, [&](Val t) {
    f.copyRow(op.getKey(), {batch, t, group}, zero,
              f.e.integer(op.getKeyWidth()), getKey(t));
    f.copyRow(op.getValue(), {batch, t, group}, zero,
              f.e.integer(op.getValueWidth()), getValue(t));
  });
}

void Attention::loadQueries(Function &f, const Queries &q) {
  f.e.loop(0, width, 1, [&](Val i) {
    f.copyRow(
        op.getQuery(), {q.batch, q.first + minimum(i, q.count - 1), q.head},
        f.e.integer(0), f.e.integer(op.getKeyWidth()), rows + i * keyStride);
  });
  transpose(f, rows, width, keyStride, queries);
}

void Attention::storeResults(Function &f, const Queries &q,
                             ArrayRef<Val> sums) {
  Vals factors = llvm::map_to_vector(
      sums, [](Val sum) { return select(equal(sum, 0), 0, 1.0 / sum); });
  f.e.loop(0, op.getValueWidth(), 1, [&](Val i) {
    Tile row =
        Tile::load(f, {1, f.isa.attention.vectors}, results + i * width, width);
    row.scale(factors);
    row.store(results + i * width, width);
  });
  transpose(f, results, valueStride, width, rows);
  int64_t lanes = f.isa.lanes;
  f.e.loop(0, q.count, 1, [&](Val query) {
    f.e.loopVectors(
        f.e.integer(op.getValueWidth()), lanes, [&](Val i, Val mask) {
          Val result = (rows + (query * valueStride + i)).load(lanes);
          f.run(
              op.getEpilogue(),
              {q.batch, q.first + query, q.head, Lanes::from(i, lanes), result},
              lanes, mask);
        });
  });
}

/// Scores are kept times log2(e).
void Attention::computeScores(Function &f, const Queries &q, Val firstKey,
                              Val count, Val state) {
  Emitter &e = f.e;
  int64_t lanes = f.isa.lanes;
  double scale = op.getScale().convertToDouble();
  double cap = op.getSoftcap() ? op.getSoftcap()->convertToDouble() : 0;
  forTiles(f, count, [&](Val key, TileShape shape) {
    Memory keys = getKey(firstKey + key);
    Tile tile(shape,
              e.loop(0, op.getKeyWidth(), 1, Tile::zeros(f, shape).values,
                     [&](Val i, Vals sums) {
                       Tile next(shape, std::move(sums));
                       next.addProduct(keys + i, keyStride + valueStride,
                                       queries + i * width);
                       return next.values;
                     }));
    tile.scale(e.real(cap != 0 ? scale / cap : scale * std::numbers::log2e));
    tile.store(scores + key * width, width);
  });
  if (cap != 0)
    e.loop(0, count * width, lanes, [&](Val i) {
      (scores + i)
          .store((scores + i).load(lanes).apply<mlir::math::TanhOp>() *
                 (cap * std::numbers::log2e));
    });
  e.when(equal(state, int(kernel::Mixed)), [&] {
    e.loop(0, q.count, lanes, [&](Val query) {
      Val used = e.firstLanes(q.count - query, lanes);
      e.loop(0, count, 1, [&](Val key) {
        Val addend =
            f.run(op.getMask(),
                  {q.batch, q.head, Lanes::from(q.first + query, lanes),
                   firstKey + key},
                  lanes, used)[0];
        Memory score = scores + (key * width + query);
        score.store(score.load(lanes) + addend * std::numbers::log2e);
      });
    });
  });
}

/// Turns the scores into weights, and adds their values to the results.
Softmax Attention::accumulate(Function &f, Val firstKey, Val count,
                              const Softmax &old) {
  Emitter &e = f.e;
  TileShape oneKey = {1, f.isa.attention.vectors};
  Softmax next;
  next.largest = e.loop(0, count, 1, old.largest, [&](Val key, Vals largest) {
    for (auto [most, score] :
         llvm::zip(largest,
                   Tile::load(f, oneKey, scores + key * width, width).values))
      most = select(score > most, score, most);
    return largest;
  });
  Vals decay;
  for (auto [before, after, sum] :
       llvm::zip(old.largest, next.largest, old.sum)) {
    decay.push_back(exp2OfNegative(before - after));
    next.sum.push_back(sum * decay.back());
  }
  next.sum = e.loop(0, count, 1, next.sum, [&](Val key, Vals sums) {
    Tile weights = Tile::load(f, oneKey, scores + key * width, width);
    for (auto [weight, most, sum] :
         llvm::zip(weights.values, next.largest, sums)) {
      weight = exp2OfNegative(weight - most);
      sum = sum + weight;
    }
    weights.store(scores + key * width, width);
    return sums;
  });

  forTiles(f, e.integer(op.getValueWidth()), [&](Val i, TileShape shape) {
    Tile tile = Tile::load(f, shape, results + i * width, width);
    tile.scale(decay);
    Memory values = getValue(firstKey) + i;
    tile.values = e.loop(0, count, 1, tile.values, [&](Val key, Vals sums) {
      Tile sum(shape, std::move(sums));
      sum.addProduct(values + key * (keyStride + valueStride), 1,
                     scores + key * width);
      return sum.values;
    });
    tile.store(results + i * width, width);
  });
  return next;
}

/// Returns how many keys it did not skip.
Val Attention::attend(Function &f, const Queries &q) {
  Emitter &e = f.e;
  int64_t lanes = f.isa.lanes, vectors = f.isa.attention.vectors;
  loadQueries(f, q);
  e.loop(0, (valueStride + lanes) * width, lanes,
         [&](Val i) { (results + i).store(e.real(0, lanes)); });

  // A finite start keeps -inf from meeting itself while no key is visible.
  Vals state = Softmax{Vals(vectors, e.real(-FLT_MAX, lanes)),
                       Vals(vectors, e.real(0, lanes))}
                   .join();
  state.push_back(e.integer(0));
  state =
      e.loop(0, q.keys, attentionTile, state, [&](Val firstKey, Vals carried) {
        Val tile = f.run(op.getTile(), {q.batch, q.first / attentionTile,
                                        firstKey / attentionTile})[0];
        return e.when(invert(equal(tile, int(kernel::Hidden))), carried, [&] {
          Val count = minimum(q.keys - firstKey, attentionTile);
          computeScores(f, q, firstKey, count, tile);
          Vals next = accumulate(f, firstKey, count,
                                 Softmax::split(ArrayRef(carried).drop_back()))
                          .join();
          next.push_back(carried.back() + count);
          return next;
        });
      });
  storeResults(f, q, Softmax::split(ArrayRef(state).drop_back()).sum);
  return state.back();
}

Val Attention::run(Function &f, Val begin, Val end) {
  Emitter &e = f.e;
  int64_t lanes = f.isa.lanes;
  width = f.isa.attention.vectors * lanes;
  keyStride = int64_t(llvm::alignTo(op.getKeyWidth(), lanes));
  valueStride = int64_t(llvm::alignTo(op.getValueWidth(), lanes));
  // A vector's worth of spare rows takes what short tiles overrun.
  rows = f.allocateFloats(width * std::max(keyStride, valueStride));
  queries = f.allocateFloats(keyStride * width);
  scores = f.allocateFloats((attentionTile + lanes) * width);
  results = f.allocateFloats((valueStride + lanes) * width);
  head = f.allocateFloats((getExtent(op.getKeys()) + lanes) *
                          (keyStride + valueStride));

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
          Vals work = e.loop(
              first, last, width, state[1], [&](Val query, Vals done) -> Vals {
                Queries q{batch, number, query, minimum(last - query, width),
                          limits[1]};
                return {done[0] + attend(f, q) * q.count *
                                      (op.getKeyWidth() + op.getValueWidth())};
              });
          return {source, work[0]};
        });
      })[1];
}

std::unique_ptr<Kernel> cpu::createKernel(kernel::AttentionOp op) {
  return std::make_unique<Attention>(op);
}
