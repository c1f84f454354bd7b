//===- MatMul.cpp - Register-blocked matrix products ----------------------===//
//
// A work item is a block of rows times a panel of columns. The items of a range
// that share a block run together, so that its rows are copied once:
//
//   for each chunk of the depth:  copy the block, through the lhs region    L2
//     for each panel:             prefetch the next one                     L2
//       for each tile of rows:    sum in registers; at the end, the epilogue
//
// The copy is where a gather happens. Rows in use are packed across batches, so
// unused slots cost nothing. Every sum runs in order of depth, whatever the
// ranges, so results do not depend on the number of threads.
//
//===----------------------------------------------------------------------===//

#include "Cpu.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

static constexpr int64_t blockRows = 128;
/// A block of this depth and two of its panels fit in 1 MiB of L2 together.
static constexpr int64_t deepestUnchunked = 896;
/// Deeper products keep partial sums there too, for this many panels at a time,
/// and so take small chunks.
static constexpr int64_t mostPanels = 16, deepestChunk = 192;
static constexpr int64_t floatsPerLine = 16;

static void prefetchToL2(Emitter &e, Memory memory) {
  mlir::LLVM::Prefetch::create(e, memory.pointer, /*rw=*/0, /*hint=*/2,
                               /*cache=*/1);
}

namespace {
/// The rows of one block.
struct Block {
  Val batch, count;
  /// The batch and the row that each one is.
  Memory batches, rows;
};

class MatMul final : public Kernel {
public:
  explicit MatMul(kernel::MatMulOp op);
  Val countItems(Function &f) override;
  Val run(Function &f, Val begin, Val end) override;

private:
  Val countRows(Function &f);
  Val countPanels(Function &f) {
    return divideUp(f.get(op.getColumns()), f.isa.getPanelWidth());
  }
  Block findBlock(Function &f, Val number, Val rows, Memory table);
  void copyBlock(Function &f, const Block &block, Val start, Val depth);
  Memory getPanel(Function &f, Val batch, Val panel, Val start, Val depth);
  Tile multiply(Function &f, Tile sums, Memory rows, Memory panel, Val depth,
                Memory ahead);
  void finish(Function &f, const Block &block, Val first, Val panel,
              const Tile &sums);
  void runPanels(Function &f, const Block &block, Val firstPanel, Val endPanel);

  kernel::MatMulOp op;
  int64_t chunk, stride;
  bool isChunked;
  Memory left, right, partial, finished;
};
} // namespace

MatMul::MatMul(kernel::MatMulOp op) : op(op) {
  std::optional<int64_t> depth = getExtent(op.getDepth()).getConstant();
  int64_t total = std::max<int64_t>(depth.value_or(deepestChunk), 1);
  isChunked = !depth || total > deepestUnchunked;
  int64_t chunks = isChunked ? llvm::divideCeilSigned(total, deepestChunk) : 1;
  chunk =
      int64_t(llvm::alignTo(llvm::divideCeil(total, chunks), floatsPerLine));
  stride = chunk / floatsPerLine % 2
               ? chunk
               : chunk + floatsPerLine; // Spreads rows over L1's sets.
  grain = 2;                            // Each range copies its block again.
}

/// The rows that are cut into blocks: all in use, or else a batch's bound.
Val MatMul::countRows(Function &f) {
  if (!op.getPacked())
    return f.get(op.getRows());
  return f.e.loop(0, f.get(op.getBatches()), 1, f.e.integer(0),
                  [&](Val batch, Vals sum) -> Vals {
                    return {sum[0] + f.run(op.getLimit(), {batch})[0]};
                  })[0];
}

Val MatMul::countItems(Function &f) {
  Val blocks = divideUp(countRows(f), blockRows);
  return (op.getPacked() ? blocks : blocks * f.get(op.getBatches())) *
         countPanels(f);
}

Block MatMul::findBlock(Function &f, Val number, Val rows, Memory table) {
  Emitter &e = f.e;
  // Blocks are as equal as whole tiles allow.
  int64_t tile = f.isa.matmul.rows;
  Val blocks = divideUp(rows, blockRows), tiles = divideUp(rows, tile),
      own = number % blocks;
  Val first = own * tiles / blocks * tile,
      last = (own + 1) * tiles / blocks * tile;

  Block block{number / blocks, {}, table, table + blockRows};
  Val lastBatch = op.getPacked() ? f.get(op.getBatches()) : block.batch + 1;
  Val seen = e.loop(
      block.batch, lastBatch, 1, e.integer(0),
      [&](Val batch, Vals start) -> Vals {
        Val end = start[0] + f.run(op.getLimit(), {batch})[0];
        e.loop(maximum(start[0], first), minimum(end, last), 1, [&](Val row) {
          (block.batches + (row - first)).store(batch);
          (block.rows + (row - first)).store(row - start[0]);
        });
        return {end};
      })[0];
  block.count = maximum(minimum(seen, last) - first, 0);
  return block;
}

void MatMul::copyBlock(Function &f, const Block &block, Val start, Val depth) {
  f.e.loop(0, block.count, 1, [&](Val i) {
    f.copyRow(op.getLhs(),
              {(block.batches + i).load(), (block.rows + i).load()}, start,
              depth, left + i * stride);
  });
  // The rest of the last tile is computed too, and must hold no denormals.
  int64_t tile = f.isa.matmul.rows;
  f.e.loop(block.count * stride, divideUp(block.count, tile) * tile * stride,
           f.isa.lanes,
           [&](Val i) { (left + i).store(f.e.real(0, f.isa.lanes)); });
}

