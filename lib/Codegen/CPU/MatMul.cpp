//===- MatMul.cpp - Products of rows and a matrix -------------------------===//
//
// The copy of a block is where a gather happens. Rows in use are packed across
// batches, so unused slots cost nothing.
//
//===----------------------------------------------------------------------===//

#include "Product.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

namespace {
class MatMul final : public Product {
public:
  MatMul(kernel::MatMulOp op, std::unique_ptr<MicroKernel> microKernel)
      : Product({op.getColumns(), op.getPacked(), op.getRhs(), op.getEpilogue(),
                 getExtent(op.getDepth()).getConstant(), op.getTransposed(),
                 op.getNarrow()},
                std::move(microKernel)),
        op(op),
        isShared((op.getShared() || op.getPacked()) && !op.getStacked()),
        // An odd number of lines spreads the rows over L1's sets.
        stride(
            (llvm::divideCeilSigned(micro->getRowLength(chunk), floatsPerLine) |
             1) *
            floatsPerLine) {}

private:
  Val countRows(Function &f);
  Val countBlocks(Function &f) override;
  Vals findInStack(Function &f, Val number);
  Val prepare(Function &f) override;
  Block findBlock(Function &f, Val number) override;
  void copyBlock(Function &f, const Block &block, Val start,
                 Val depth) override;
  TileRows getTileRows(Function &, Val row) override {
    return {left + row * stride, stride, 1};
  }
  Leading getRhsRow(const Block &block, Val k) override {
    return {block.batch, k};
  }
  Leading getResultRow(const Block &, Val row) override {
    return {(batches + row).load(), (rows + row).load()};
  }

  kernel::MatMulOp op;
  bool isShared;
  int64_t stride;
  Val allRows;
  /// The batch and the row that each row of the block is, and its copy.
  Memory batches, rows, left;
  /// A row on its way to becoming words.
  Memory floats;
};
} // namespace

/// The rows that are cut into blocks: all in use, or else a batch's bound.
Val MatMul::countRows(Function &f) {
  return isShared ? f.countRows(op.getBatches(), op.getLimit())
                  : f.get(op.getRows());
}

/// A stack's matrices each get few of the rows, so only the blocks in use are
/// numbered. Returns how many there are; and the matrix of the block `number`,
/// its number there, and that matrix's rows.
Vals MatMul::findInStack(Function &f, Val number) {
  return f.e.loop(0, f.get(op.getBatches()), 1, Vals(4, f.e.integer(0)),
                  [&](Val batch, Vals old) -> Vals {
                    Val count = f.run(op.getLimit(), {batch})[0];
                    Val isReached = old[0] <= number;
                    return {old[0] + divideUp(count, blockRows),
                            select(isReached, batch, old[1]),
                            select(isReached, number - old[0], old[2]),
                            select(isReached, count, old[3])};
                  });
}

Val MatMul::countBlocks(Function &f) {
  if (op.getStacked())
    return findInStack(f, f.e.integer(0))[0];
  Val blocks = divideUp(countRows(f), blockRows);
  return isShared ? blocks : blocks * f.get(op.getBatches());
}

Val MatMul::prepare(Function &f) {
  batches = f.allocate(f.e.getI64Type(), blockRows);
  rows = f.allocate(f.e.getI64Type(), blockRows);
  left = f.allocateFloats(blockRows * stride);
  floats = f.allocateFloats(micro->perWord > 1 ? micro->perWord * chunk : 0);
  allRows = countRows(f);
  return f.get(op.getDepth());
}

Product::Block MatMul::findBlock(Function &f, Val number) {
  Emitter &e = f.e;
  // Blocks are as equal as whole tiles allow.
  int64_t tile = micro->shape.rows;
  Vals stack = op.getStacked() ? findInStack(f, number) : Vals();
  Val count = op.getStacked() ? stack[3] : allRows;
  Val blocks = divideUp(count, blockRows), tiles = divideUp(count, tile),
      own = op.getStacked() ? stack[2] : number % blocks;
  Val first = own * tiles / blocks * tile,
      last = (own + 1) * tiles / blocks * tile;

  matrix = op.getStacked() ? stack[1] : Val();
  Val firstBatch = matrix ? matrix : number / blocks;
  Val lastBatch = isShared ? f.get(op.getBatches()) : firstBatch + 1;
  Val seen = e.loop(firstBatch, lastBatch, 1, e.integer(0),
                    [&](Val batch, Vals start) -> Vals {
                      Val end = start[0] + f.run(op.getLimit(), {batch})[0];
                      e.loop(maximum(start[0], first), minimum(end, last), 1,
                             [&](Val row) {
                               (batches + (row - first)).store(batch);
                               (rows + (row - first)).store(row - start[0]);
                             });
                      return {end};
                    })[0];
  return {firstBatch, first, maximum(minimum(seen, last) - first, 0)};
}

void MatMul::copyBlock(Function &f, const Block &block, Val start, Val depth) {
  int64_t perWord = micro->perWord, lanes = f.isa.lanes;
  Val count = minimum(f.get(op.getDepth()) - start * perWord, depth * perWord);
  if (perWord > 1)
    f.e.loop(divideUp(count, lanes) * lanes, depth * perWord, lanes,
             [&](Val i) { (floats + i).store(f.e.real(0, lanes)); });
  f.e.loop(0, block.count, 1, [&](Val i) {
    Memory row = left + i * stride;
    f.copyRow(op.getLhs(), getResultRow(block, i), start * perWord, count,
              perWord > 1 ? floats : row);
    micro->convert(f, floats, depth, row);
  });
  // The rest of the last tile is computed too, and must hold no denormals.
  int64_t tile = micro->shape.rows;
  f.e.loop(block.count * stride, divideUp(block.count, tile) * tile * stride,
           f.isa.lanes,
           [&](Val i) { (left + i).store(f.e.real(0, f.isa.lanes)); });
}

std::unique_ptr<Kernel> cpu::createKernel(kernel::MatMulOp op, const Isa &isa,
                                          bool inBf16) {
  return std::make_unique<MatMul>(op, op.getPacked()
                                          ? createForPacked(isa, op)
                                          : createForFloats(isa, inBf16));
}
