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
      layout{packed.getRows(), width, packed.getBits()} {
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
    (to + (unit + 1)).store(sum.convert<arith::SIToFPOp>(e.getF32Type()));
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

/// The floats stay in memory, since the integers fill the registers.
void Int8MicroKernel::addGroup(Function &f, const Tile &counts,
                               TileRows factors, Memory group, Val column,
                               Memory from, Memory to) const {
  Emitter &e = f.e;
  from.isVolatile = true; // Or LLVM would carry them along, and spill them.
  for (int64_t i = 0; i < counts.shape.vectors; ++i, column = column + lanes) {
    Val scales = (group + (column + layout.getScalesOffset() / 4)).load(lanes);
    Val zeros = (group.as(e.getI8Type()) + (column + layout.getZerosOffset()))
                    .load(lanes)
                    .convert<arith::ExtUIOp>(e.getI32Type())
                    .convert<arith::SIToFPOp>(e.getF32Type());
    for (int64_t row = 0; row < counts.shape.rows; ++row) {
      Memory own = factors.start + row * factors.rowStride;
      Val place = column + row * width;
      Val count = counts.values[row * counts.shape.vectors + i];
      Val exact = multiplyAdd(-zeros, (own + 1).load(),
                              count.convert<arith::SIToFPOp>(e.getF32Type()));
      (to + place)
          .store(multiplyAdd(exact * own.load(), scales,
                             (from + place).load(lanes)));
    }
  }
}

void Int8MicroKernel::multiply(Function &f, const TileProduct &product) const {
  Emitter &e = f.e;
  TileShape strip = getStrip(product.rows);
  int64_t strips = countStrips(product.rows), stride = product.left.rowStride;
  Vals zeros(strip.rows * strip.vectors,
             kernel::makeConstant(e, e.getI32Type(), 0).broadcast(lanes));
  e.loop(0, product.depth / unit, 1, [&](Val number) {
    Memory group = product.panel + number * (layout.getBytes() / 4);
    Memory left = product.left.start + number * (unit + 2);
    e.loop(0, strips, 1, [&](Val part) {
      Val column = part * (strip.vectors * lanes);
      Val turns = (number * strips + part) * (unit / depthUnroll);
      Vals counts = e.loop(0, unit, depthUnroll, zeros, [&](Val k, Vals old) {
        Tile tile(strip, std::move(old));
        product.fetch(turns + k / depthUnroll);
        addTurn(f, tile, {left + k, stride, 1},
                group + (k * (width * layout.bits / 8) + column));
        return tile.values;
      });
      addGroup(f, {strip, counts}, {left + unit, stride, 1}, group, column,
               select(number > 0, product.to, product.from), product.to);
    });
  });
}
