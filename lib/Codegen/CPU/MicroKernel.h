//===- MicroKernel.h - The inner loops of products --------------*- C++ -*-===//
//
// A 32-bit word holds one, two or four steps of a dot product, and a lane
// multiplies two words. So all precisions share their panels and their loops.
// A packed panel is as wide on every processor, and one with fewer registers
// takes it in strips.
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

/// Some rows times a panel.
struct TileProduct {
  int64_t rows;
  TileRows left;
  Memory panel;
  Val depth;
  /// The sums so far, and the new ones. Their rows are as wide as the panel.
  Memory from, to;
  /// Runs in each turn of the inner loop. Turns count on from strip to strip.
  function_ref<void(Val turn)> fetch;
};

/// This one is for f32. Depths and offsets count words, unless they say
/// otherwise.
class MicroKernel {
public:
  /// For panels that a kernel copies itself, unless they are `packed`.
  MicroKernel(const Isa &isa, kernel::FormatAttr packed);
  virtual ~MicroKernel() = default;

  /// The words for a depth of so many elements.
  int64_t count(int64_t elements) const {
    return perWord == 1
               ? elements
               : llvm::divideCeilSigned(elements, perWord * unit) * unit;
  }
  /// The registers for so many rows. A single row takes a whole panel at once.
  TileShape getStrip(int64_t rows) const {
    return {rows, rows == 1 ? width / lanes : shape.vectors};
  }
  int64_t countStrips(int64_t rows) const {
    return width / lanes / getStrip(rows).vectors;
  }
  /// Where step `k` lies in a panel.
  virtual Val getPanelOffset(Val k) const { return k * width; }
  /// The length of a row's copy, for a chunk of the depth.
  virtual int64_t getRowLength(int64_t chunk) const { return chunk; }
  /// Makes such a copy from `depth` words' worth of floats.
  virtual void convert(Function &f, Memory floats, Val depth,
                       Memory row) const {}
  virtual void multiply(Function &f, const TileProduct &product) const;
  /// One step, of floats.
  virtual void add(Function &f, Tile &sums, Memory column, int64_t stride,
                   Memory row) const {
    sums.addProduct(column, stride, row);
  }

  /// The accumulators, which nearly fill the registers.
  TileShape shape;
  /// The columns of a vector, and of a panel.
  int64_t lanes, width;
  /// The elements in a word, and what depths are padded to.
  int64_t perWord = 1, unit = depthUnroll;
};

/// The one for operands that are not packed.
std::unique_ptr<MicroKernel> createForFloats(const Isa &isa, bool inBf16);
/// The one for the packed operand of `op`.
std::unique_ptr<MicroKernel> createForPacked(const Isa &isa,
                                             kernel::MatMulOp op);

/// Words of bf16, from two vectors: of their neighbouring lanes, or of two
/// steps. These need `Isa::hasBf16`.
Val narrowToBf16(Function &f, Val first, Val second);
Val pairUp(Function &f, Val even, Val odd);

} // namespace mod::codegen::cpu

#endif // MOD_LIB_CODEGEN_CPU_MICROKERNEL_H
