//===- Product.cpp - Register-blocked matrix products ---------------------===//

#include "Product.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

/// A block of this depth and two of its panels fit in 1 MiB of L2 together.
static constexpr int64_t deepestUnchunked = 896;
/// Deeper products keep partial sums there too, for so many rows of panels at a
/// time, and so take small chunks.
static constexpr int64_t mostPartialRows = 2048, deepestChunk = 192;

/// Each block copies the panels that are not packed, which weighs twice as much
/// beside products of bf16.
static int64_t chooseBlockRows(const MicroKernel &micro, bool isPacked) {
  return int64_t(
      llvm::alignTo(128 * (isPacked ? 1 : micro.perWord), micro.shape.rows));
}

Product::Product(const Operands &operands,
                 std::unique_ptr<MicroKernel> microKernel)
    : micro(std::move(microKernel)),
      blockRows(chooseBlockRows(*micro, bool(operands.packed))),
      operands(operands) {
  int64_t depth =
      std::max<int64_t>(micro->count(operands.depth.value_or(deepestChunk)), 1);
  isChunked =
      !operands.depth ||
      (depth * (blockRows / 128) > deepestUnchunked && !operands.isNarrow);
  int64_t chunks = isChunked ? llvm::divideCeilSigned(depth, deepestChunk) : 1;
  chunk = int64_t(llvm::alignTo(llvm::divideCeil(depth, chunks),
                                std::lcm(floatsPerLine, micro->unit)));
  grain = 2; // Each range copies its block again.
}

//===----------------------------------------------------------------------===//
// Panels
//===----------------------------------------------------------------------===//

/// Copies of panels take turns in two places.
Product::Panel Product::getPanel(Function &f, Val number, Val start, Val turn) {
  int64_t width = micro->width;
  Val depth = isChunked ? minimum(total - start, chunk) : total;
  if (!operands.packed)
    return {number, start, depth, copies + (turn & 1) * (chunk * width)};
  Val rows = divideUp(total, depthUnroll) * depthUnroll;
  Val place = matrix ? matrix * countPanels(f) + number : number;
  return {
      number, start, depth,
      f.getMemory(operands.packed).as(f.e.getF32Type()) +
          (place * micro->getPanelOffset(rows) + micro->getPanelOffset(start))};
}

Val Product::loadWords(Function &f, Val k, function_ref<Val(Val)> load) const {
  if (micro->perWord == 1)
    return load(k);
  auto loadOrZero = [&](Val i) {
    if (operands.depth == micro->count(operands.depth.value_or(0)) * 2)
      return load(i);
    return select(i < elements, load(minimum(i, elements - 1)), 0);
  };
  Val even = loadOrZero(2 * k);
  return pairUp(f, even, loadOrZero(2 * k + 1));
}

/// Copies a vector's worth of rows from `k` on, a row at a time.
void Product::copyRows(Function &f, const Block &block, const Panel &panel,
                       Val k) {
  int64_t width = micro->width, lanes = f.isa.lanes;
  Val first = panel.number * width, columns = f.get(operands.columns);
  bool isRagged = columns.getConstant().value_or(1) % width != 0;
  Val count = isRagged ? minimum(columns - first, width) : f.e.integer(width);
  Val end = minimum(k + lanes, panel.depth);
  f.e.loop(isRagged ? k : end, k + lanes, 1, [&](Val row) {
    Tile::zeros(f, {1, width / lanes}).store(panel.memory + row * width, width);
  });
  f.e.loop(k, end, 1, [&](Val row) {
    f.e.loopVectors(count, lanes, [&](Val j, Val mask) {
      Val words = loadWords(f, panel.start + row, [&](Val i) {
        Leading index = getRhsRow(block, i);
        index.push_back(Lanes::from(first + j, lanes));
        return f.load(operands.rhs, index, mask);
      });
      (panel.memory + (row * width + j)).store(words);
    });
  });
}

/// The same, a square of columns at a time.
void Product::copyColumns(Function &f, const Block &block, const Panel &panel,
                          Val k) {
  int64_t width = micro->width, lanes = f.isa.lanes;
  bool isWhole = operands.depth.value_or(1) % (lanes * micro->perWord) == 0;
  auto load = [&](Val first, Val column) {
    Val mask = isWhole ? Val() : f.e.firstLanes(elements - first, lanes);
    if (!isWhole)
      first = select(first < elements, first, 0);
    return f.load(operands.rhs,
                  {block.batch, Lanes::from(first, lanes), column}, mask);
  };
  Val first = (panel.start + k) * micro->perWord;
  Val last = f.get(operands.columns) - 1;
  bool isRagged = (last + 1).getConstant().value_or(1) % width != 0;
  f.e.loop(0, width, lanes, [&](Val j) {
    Tile square({lanes, 1}, {});
    for (int64_t i = 0; i < lanes; ++i) {
      Val column = panel.number * width + j + i;
      column = isRagged ? minimum(column, last) : column;
      Val words = load(first, column);
      if (micro->perWord > 1)
        words = narrowToBf16(f, words, load(first + lanes, column));
      square.values.push_back(words);
    }
    square.transpose();
    square.store(panel.memory + (k * width + j), width);
  });
}

