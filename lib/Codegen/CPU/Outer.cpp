//===- Outer.cpp - Sums of outer products ---------------------------------===//
//
// The depth of this product is the rows in use, packed across batches. Both
// operands are read along their rows, so nothing is transposed: a block is
// copied as strips one vector wide, in which a tile's scalars are neighbours.
//
//===----------------------------------------------------------------------===//

#include "Product.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

namespace {
class Outer final : public Product {
public:
  Outer(kernel::OuterOp op, const Isa &isa, bool inBf16)
      : Product(
            {op.getColumns(), {}, op.getRhs(), op.getEpilogue(), std::nullopt},
            createForFloats(isa, inBf16)),
        op(op) {}

private:
  Val countBlocks(Function &f) override {
    return divideUp(f.get(op.getHeight()), blockRows);
  }
  Val prepare(Function &f) override;
  Block findBlock(Function &f, Val number) override {
    Val first = number * blockRows;
    return {{}, first, minimum(f.get(op.getHeight()) - first, blockRows)};
  }
  void copyBlock(Function &f, const Block &block, Val start,
                 Val depth) override;
  TileRows getTileRows(Function &f, Val row) override {
    int64_t lanes = f.isa.lanes;
    return {left + (row / lanes * (chunk * lanes) + row % lanes), 1, lanes};
  }
  Leading getRhsRow(const Block &, Val k) override {
    return {(table + 2 * k).load(), (table + (2 * k + 1)).load()};
  }
  Leading getResultRow(const Block &block, Val row) override {
    return {block.first + row};
  }

  kernel::OuterOp op;
  /// The copy of a block, and the batch and the row of each step of the depth.
  Memory left, table;
};
} // namespace

Val Outer::prepare(Function &f) {
  Emitter &e = f.e;
  left = f.allocateFloats(blockRows * chunk);
  table = f.allocate(e.getI64Type(),
                     2 * getExtent(op.getBatches()) * getExtent(op.getRows()));
  return e.loop(0, f.get(op.getBatches()), 1, e.integer(0),
                [&](Val batch, Vals depth) -> Vals {
                  Val rows = f.run(op.getLimit(), {batch})[0];
                  e.loop(0, rows, 1, [&](Val row) {
                    (table + 2 * (depth[0] + row)).store(batch);
                    (table + (2 * (depth[0] + row) + 1)).store(row);
                  });
                  return {depth[0] + rows};
                })[0];
}

void Outer::copyBlock(Function &f, const Block &block, Val start, Val depth) {
  Emitter &e = f.e;
  int64_t lanes = f.isa.lanes;
  auto getPlace = [&](Val k, Val i) { return left + (i * chunk + k * lanes); };
  e.loop(0, depth, 1, [&](Val k) {
    e.loopVectors(block.count, lanes, [&](Val i, Val mask) {
      getPlace(k, i).store(loadWords(f, start + k, [&](Val step) {
        Leading row = getRhsRow(block, step);
        row.push_back(Lanes::from(block.first + i, lanes));
        return f.load(op.getLhs(), row, mask);
      }));
    });
  });
  e.loop(depth, divideUp(depth, depthUnroll) * depthUnroll, 1, [&](Val k) {
    e.loop(0, block.count, lanes,
           [&](Val i) { getPlace(k, i).store(e.real(0, lanes)); });
  });
}

std::unique_ptr<Kernel> cpu::createKernel(kernel::OuterOp op, const Isa &isa,
                                          bool inBf16) {
  return std::make_unique<Outer>(op, isa, inBf16);
}
