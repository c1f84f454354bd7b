//===- Flash.cpp - What attention's two directions share ------------------===//

#include "Flash.h"

#include "../Common/Masks.h"

#include <numbers>

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

using kernel::attentionTile;
using std::numbers::log2e;

//===----------------------------------------------------------------------===//
// Moving data
//===----------------------------------------------------------------------===//

void Flash::prepare(Function &f) {
  width = f.isa.getAttentionTile().vectors * f.isa.lanes;
  keyStride = int64_t(llvm::alignTo(keyWidth, f.isa.lanes));
  valueStride = int64_t(llvm::alignTo(valueWidth, f.isa.lanes));
  queries = f.allocateFloats(keyStride * width);
  scores = allocateTile(f, attentionTile);
  floats = f.allocateFloats(std::max(keyStride, 2 * valueStride));
}

Memory Flash::allocateHead(Function &f, mlir::Value keys, int64_t spare) {
  headKeys = f.allocateFloats((1 + spare) * (getExtent(keys) + f.isa.lanes) *
                              ((keyStride + valueStride) / micro->perWord));
  Val count = f.get(keys) + f.isa.lanes;
  headValues = getKeys(count).start;
  return getValues(count).start;
}

void Flash::clear(Function &f, Memory memory, const Term &count) {
  f.e.loop(0, count, f.isa.lanes,
           [&](Val i) { (memory + i).store(f.e.real(0, f.isa.lanes)); });
}

void Flash::pairRows(Function &f, Memory from, int64_t count, int64_t size,
                     Memory to) {
  if (micro->perWord == 1)
    return;
  int64_t lanes = f.isa.lanes;
  f.e.loop(0, count / 2, 1, [&](Val row) {
    f.e.loop(0, size, lanes, [&](Val i) {
      Memory even = from + (row * (2 * size) + i);
      (to + (row * size + i))
          .store(pairUp(f, even.load(lanes), (even + size).load(lanes)));
    });
  });
}

void Flash::copyToken(Function &f, mlir::Region &region, Val batch, Val token,
                      Val head, Val next, int64_t count, Memory to) {
  Val zero = f.e.integer(0);
  for (const Memory &row : f.findAccesses(region, {batch, token, next, zero}))
    f.prefetch(row, count);
  f.copyRow(region, {batch, token, head}, zero, f.e.integer(count), to);
}

/// A last key without a partner is paired with itself, at a weight of 0.
void Flash::copyHead(Function &f, Val batch, Val group, Val keys) {
  int64_t perWord = micro->perWord;
  Val next = minimum(group + 1, groups - 1);
  f.e.loop(0, keys, perWord, [&](Val first) {
    Memory values = getValues(first).start;
    f.e.loop(first, minimum(first + perWord, keys), 1, [&](Val t) {
      Memory row = getKeys(t).start;
      copyToken(f, key, batch, t, group, next, keyWidth,
                perWord > 1 ? floats : row);
      micro->convert(f, floats, f.e.integer(keyStride / perWord), row);
    });
    f.e.loop(0, perWord, 1, [&](Val i) {
      copyToken(f, value, batch, minimum(first + i, keys - 1), group, next,
                valueWidth, perWord > 1 ? floats + i * valueStride : values);
    });
    pairRows(f, floats, 2, valueStride, values);
  });
}

void Flash::loadColumns(Function &f, const Queries &q, mlir::Region &region,
                        int64_t count, Memory rows, Memory columns) {
  auto stride = int64_t(llvm::alignTo(count, f.isa.lanes));
  f.e.loop(0, width, 1, [&](Val i) {
    copyToken(f, region, q.batch, q.first + minimum(i, q.count - 1), q.head,
              minimum(q.head + 1, heads - 1), count, rows + i * stride);
  });
  transpose(f, rows, width, stride, columns);
  pairRows(f, columns, stride, width, columns);
}

void Flash::storeRow(Function &f, mlir::Region &epilogue,
                     SmallVector<Lanes> leading, int64_t count, Memory row) {
  int64_t lanes = f.isa.lanes;
  leading.resize(leading.size() + 2);
  f.e.loopVectors(f.e.integer(count), lanes, [&](Val i, Val used) {
    leading.end()[-2] = Lanes::from(i, lanes);
    leading.back() = (row + i).load(lanes);
    f.run(epilogue, leading, lanes, used);
  });
}

void Flash::storeColumns(Function &f, const Queries &q, mlir::Region &epilogue,
                         int64_t count, Memory rows, Memory columns) {
  auto stride = int64_t(llvm::alignTo(count, f.isa.lanes));
  transpose(f, columns, stride, width, rows);
  f.e.loop(0, q.count, 1, [&](Val i) {
    storeRow(f, epilogue, {q.batch, q.first + i, q.head}, count,
             rows + i * stride);
  });
}

//===----------------------------------------------------------------------===//
// Loops
//===----------------------------------------------------------------------===//