void Product::copyPanel(Function &f, const Block &block, const Panel &panel,
                        Val begin, Val end) {
  if (!operands.packed)
    f.e.loop(begin, end, f.isa.lanes, [&](Val k) {
      if (operands.isTransposed)
        copyColumns(f, block, panel, k);
      else
        copyRows(f, block, panel, k);
    });
}

/// The first of the rows of `panel` that a tile copies.
Val Product::findShare(const Block &block, const Panel &panel, Val tile) const {
  Val tiles = divideUp(block.count, micro->shape.rows);
  Val share = divideUp(divideUp(panel.depth, micro->lanes), tiles);
  return minimum(tile * share * micro->lanes, panel.depth);
}

static void prefetchAll(Function &f, ArrayRef<Memory> places) {
  for (const Memory &place : places)
    f.prefetch(place);
}

/// Elements of a panel's source count in the order in which it is copied.
void Product::prefetch(Function &f, const Block &block, const Panel &panel,
                       Val element) {
  int64_t width = micro->width;
  Val line = element / floatsPerLine;
  Val k =
      operands.isTransposed ? line / width * floatsPerLine : element / width;
  Val column = (operands.isTransposed ? line : element) % width;
  Leading index =
      getRhsRow(block, minimum(panel.start * micro->perWord + k, elements - 1));
  index.push_back(
      minimum(panel.number * width + column, f.get(operands.columns) - 1));
  prefetchAll(f, f.findAccesses(operands.rhs, index));
}

/// The rows of a tile are too short for the processor to see a stream in them.
void Product::prefetchEpilogue(Function &f, const Block &block, Val first,
                               Val panel) {
  int64_t width = micro->width;
  Val last = f.get(operands.columns) - 1;
  f.e.loop(first, minimum(first + micro->shape.rows, block.count), 1,
           [&](Val i) {
             Leading row = getResultRow(block, i);
             row.append({Val(), f.e.real(0)});
             for (int64_t end = width; end > 0; end -= floatsPerLine) {
               row.end()[-2] = minimum(panel * width + (end - 1), last);
               prefetchAll(f, f.findAccesses(operands.epilogue, row));
             }
           });
}

//===----------------------------------------------------------------------===//
// Loops
//===----------------------------------------------------------------------===//

void Product::finish(Function &f, const Block &block, Val first, Val panel,
                     Memory sums) {
  int64_t width = micro->width, lanes = f.isa.lanes;
  Val columns = f.get(operands.columns), start = panel * width;
  bool isRagged = columns.getConstant().value_or(1) % lanes != 0;
  f.e.loop(0, minimum(block.count - first, micro->shape.rows), 1, [&](Val i) {
    Leading row = getResultRow(block, first + i);
    f.e.loop(0, minimum(columns - start, width), lanes, [&](Val j) {
      Val mask = isRagged ? f.e.firstLanes(columns - start - j, lanes) : Val();
      row.append({Lanes::from(start + j, lanes),
                  (sums + (i * width + j)).load(lanes)});
      f.run(operands.epilogue, row, lanes, mask);
    });
  });
}

/// Adds the product of `rows` rows of a tile. Meanwhile it asks for the tile's
/// share of the next panel, or for what lies just ahead if it has no company.
void Product::multiply(Function &f, const Block &block, const Panel &panel,
                       const Panel &next, Val tile, int64_t rows, Memory sums) {
  constexpr int64_t floatsAhead = 1024;
  Emitter &e = f.e;
  int64_t strips = micro->countStrips(rows);
  Val tiles = divideUp(block.count, micro->shape.rows);
  Val start =
      micro->getPanelOffset(operands.packed ? tile * next.depth / tiles
                                            : findShare(block, next, tile));
  Val pace =
      divideUp(micro->getPanelOffset(e.integer(depthUnroll)), tiles * strips);
  Memory ahead = next.memory + start;
  if (operands.packed && strips == 1)
    ahead = select(tiles > 1, ahead, panel.memory + floatsAhead);
  auto fetch = [&](Val turn) {
    if (operands.packed)
      return e.loop(0, pace, floatsPerLine,
                    [&](Val i) { f.prefetch(ahead + (turn * pace + i)); });
    for (int64_t i = 0; i < micro->perWord; ++i)
      prefetch(f, block, next,
               (start + turn * floatsPerLine) * micro->perWord +
                   i * floatsPerLine);
  };
  Memory from = isChunked ? select(panel.start > 0, sums, zeros) : zeros;
  micro->multiply(f, {rows, getTileRows(f, tile * micro->shape.rows),
                      panel.memory, panel.depth, from, sums, fetch});
}

