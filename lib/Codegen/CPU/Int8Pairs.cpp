//===- Int8Pairs.cpp - Bytes, with AVX2 or AVX-512 alone ------------------===//
//
// vpmaddubsw sums the products of pairs of bytes in 16 bits, and saturates. So
// a group of activations is scaled until no weights could make it: among four
// that share a sum, those of one sign add up to at most 128, and 255 * 128
// fits. One large feature usually sets the scale anyway, so that costs little
// precision. Two steps then share their widening, and 64 products take three
// multiplications.
//
//===----------------------------------------------------------------------===//

#include "Int8.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

namespace {
struct Int8Pairs final : Int8MicroKernel {
  Int8Pairs(const Isa &isa, kernel::FormatAttr packed)
      : Int8MicroKernel(isa, packed) {
    shape.rows -= 2; // For the second step's operands.
  }

  Val measure(Val turn) const override;
  void addTurn(Function &f, Tile &counts, TileRows left,
               Memory codes) const override;
};
} // namespace

/// Of each pair of neighbours in steps 0 and 2, or 1 and 3.
static Val addFours(Val turn) {
  for (int64_t distance : {8, 1}) {
    auto others = llvm::map_to_vector(llvm::seq(turn.getLanes()),
                                      [&](int64_t i) { return i ^ distance; });
    turn = turn + pickLanes(turn, turn, others);
  }
  return turn;
}

/// The greater of the two signs' sums becomes 126, and rounding adds at most 2.
/// Codes of 4 bits are too small to saturate.
Val Int8Pairs::measure(Val turn) const {
  Val sizes = Int8MicroKernel::measure(turn);
  if (layout.bits == 4)
    return sizes;
  Val twice = addFours(sizes) + Int8MicroKernel::measure(addFours(turn));
  return twice * (127.0 / 126 / 2);
}

void Int8Pairs::addTurn(Function &f, Tile &counts, TileRows left,
                        Memory codes) const {
  Emitter &e = f.e;
  bool isWide = f.isa.isWide();
  Val ones = kernel::makeConstant(e, e.getI16Type(), 1).broadcast(2 * lanes);
  auto addPairs = [&](Val a, Val b, Val sum) {
    Val pairs =
        f.call("", isWide ? "avx512.pmaddubs.w.512" : "avx2.pmadd.ub.sw", ones,
               {reinterpret(b, e.getI8Type()), reinterpret(a, e.getI8Type())});
    return sum ? sum + pairs : pairs;
  };
  int64_t vectors = counts.shape.vectors, apart = layout.bits == 8 ? 2 : 1;
  for (int64_t first : {int64_t(0), 3 - apart}) {
    Vals rights[] = {loadStep(f, codes, first, vectors),
                     loadStep(f, codes, first + apart, vectors)};
    Val *count = counts.values.begin();
    for (int64_t row = 0; row < counts.shape.rows; ++row) {
      Memory own =
          left.start.as(e.getI32Type()) + (row * left.rowStride + first);
      Tile halves({1, vectors}, Vals(vectors));
      halves.addProduct(own, 0, rights[0], addPairs);
      halves.addProduct(own + apart, 0, rights[1], addPairs);
      for (Val sum : halves.values) {
        *count = *count +
                 f.call("", isWide ? "avx512.pmaddw.d.512" : "avx2.pmadd.wd",
                        *count, {sum, ones});
        ++count;
      }
    }
  }
}

std::unique_ptr<MicroKernel> cpu::createInt8Pairs(const Isa &isa,
                                                  kernel::FormatAttr packed) {
  return std::make_unique<Int8Pairs>(isa, packed);
}