Memory MatMul::getPanel(Function &f, Val batch, Val panel, Val start,
                        Val depth) {
  int64_t width = f.isa.getPanelWidth();
  if (op.getPacked()) {
    Val rows = divideUp(f.get(op.getDepth()), depthUnroll) * depthUnroll;
    return f.getMemory(op.getPacked()) + (panel * rows + start) * width;
  }
  Val columns = minimum(f.get(op.getColumns()) - panel * width, width);
  f.e.loop(0, divideUp(depth, depthUnroll) * depthUnroll, 1, [&](Val k) {
    Tile::zeros(f, {1, f.isa.matmul.vectors}).store(right + k * width, width);
    f.e.when(k < depth, [&] {
      f.copyRow(op.getRhs(), {batch, start + k}, panel * width, columns,
                right + k * width);
    });
  });
  return right;
}

Tile MatMul::multiply(Function &f, Tile sums, Memory rows, Memory panel,
                      Val depth, Memory ahead) {
  int64_t width = f.isa.getPanelWidth();
  sums.values =
      f.e.loop(0, depth, depthUnroll, sums.values, [&](Val k, Vals carried) {
        Tile tile(sums.shape, std::move(carried));
        prefetchToL2(f.e, ahead + k * (floatsPerLine / depthUnroll));
        for (int64_t step = 0; step < depthUnroll; ++step)
          tile.addProduct(rows + k + step, stride,
                          panel + k * width + step * width);
        return tile.values;
      });
  return sums;
}

void MatMul::finish(Function &f, const Block &block, Val first, Val panel,
                    const Tile &sums) {
  int64_t width = f.isa.getPanelWidth(), lanes = f.isa.lanes;
  sums.store(finished, width);
  Val columns = f.get(op.getColumns()), start = panel * width;
  bool isRagged = columns.getConstant().value_or(1) % lanes != 0;
  f.e.loop(0, minimum(block.count - first, sums.shape.rows), 1, [&](Val i) {
    Val batch = (block.batches + (first + i)).load(),
        row = (block.rows + (first + i)).load();
    f.e.loop(0, minimum(columns - start, width), lanes, [&](Val j) {
      Val mask = isRagged ? f.e.firstLanes(columns - start - j, lanes) : Val();
      Val sum = (finished + (i * width + j)).load(lanes);
      f.run(op.getEpilogue(), {batch, row, Lanes::from(start + j, lanes), sum},
            lanes, mask);
    });
  });
}

void MatMul::runPanels(Function &f, const Block &block, Val firstPanel,
                       Val endPanel) {
  Emitter &e = f.e;
  TileShape shape = f.isa.matmul;
  int64_t width = f.isa.getPanelWidth();
  Val total = f.get(op.getDepth());
  e.loop(0, maximum(total, 1), chunk, [&](Val start) {
    Val depth = isChunked ? minimum(total - start, chunk) : total;
    Val isLastChunk = isChunked ? start + chunk >= total : total >= 0;
    copyBlock(f, block, start, depth);
    e.loop(firstPanel, endPanel, 1, [&](Val panel) {
      Memory weights = getPanel(f, block.batch, panel, start, depth),
             next = weights;
      if (op.getPacked()) {
        Val wraps = (panel + 1 >= endPanel) & invert(isLastChunk);
        next = getPanel(f, block.batch,
                        select(wraps, firstPanel, (panel + 1) % countPanels(f)),
                        select(wraps, start + chunk, start), depth);
      }
      e.loop(0, block.count, shape.rows, [&](Val row) {
        Memory saved =
            partial + ((panel - firstPanel) * blockRows + row) * width;
        Tile sums = Tile::zeros(f, shape);
        if (isChunked)
          sums.values = e.when(start > 0, sums.values, [&] {
            return Tile::load(f, shape, saved, width).values;
          });
        // Each tile fetches its own part of the next panel.
        int64_t part = floatsPerLine / depthUnroll;
        Memory ahead =
            next + minimum(row / shape.rows * part, width - part) * depth;
        sums = multiply(f, sums, left + row * stride, weights, depth, ahead);
        e.when(invert(isLastChunk), [&] { sums.store(saved, width); });
        e.when(isLastChunk, [&] { finish(f, block, row, panel, sums); });
      });
    });
  });
}

Val MatMul::run(Function &f, Val begin, Val end) {
  int64_t width = f.isa.getPanelWidth();
  Memory table = f.allocate(f.e.getI64Type(), 2 * blockRows);
  finished = f.allocateFloats(f.isa.matmul.rows * width);
  left = f.allocateFloats(blockRows * stride);
  right = f.allocateFloats(op.getPacked() ? 0 : chunk * width);
  partial = f.allocateFloats(isChunked ? mostPanels * blockRows * width : 0);

  Val rows = countRows(f), panels = countPanels(f);
  return f.e.loopWhile(
      {begin, f.e.integer(0)}, [&](Vals state) { return state[0] < end; },
      [&](Vals state) -> Vals {
        Val item = state[0], first = item % panels,
            count = minimum(panels - first, end - item);
        if (isChunked)
          count = divideUp(count, divideUp(count, mostPanels));
        Block block = findBlock(f, item / panels, rows, table);
        f.e.when(block.count > 0,
                 [&] { runPanels(f, block, first, first + count); });
        Val columns =
            minimum(f.get(op.getColumns()) - first * width, count * width);
        return {item + count,
                state[1] + block.count * columns * f.get(op.getDepth())};
      })[1];
}

std::unique_ptr<Kernel> cpu::createKernel(kernel::MatMulOp op) {
  return std::make_unique<MatMul>(op);
}