/// Multiplies the block by `panel`. Partial sums are `saved` between chunks.
void Product::runTiles(Function &f, const Block &block, const Panel &panel,
                       const Panel &next, Memory saved) {
  Emitter &e = f.e;
  int64_t rows = micro->shape.rows;
  SmallVector<int64_t> heights = {rows};
  if (operands.packed)
    heights.push_back(rows / 2);
  if (operands.isNarrow)
    heights.push_back(1);
  Val isLast = isChunked ? panel.start + chunk >= total : total >= 0;
  Val tiles = divideUp(block.count, rows);
  e.loop(0, tiles, 1, [&](Val tile) {
    Val row = tile * rows, count = minimum(block.count - row, rows);
    Memory sums = isChunked ? saved + row * micro->width : partial;
    e.when(isLast, [&] { prefetchEpilogue(f, block, row, panel.number); });
    for (size_t i = 0; i < heights.size(); ++i) {
      int64_t lower = i + 1 < heights.size() ? heights[i + 1] : 0;
      e.when((count > lower) & (count <= heights[i]),
             [&] { multiply(f, block, panel, next, tile, heights[i], sums); });
    }
    e.when(isLast, [&] { finish(f, block, row, panel.number, sums); });
    // What the tile before has asked for is there by now.
    copyPanel(f, block, next, findShare(block, next, maximum(tile - 1, 0)),
              findShare(block, next, select(tile + 1 < tiles, tile, tiles)));
  });
}

void Product::runPanels(Function &f, const Block &block, Val isCopied,
                        Val firstPanel, Val endPanel) {
  Val zero = f.e.integer(0);
  Panel first = getPanel(f, firstPanel, zero, zero);
  copyPanel(f, block, first, zero, first.depth);
  f.e.loop(0, maximum(total, 1), chunk, [&](Val start) {
    f.e.when(invert(isCopied), [&] {
      copyBlock(f, block, start, getPanel(f, firstPanel, start, zero).depth);
    });
    f.e.loop(firstPanel, endPanel, 1, [&](Val number) {
      Val own = number - firstPanel;
      Val turn = start / chunk * (endPanel - firstPanel) + own;
      Val isEnd = number + 1 >= endPanel,
          wraps = isEnd & (start + chunk < total);
      Panel next =
          getPanel(f, select(wraps, firstPanel, (number + 1) % countPanels(f)),
                   select(wraps, start + chunk, start), turn + 1);
      if (!operands.packed)
        next.depth = select(isEnd & invert(wraps), 0, next.depth);
      runTiles(f, block, getPanel(f, number, start, turn), next,
               partial + own * (blockRows * micro->width));
    });
  });
}

Val Product::run(Function &f, Val begin, Val end) {
  int64_t width = micro->width;
  int64_t mostPanels = llvm::divideCeilSigned(mostPartialRows, blockRows);
  // One more than the number of the block that this thread has copied.
  Memory copied = f.allocate(f.e.getI64Type(), 1);
  zeros = f.allocateFloats(micro->shape.rows * width);
  f.e.loop(0, micro->shape.rows * width, f.isa.lanes,
           [&](Val i) { (zeros + i).store(f.e.real(0, f.isa.lanes)); });
  copies = f.allocateFloats(operands.packed ? 0 : 2 * chunk * width);
  partial = f.allocateFloats(
      (isChunked ? mostPanels * blockRows : micro->shape.rows) * width);
  elements = prepare(f);
  total = operands.depth ? f.e.integer(micro->count(*operands.depth))
                         : divideUp(elements, micro->perWord);

  Val panels = countPanels(f);
  return f.e.loopWhile(
      {begin, f.e.integer(0)}, [&](Vals state) { return state[0] < end; },
      [&](Vals state) -> Vals {
        Val item = state[0], first = item % panels,
            count = minimum(panels - first, end - item);
        if (isChunked)
          count = divideUp(count, divideUp(count, mostPanels));
        Block block = findBlock(f, item / panels);
        Val isCopied = equal(copied.load(), item / panels + 1);
        f.e.when(block.count > 0,
                 [&] { runPanels(f, block, isCopied, first, first + count); });
        if (!isChunked)
          copied.store(item / panels + 1);
        Val columns =
            minimum(f.get(operands.columns) - first * width, count * width);
        return {item + count, state[1] + block.count * columns * elements};
      })[1];
}
