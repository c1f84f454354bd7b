//===- Int8.h - Products of bytes -------------------------------*- C++ -*-===//
//
// Weights are unsigned, and activations signed. Each group of a row has a scale
// of its own, and a sum for the weights' zero to multiply. Those two follow the
// group's words. Where all weights have one zero, that product starts the
// counts. An instruction set brings only `addTurn`, and a file for it.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_CODEGEN_CPU_INT8_H
#define MOD_LIB_CODEGEN_CPU_INT8_H

#include "MicroKernel.h"

namespace mod::codegen::cpu {

class Int8MicroKernel : public MicroKernel {
public:
  Int8MicroKernel(const Isa &isa, kernel::FormatAttr packed);

  Val getPanelOffset(Val k) const final {
    return k * (layout.getBytes() / 4) / unit;
  }
  int64_t getRowLength(int64_t chunk) const final {
    return chunk / unit * (unit + 2);
  }
  void convert(Function &f, Memory floats, Val depth, Memory row) const final;
  void multiply(Function &f, const TileProduct &product) const final;

protected:
  /// Adds `depthUnroll` steps to `counts`, which are i32.
  virtual void addTurn(Function &f, Tile &counts, TileRows left,
                       Memory codes) const = 0;
  /// Sizes of a turn's activations, of which the greatest becomes 127.
  virtual Val measure(Val turn) const {
    return turn.apply<mlir::math::AbsFOp>();
  }
  /// The words of one step of a turn, with a byte for each code.
  Vals loadStep(Function &f, Memory codes, int64_t step, int64_t vectors) const;

  kernel::CodedPanel layout;
  /// Whether the sums stay in registers beside the counts, in half as many
  /// rows. Storing them after each of many small groups would take longer.
  bool holdsSums;

private:
  Tile countGroup(Function &f, const TileProduct &product, Val number,
                  Val strip) const;
  void scaleGroup(
      Function &f, const TileProduct &product, Val number, Val strip,
      function_ref<void(int64_t row, int64_t vector, Val, Val)> add) const;
};

std::unique_ptr<MicroKernel> createInt8Vnni(const Isa &isa,
                                            kernel::FormatAttr packed);
std::unique_ptr<MicroKernel> createInt8Pairs(const Isa &isa,
                                             kernel::FormatAttr packed);

} // namespace mod::codegen::cpu

#endif // MOD_LIB_CODEGEN_CPU_INT8_H
