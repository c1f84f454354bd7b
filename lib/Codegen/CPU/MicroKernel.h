//===- MicroKernel.h - Products of f32, of bf16 and of codes ----*- C++ -*-===//
//
// A 32-bit word holds one, two or four steps of a dot product, and a lane
// multiplies two words. So all precisions share their tiles and their loops.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_CODEGEN_CPU_MICROKERNEL_H
#define MOD_LIB_CODEGEN_CPU_MICROKERNEL_H

#include "Cpu.h"

namespace mod::codegen::cpu {

/// Where the rows of a tile lie in the copy of their block.
struct TileRows {
  Memory start;
  int64_t rowStride, depthStride;
};

/// Runs in each turn of the inner loop, with the words done so far.
using Fetch = function_ref<void(Val)>;

/// The inner loop of a product; this one is for f32. Depths and offsets count
/// words, unless they say otherwise.
class MicroKernel {
public:
  /// The one for the packed operand, or else for f32.
  static std::unique_ptr<MicroKernel> of(kernel::MatMulOp op);
  static std::unique_ptr<MicroKernel> ofBf16();
  virtual ~MicroKernel() = default;

  /// The words for a depth of so many elements.
  int64_t count(int64_t elements) const {
    return perWord == 1
               ? elements
               : llvm::divideCeilSigned(elements, perWord * unit) * unit;
  }
  /// Where step `k` lies in a panel.
  virtual Val getPanelOffset(Function &f, Val k) const {
    return k * f.isa.getPanelWidth();
  }
  /// The length of a row's copy, for a chunk of the depth.
  virtual int64_t getRowLength(int64_t chunk) const { return chunk; }
  /// Makes such a copy from `depth` words' worth of floats.
  virtual void convert(Function &f, Memory floats, Val depth, int64_t chunk,
                       Memory row) const {}
  /// Adds `rows` times `depth` steps of `panel`. `spare` has room for a tile.
  virtual Tile multiply(Function &f, Tile sums, TileRows rows, Memory panel,
                        Val depth, int64_t chunk, Memory spare,
                        Fetch fetch) const;
  /// One step, of floats.
  virtual void add(Function &f, Tile &sums, Memory column, int64_t stride,
                   Memory row) const {
    sums.addProduct(column, stride, row);
  }

  /// The elements in a word, and what depths are padded to.
  int64_t perWord = 1, unit = depthUnroll;
};

/// Words of bf16, from two steps' vectors. It needs `Isa::hasBf16`.
Val pairUp(Function &f, Val even, Val odd);

} // namespace mod::codegen::cpu

#endif // MOD_LIB_CODEGEN_CPU_MICROKERNEL_H
