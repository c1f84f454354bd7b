//===- Int8Vnni.cpp - Bytes, with AVX512-VNNI or AVX-VNNI -----------------===//

#include "Int8.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

namespace {
struct Int8Vnni final : Int8MicroKernel {
  using Int8MicroKernel::Int8MicroKernel;

  void addTurn(Function &f, Tile &counts, TileRows left,
               Memory codes) const override {
    mlir::Type byte = f.e.getI8Type();
    auto dot = [&](Val a, Val b, Val sum) {
      return f.call(f.isa.isWide() ? "avx512vnni" : "avxvnni",
                    toText("avx512.vpdpbusd.", 32 * lanes), sum,
                    {sum, reinterpret(b, byte), reinterpret(a, byte)});
    };
    for (int64_t step = 0; step < depthUnroll; ++step)
      counts.addProduct(left.start.as(f.e.getI32Type()) + step, left.rowStride,
                        loadStep(f, codes, step, counts.shape.vectors), dot);
  }
};
} // namespace

std::unique_ptr<MicroKernel> cpu::createInt8Vnni(const Isa &isa,
                                                 kernel::FormatAttr packed) {
  return std::make_unique<Int8Vnni>(isa, packed);
}
