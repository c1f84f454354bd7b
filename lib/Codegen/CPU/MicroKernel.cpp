//===- MicroKernel.cpp - Products of f32 and of bf16 ----------------------===//

#include "Int8.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

/// Tiles take 24 of 32 registers, or 12 of 16. Eight rows divide common
/// lengths, and 48 columns most widths. A strip of a packed panel is whole
/// lines, and the rows of any other tile divide a vector.
MicroKernel::MicroKernel(const Isa &isa, kernel::FormatAttr packed)
    : shape(packed && !isa.isWide() ? TileShape{6, 2}
                                    : TileShape{isa.lanes / 2, 3}),
      lanes(isa.lanes),
      width(packed ? packed.getColumns() : shape.vectors * lanes) {}

void MicroKernel::multiply(Function &f, const TileProduct &product) const {
  Emitter &e = f.e;
  TileShape strip = getStrip(product.rows);
  TileRows left = product.left;
  e.loop(0, countStrips(product.rows), 1, [&](Val number) {
    Val column = number * (strip.vectors * lanes);
    Val turns = number * divideUp(product.depth, depthUnroll);
    Memory panel = product.panel + column;
    Vals values = Tile::load(f, strip, product.from + column, width).values;
    values =
        e.loop(0, product.depth, depthUnroll, values, [&](Val k, Vals old) {
          Tile tile(strip, std::move(old));
          product.fetch(turns + k / depthUnroll);
          for (int64_t step = 0; step < depthUnroll; ++step)
            add(f, tile,
                left.start + k * left.depthStride + step * left.depthStride,
                left.rowStride, panel + k * width + step * width);
          return tile.values;
        });
    Tile(strip, values).store(product.to + column, width);
  });
}

//===----------------------------------------------------------------------===//
// bf16
//===----------------------------------------------------------------------===//

Val cpu::narrowToBf16(Function &f, Val first, Val second) {
  Val like = reinterpret(first, f.e.getBF16Type());
  return reinterpret(f.call("avx512bf16", "avx512bf16.cvtne2ps2bf16.512", like,
                            {second, first}),
                     f.e.getF32Type());
}

Val cpu::pairUp(Function &f, Val even, Val odd) {
  Val halves = reinterpret(narrowToBf16(f, even, odd), f.e.getI16Type());
  SmallVector<int64_t> order;
  for (int64_t i = 0; i < f.isa.lanes; ++i)
    order.append({i, f.isa.lanes + i});
  return reinterpret(pickLanes(halves, halves, order), f.e.getF32Type());
}

namespace {
struct Bf16MicroKernel final : MicroKernel {
  Bf16MicroKernel(const Isa &isa, kernel::FormatAttr packed)
      : MicroKernel(isa, packed) {
    perWord = 2;
  }

  void convert(Function &f, Memory floats, Val depth,
               Memory row) const override {
    Emitter &e = f.e;
    e.loop(0, 2 * depth, lanes, [&](Val i) {
      Val x = (floats + i).load(lanes);
      Val like = kernel::makeConstant(e, e.getBF16Type(), 0).broadcast(lanes);
      (row.as(e.getI16Type()) + i)
          .store(f.isa.hasBf16 ? f.call("avx512bf16",
                                        "avx512bf16.cvtneps2bf16.512", like, x)
                               : toStorage(x, e.getBF16Type()));
    });
  }

  void add(Function &f, Tile &sums, Memory column, int64_t stride,
           Memory row) const override {
    mlir::Type word = f.e.getI32Type(), half = f.e.getBF16Type();
    Tile right = Tile::load(f, {1, sums.shape.vectors}, row.as(word), 0);
    sums.addProduct(
        column.as(word), stride, right.values, [&](Val a, Val b, Val sum) {
          if (f.isa.hasBf16)
            return f.call("avx512bf16", "avx512bf16.dpbf16ps.512", sum,
                          {sum, reinterpret(b, half), reinterpret(a, half)});
          auto high = [&](Val x) {
            return reinterpret(x & -65536, f.e.getF32Type());
          };
          sum = multiplyAdd(high(a), high(b), sum);
          return multiplyAdd(high(a << 16), high(b << 16), sum);
        });
  }
};
} // namespace

std::unique_ptr<MicroKernel> cpu::createForFloats(const Isa &isa, bool inBf16) {
  return inBf16 ? std::make_unique<Bf16MicroKernel>(isa, nullptr)
                : std::make_unique<MicroKernel>(isa, nullptr);
}

std::unique_ptr<MicroKernel> cpu::createForPacked(const Isa &isa,
                                                  kernel::MatMulOp op) {
  kernel::FormatAttr format = op.getFormatAttr();
  if (format.getBits())
    return (isa.hasVnni ? createInt8Vnni : createInt8Pairs)(isa, format);
  if (nn::getElement(op.getPacked()).isBF16())
    return std::make_unique<Bf16MicroKernel>(isa, format);
  return std::make_unique<MicroKernel>(isa, format);
}
