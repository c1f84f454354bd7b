//===- Int8.cpp - Products of bytes ---------------------------------------===//

#include "Int8.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

namespace arith = mlir::arith;

/// The bits of 2^-100, which keeps a group of zeros from dividing by 0.
static constexpr int32_t leastSize = (127 - 100) << 23;

Int8MicroKernel::Int8MicroKernel(const Isa &isa, kernel::FormatAttr packed)
    : MicroKernel(isa, packed),
      layout{packed.getRows(), width, packed.getBits(), packed.getCentered()},
      holdsSums(isa.isWide() && isa.hasVnni && layout.rows <= 64) {
  shape.rows /= holdsSums ? 2 : 1;
  perWord = 4;
  unit = layout.rows / perWord;
}

void Int8MicroKernel::convert(Function &f, Memory floats, Val depth,
                              Memory row) const {
  Emitter &e = f.e;
  mlir::Type i32 = e.getI32Type(), i8 = e.getI8Type();
  int64_t turn = depthUnroll * perWord;
  e.loop(0, depth / unit, 1, [&](Val number) {
    Memory from = floats + number * layout.rows, to = row + number * (unit + 2);
    // The bits of magnitudes sort as they do, with NaN last.
    Val zeros = kernel::makeConstant(e, i32, 0).broadcast(turn);
    Val largest =
        e.loop(0, layout.rows, turn, zeros, [&](Val i, Vals most) -> Vals {
          Val sizes = measure((from + i).load(turn));
          return {maximum(most[0], reinterpret(sizes, i32))};
        })[0];
    Val size = reduceLanes(nn::Reduction::Max, maximum(largest, leastSize))
                   .convert<arith::BitcastOp>(e.getF32Type());
    Val factor = 127.0 / size;
    Val sum =
        e.loop(0, layout.rows, turn, zeros, [&](Val i, Vals sums) -> Vals {
          // Adding this leaves the nearest integer in the low bits.
          Val bits =
              reinterpret((from + i).load(turn) * factor + 0x1.8p23, i32);
          (to.as(i8) + i).store(bits.convert<arith::TruncIOp>(i8));
          return {sums[0] + bits};
        })[0];
    sum = reduceLanes(nn::Reduction::Sum, sum) -
          int32_t(layout.rows * std::bit_cast<int32_t>(0x1.8p23F));
    (to + unit).store(size * (1.0 / 127));
    (to + (unit + 1))
        .store(layout.isCentered
                   ? sum * -(1 << (layout.bits - 1))
                   : sum.convert<arith::SIToFPOp>(e.getF32Type()));
  });
}

Vals Int8MicroKernel::loadStep(Function &f, Memory codes, int64_t step,
                               int64_t vectors) const {
  Memory row = codes.as(f.e.getI32Type()) + step * layout.bits / 8 * width;
  Vals words = Tile::load(f, {1, vectors}, row, 0).values;
  if (layout.bits == 4)
    for (Val &each : words)
      each = (each >> step % 2 * 4) & 0x0f0f0f0f;
  return words;
}

Tile Int8MicroKernel::countGroup(Function &f, const TileProduct &product,
                                 Val number, Val strip) const {
  Emitter &e = f.e;
  int64_t stride = product.left.rowStride;
  Memory left = product.left.start + number * (unit + 2);
  Tile counts(getStrip(product.rows), {});
  for (int64_t row = 0; row < product.rows; ++row) {
    Memory own = left.as(e.getI32Type()) + (row * stride + unit + 1);
    Val start = layout.isCentered ? own.load()
                                  : kernel::makeConstant(e, e.getI32Type(), 0);
    counts.values.append(counts.shape.vectors, start.broadcast(lanes));
  }
  Memory codes = product.panel + (number * (layout.getBytes() / 4) +
                                  strip * (counts.shape.vectors * lanes));
  Val turns =
      (number * countStrips(product.rows) + strip) * (unit / depthUnroll);
  counts.values =
      e.loop(0, unit, depthUnroll, counts.values, [&](Val k, Vals old) {
        Tile tile(counts.shape, std::move(old));
        product.fetch(turns + k / depthUnroll);
        addTurn(f, tile, {left + k, stride, 1},
                codes + k * (width * layout.bits / 8));
        return tile.values;
      });
  return counts;
}

/// Gives `add` the two factors of each vector of a group's product.
void Int8MicroKernel::scaleGroup(
    Function &f, const TileProduct &product, Val number, Val strip,
    function_ref<void(int64_t, int64_t, Val, Val)> add) const {
  Emitter &e = f.e;
  Tile counts = countGroup(f, product, number, strip);
  Memory group = product.panel + number * (layout.getBytes() / 4);
  Memory factors = product.left.start + (number * (unit + 2) + unit);
  for (int64_t i = 0; i < counts.shape.vectors; ++i) {
    Val column = (strip * counts.shape.vectors + i) * lanes;
    Val scales = (group + (column + layout.getScalesOffset() / 4)).load(lanes);
    Val zeros;
    if (!layout.isCentered)
      zeros = (group.as(e.getI8Type()) + (column + layout.getZerosOffset()))
                  .load(lanes)
                  .convert<arith::ExtUIOp>(e.getI32Type())
                  .convert<arith::SIToFPOp>(e.getF32Type());
    for (int64_t row = 0; row < product.rows; ++row) {
      Memory own = factors + row * product.left.rowStride;
      Val exact = counts.values[row * counts.shape.vectors + i]
                      .convert<arith::SIToFPOp>(e.getF32Type());
      if (zeros)
        exact = multiplyAdd(-zeros, (own + 1).load(), exact);
      add(row, i, exact * own.load(), scales);
    }
  }
}

void Int8MicroKernel::multiply(Function &f, const TileProduct &product) const {
  Emitter &e = f.e;
  TileShape strip = getStrip(product.rows);
  Val groups = product.depth / unit;
  if (holdsSums) {
    Tile sums = Tile::load(f, strip, product.from, width);
    sums.values = e.loop(0, groups, 1, sums.values, [&](Val number, Vals own) {
      scaleGroup(f, product, number, e.integer(0),
                 [&](int64_t row, int64_t i, Val a, Val b) {
                   Val &sum = own[row * strip.vectors + i];
                   sum = multiplyAdd(a, b, sum);
                 });
      return own;
    });
    return sums.store(product.to, width);
  }
  e.loop(0, groups, 1, [&](Val number) {
    Memory from = select(number > 0, product.to, product.from);
    from.isVolatile =
        true; // Or LLVM would carry the sums along, and spill them.
    e.loop(0, countStrips(product.rows), 1, [&](Val part) {
      scaleGroup(f, product, number, part,
                 [&](int64_t row, int64_t i, Val a, Val b) {
                   Val place = (part * strip.vectors + i) * lanes + row * width;
                   (product.to + place)
                       .store(multiplyAdd(a, b, (from + place).load(lanes)));
                 });
    });
  });
}
