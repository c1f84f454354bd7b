//===- Product.h - Register-blocked matrix products -------------*- C++ -*-===//
//
// A work item is a block of rows times a panel of columns. The items of a range
// that share a block run together, so that its rows are copied once:
//
//   for each chunk of the depth:  copy the block, through the lhs region    L2
//     for each panel:             prefetch the next one                     L2
//       for each tile of rows:    sum in registers; at the end, the epilogue
//
// If the depth is one chunk, the copy also serves the thread's next range.
//
// Where the panels are not packed already, each tile also copies the part of
// the next one that it has just prefetched. Every sum runs in order of depth,
// whatever the ranges, so results do not depend on the number of threads.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_CODEGEN_CPU_PRODUCT_H
#define MOD_LIB_CODEGEN_CPU_PRODUCT_H

#include "MicroKernel.h"

namespace mod::codegen::cpu {

class Product : public Kernel {
public:
  Val countItems(Function &f) final { return countBlocks(f) * countPanels(f); }
  Val run(Function &f, Val begin, Val end) final;

protected:
  static constexpr int64_t floatsPerLine = 16;
  using Leading = SmallVector<Lanes>;

  struct Block {
    Val batch, first, count;
  };
  struct Operands {
    mlir::Value columns, packed;
    mlir::Region &rhs, &epilogue;
    /// In elements, if it is static.
    std::optional<int64_t> depth;
    bool isTransposed = false, isNarrow = false;
  };

  Product(const Operands &operands, std::unique_ptr<MicroKernel> microKernel);

  virtual Val countBlocks(Function &f) = 0;
  /// Runs once for a range, and returns the depth in elements.
  virtual Val prepare(Function &f) = 0;
  virtual Block findBlock(Function &f, Val number) = 0;
  /// The copy must be finite up to whole tiles and `depthUnroll` steps.
  virtual void copyBlock(Function &f, const Block &block, Val start,
                         Val depth) = 0;
  virtual TileRows getTileRows(Function &f, Val row) = 0;
  /// The arguments ahead of the column, for `rhs` and for the epilogue.
  virtual Leading getRhsRow(const Block &block, Val k) = 0;
  virtual Leading getResultRow(const Block &block, Val row) = 0;

  /// The words of step `k`, from what `load` gives for each element of it.
  Val loadWords(Function &f, Val k, function_ref<Val(Val)> load) const;

  std::unique_ptr<MicroKernel> micro;
  /// Whole tiles.
  int64_t blockRows;
  /// The depth at a time. From here on, depths are in words.
  int64_t chunk;
  /// The matrix of a stack that the block at hand takes. Null without a stack.
  Val matrix;

private:
  /// Some rows of one panel.
  struct Panel {
    Val number, start, depth;
    Memory memory;
  };

  Val countPanels(Function &f) {
    return divideUp(f.get(operands.columns), micro->width);
  }
  Panel getPanel(Function &f, Val number, Val start, Val turn);
  void copyRows(Function &f, const Block &block, const Panel &panel, Val k);
  void copyColumns(Function &f, const Block &block, const Panel &panel, Val k);
  void copyPanel(Function &f, const Block &block, const Panel &panel, Val begin,
                 Val end);
  Val findShare(const Block &block, const Panel &panel, Val tile) const;
  void prefetch(Function &f, const Block &block, const Panel &panel,
                Val element);
  void prefetchEpilogue(Function &f, const Block &block, Val first, Val panel);
  void finish(Function &f, const Block &block, Val first, Val panel,
              Memory sums);
  void multiply(Function &f, const Block &block, const Panel &panel,
                const Panel &next, Val tile, int64_t rows, Memory sums);
  void runTiles(Function &f, const Block &block, const Panel &panel,
                const Panel &next, Memory saved);
  void runPanels(Function &f, const Block &block, Val isCopied, Val firstPanel,
                 Val endPanel);

  Operands operands;
  bool isChunked;
  Val elements, total;
  Memory zeros, copies, partial;
};

} // namespace mod::codegen::cpu

#endif // MOD_LIB_CODEGEN_CPU_PRODUCT_H