Vals Flash::forKeys(Function &f, const Queries &q, Vals state,
                    function_ref<Vals(const Keys &, Vals)> body) {
  state.push_back(f.e.integer(0));
  return f.e.loop(
      0, q.keys, attentionTile, state, [&](Val first, Vals carried) {
        Keys keys{first, minimum(q.keys - first, attentionTile),
                  f.run(tile, {q.batch, q.first / attentionTile,
                               first / attentionTile})[0]};
        return f.e.when(
            invert(equal(keys.state, int(kernel::Hidden))), carried, [&] {
              Vals next = body(keys, Vals(ArrayRef(carried).drop_back()));
              next.push_back(carried.back() + keys.count);
              return next;
            });
      });
}

void Flash::forTiles(Function &f, Val count, int64_t vectors,
                     function_ref<void(Val, TileShape)> body) {
  TileShape full = {f.isa.getAttentionTile().rows, vectors},
            last = {4, vectors};
  // One vector needs more rows, to hide the latency of a sum.
  if (vectors == 1 && f.isa.isWide())
    std::tie(full.rows, last.rows) = std::pair(16, 8);
  Val whole = (count + (full.rows - last.rows - 1)) / full.rows * full.rows;
  f.e.loop(0, whole, full.rows, [&](Val row) { body(row, full); });
  f.e.loop(whole, count, last.rows, [&](Val row) { body(row, last); });
}

void Flash::forScores(Function &f, const Queries &q, const Keys &keys,
                      function_ref<void(Val, Val, Val)> body) {
  int64_t lanes = f.isa.lanes;
  f.e.loop(0, q.count, lanes, [&](Val query) {
    Val used = f.e.firstLanes(q.count - query, lanes);
    f.e.loop(0, keys.count, 1, [&](Val i) {
      Val factors;
      if (!dropout.empty())
        factors = f.run(dropout,
                        {q.batch, q.head, Lanes::from(q.first + query, lanes),
                         keys.first + i},
                        lanes, used)[0];
      body(query, i * width + query, factors);
    });
  });
}

void Flash::forMasked(Function &f, const Queries &q, const Keys &keys,
                      function_ref<void(Val, ArrayRef<Val>)> body) {
  int64_t lanes = f.isa.lanes;
  f.e.when(keys.state >= int(kernel::Mixed), [&] {
    f.e.loop(0, q.count, lanes, [&](Val query) {
      Val used = f.e.firstLanes(q.count - query, lanes);
      f.e.loop(0, keys.count, 1, [&](Val i) {
        Vals values =
            f.run(mask,
                  {q.batch, q.head, Lanes::from(q.first + query, lanes),
                   keys.first + i},
                  lanes, used);
        body(i * width + query, values);
      });
    });
  });
}

//===----------------------------------------------------------------------===//
// Products
//===----------------------------------------------------------------------===//

void Flash::multiply(Function &f, Rows rows, Val count, Memory columns,
                     int64_t depth, double factor, Memory to) {
  forTiles(f, count, width / f.isa.lanes, [&](Val row, TileShape shape) {
    Memory own = rows.start + row * rows.stride;
    Tile sums(shape,
              f.e.loop(0, llvm::divideCeilSigned(depth, micro->perWord), 1,
                       Tile::zeros(f, shape).values, [&](Val i, Vals carried) {
                         Tile next(shape, std::move(carried));
                         micro->add(f, next, own + i, rows.stride,
                                    columns + i * width);
                         return next.values;
                       }));
    sums.scale(f.e.real(factor));
    sums.store(to + row * width, width);
  });
}

void Flash::addWeighted(Function &f, Rows rows, Val count, Memory weights,
                        int64_t size, Memory sums, ArrayRef<Val> decay) {
  forTiles(
      f, f.e.integer(size), width / f.isa.lanes, [&](Val i, TileShape shape) {
        Tile own = Tile::load(f, shape, sums + i * width, width);
        if (!decay.empty())
          own.scale(decay);
        own.values =
            f.e.loop(0, divideUp(count, micro->perWord), 1, own.values,
                     [&](Val row, Vals carried) {
                       Tile next(shape, std::move(carried));
                       micro->add(f, next, rows.start + i + row * rows.stride,
                                  1, weights + row * width);
                       return next.values;
                     });
        own.store(sums + i * width, width);
      });
}

void Flash::computeScores(Function &f, const Queries &q, const Keys &keys,
                          std::optional<Memory> slopes) {
  Emitter &e = f.e;
  int64_t lanes = f.isa.lanes;
  multiply(f, getKeys(keys.first), keys.count, queries, keyWidth,
           cap ? 1 : scale * log2e, scores);
  if (cap)
    e.loop(0, keys.count * width, lanes, [&](Val i) {
      Val capped = cap.apply((scores + i).load(lanes), scale);
      (scores + i).store(capped * log2e);
      if (slopes)
        (*slopes + i).store(cap.getSlope(capped));
    });
  forMasked(f, q, keys, [&](Val offset, ArrayRef<Val> values) {
    Memory score = scores + offset;
    score.store(applyMask(score.load(lanes), std::numbers::ln2, values));
  });
}
