//===- Pipeline.cpp - Tiles of a product, through a ring ------------------===//

#include "Pipeline.h"

#include "Warpgroup.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;
using namespace mod::codegen::gpu::hopper;

namespace LLVM = mlir::LLVM;

static constexpr int64_t consumers = 2, mostStages = 8;

/// The first loads least for its products, the second hides its epilogue, and
/// the third spreads few rows over the chip.
static constexpr Schedule wholeDepth[] = {
    {128, 256, false}, {128, 128, true}, {64, 64, true}};
/// A depth in parts takes a second set of registers for the sums.
static constexpr Schedule inParts[] = {
    {128, 192, false}, {128, 128, false}, {64, 64, true, true}};

/// A tile waits for the tensor cores or for L2, at about an H100's rates.
static Dim estimateCycles(Schedule schedule, const Dim &depth) {
  constexpr int64_t products = 2048, l2Halves = 28, results = 12, start = 200;
  int64_t area = schedule.rows * schedule.columns;
  int64_t step =
      std::max(stageDepth * area / products,
               stageDepth * (schedule.rows + schedule.columns) / l2Halves);
  return ceilDiv(depth, stageDepth) * step +
         (start + (schedule.takesTurns ? 0 : area / results));
}

SmallVector<Variant> hopper::getScheduledVariants(
    const ProductSizes &sizes, const Sources &sources,
    const std::function<void(Block &, Schedule)> &emit) {
  ArrayRef<Schedule> schedules = sources.parts > 1 ? inParts : wholeDepth;
  SmallVector<Variant> variants;
  // Threads that copy would not keep up with the widest.
  for (const Schedule &schedule :
       schedules.drop_front(sources.loading == Loading::Tiles)) {
    int64_t shares = schedule.splits ? sources.parts : 1;
    variants.push_back(
        {sizes.countTiles(schedule.rows, schedule.columns) * shares,
         (1 + consumers) * warpgroupThreads,
         [=](Block &b) { emit(b, schedule); },
         {sizes.expectTiles(schedule.rows, schedule.columns) * shares,
          estimateCycles(schedule, ceilDiv(sizes.depth, shares))}});
    variants.back().isOversized =
        &schedule != &schedules.back() &&
        sizes.isDwarfedBy(schedule.rows, schedule.columns);
  }
  return variants;
}

static int64_t countStages(const Block &b, Schedule schedule) {
  constexpr int64_t spare =
      allSharedBytes - (consumers * warpgroupWarps + 1) * Epilogue::warpBytes;
  return std::min(mostStages, spare / ((schedule.rows + schedule.columns) *
                                       stageDepth * b.getOperandBytes()));
}

Pipeline::Pipeline(Block &b, Schedule schedule, Product::Transposed transposed,
                   int64_t parts)
    : b(b), e(b.e), schedule(schedule), transposed(transposed), parts(parts),
      stages(countStages(b, schedule)),
      left(transposed == Product::Left
               ? SharedTile(b, stageDepth, schedule.rows, stages)
               : SharedTile(b, schedule.rows, stageDepth, stages)),
      right(transposed == Product::Right
                ? SharedTile(b, schedule.columns, stageDepth, stages)
                : SharedTile(b, stageDepth, schedule.columns, stages)),
      epilogue(b, consumers * warpgroupWarps),
      ring(b, stages, schedule.takesTurns ? 1 : consumers) {}

Pipeline::Work Pipeline::getWork(Val item) const {
  if (!schedule.splits)
    return {item, b.index(0), steps};
  Val first = item % shares * partSteps;
  return {item / shares, first,
          select(shares > 1, minimum(first + partSteps, steps), steps)};
}

void Pipeline::runProducer(Produce produce) {
  Val zero = b.index(0);
  b.takeTiles(zero, items, zero, [&](Val item, Vals cursor) -> Vals {
    Work work = getWork(item);
    produce(work.tile, [&](Fill fill) {
      e.loop(work.first, work.end, b.index(1), [&](Val i) {
        Val step = cursor[0] + i - work.first, stage = ring.getStage(step);
        ring.fill(step, [&](const Delivery &delivery) {
          fill({left.getStage(stage), right.getStage(stage), i * stageDepth,
                delivery});
        });
      });
    });
    return {cursor[0] + work.end - work.first};
  });
  if (fences) { // No thread may end before its copies have.
    b.commitCopies();
    b.awaitCopies(0);
  }
}

Tile Pipeline::sumSteps(Val first, Val count, function_ref<void()> onceIssued) {
  bool isByDepth = transposed == Product::Left;
  SharedTile own = schedule.takesTurns
                       ? left
                       : left.advance(b.warp / warpgroupWarps,
                                      isByDepth ? Offset{0, warpgroupRows}
                                                : Offset{warpgroupRows, 0});
  Tile sums(
      b, schedule.rows / warpgroupWarps / (schedule.takesTurns ? 1 : consumers),
      schedule.columns);
  Val end = first + count;
  sums.values = e.loop(
      first, end, b.index(1), sums.values, [&](Val step, const Vals &old) {
        Val stage = ring.getStage(step);
        Tile more = sums.with(old);
        ring.await(step);
        if (fences)
          fenceProxies(b);
        startAdding(more, {own.advance(stage, {0, left.columns}), isByDepth},
                    {right.getStage(stage), transposed != Product::Right});
        awaitProducts(b, 1, {});
        e.when(step > first, [&] { ring.release(step - 1); });
        return more.values;
      });
  onceIssued();
  e.when(count > 0, [&] { ring.holdBack(end - 1); });
  awaitProducts(b, 0, &sums);
  e.when(count > 0, [&] { ring.release(end - 1); });
  return sums;
}

Tile Pipeline::sumWork(const Work &work, Val first,
                       function_ref<void()> onceIssued) {
  Val count = work.end - work.first;
  if (parts == 1)
    return sumSteps(first, count, onceIssued);
  Tile total(b, mmaRows, schedule.columns);
  total.values = e.loop(
      b.index(0), count, partSteps, total.values, [&](Val done, Vals sums) {
        Tile part =
            sumSteps(first + done, minimum(partSteps, count - done), [] {});
        for (auto [sum, term] : llvm::zip(sums, part.values))
          sum = sum + term;
        return sums;
      });
  onceIssued();
  return total;
}

/// An item's scratch memory has a record for each warp: a counter, and then its
/// sums, with the lanes side by side.
static constexpr int64_t counterBytes = 128;
static int64_t getRecordBytes(Schedule schedule) {
  return counterBytes + mmaRows * schedule.columns * int64_t(sizeof(float));
}

/// Each warp counts itself in the record of the first part. The last to come
/// adds them up, so none waits, and the counter wraps round to 0.
Val Pipeline::combineParts(Val item, Tile &sums) {
  auto getRecord = [&](Val part) {
    Val number =
        (item - item % parts + part) * warpgroupWarps + b.warp % warpgroupWarps;
    return scratch + number * getRecordBytes(schedule);
  };
  auto forPairs = [&](Val part, function_ref<void(Offset, Memory)> visit) {
    Memory own =
        (getRecord(part) + counterBytes).as(e.getF32Type()) + b.lane * 2;
    int64_t i = 0;
    sums.forEach([&](Offset offset, Val &) {
      if (offset.columns % 2 == 0)
        visit(offset, (own + 2 * warpSize * i++).alignedTo(2 * sizeof(float)));
    });
  };
  auto fence = [&] {
    LLVM::FenceOp::create(e, LLVM::AtomicOrdering::acq_rel, "device");
  };
  forPairs(item % parts, [&](Offset offset, Memory pair) {
    pair.store(sums.getPair(offset));
  });
  fence();
  b.warpBarrier();
  Val before = e.when(equal(b.lane, 0), b.index(0), [&]() -> Vals {
    return {e.wrap(LLVM::AtomicRMWOp::create(
        e, LLVM::AtomicBinOp::uinc_wrap, getRecord(b.index(0)).pointer,
        b.index(parts - 1), LLVM::AtomicOrdering::monotonic, "device"))};
  })[0];
  b.warpBarrier();
  Val isLast = equal(b.getFromLane(before, b.index(0)), parts - 1);
  sums.values = e.when(isLast, sums.values, [&] {
    fence();
    Tile total(b, mmaRows, schedule.columns);
    for (int64_t part = 0; part < parts; ++part)
      forPairs(b.index(part), [&](Offset offset, Memory pair) {
        Val terms = pair.load(2);
        for (int64_t i : {0, 1}) {
          Val &sum = total[{offset.rows, offset.columns + i}];
          sum =
              sum + e.wrap(mlir::vector::ExtractOp::create(e, terms.value, i));
        }
      });
    return total.values;
  });
  return isLast;
}

void Pipeline::runConsumer(Locate locate, Finish finish) {
  std::optional<Turns> turns;
  if (schedule.takesTurns)
    turns.emplace(b);
  auto consume = [&](Val item, const Work &work, Val first) {
    if (turns)
      turns->take();
    SmallVector<Vals, 2> places;
    Tile sums = sumWork(work, first, [&] {
      if (turns)
        turns->pass();
      Val row = (turns ? b.warp % warpgroupWarps : b.warp) * mmaRows;
      for (int64_t top = 0; top < (turns ? schedule.rows : warpgroupRows);
           top += warpgroupRows)
        settle(b, places.emplace_back(locate(work.tile, row + top)));
    });
    Val isFinal = kernel::makeConstant(e, e.getI1Type(), 1);
    if (schedule.splits) {
      Vals all = sums.values;
      all.push_back(isFinal);
      all = e.when(shares > 1, all, [&] {
        Tile whole = sums;
        Val isLast = combineParts(item, whole);
        whole.values.push_back(isLast);
        return whole.values;
      });
      isFinal = all.pop_back_val();
      sums.values = all;
    }
    e.when(isFinal, [&] {
      for (auto [band, place] : llvm::enumerate(places))
        finish(place, sums.getBand(int64_t(band)));
    });
  };
  // It carries the ring's next step, and whose turn it is.
  Val zero = b.index(0);
  b.takeTiles(zero, items, {zero, zero}, [&](Val item, Vals old) -> Vals {
    Work work = getWork(item);
    if (turns)
      e.when(equal(old[1], b.warp / warpgroupWarps),
             [&] { consume(item, work, old[0]); });
    else
      consume(item, work, old[0]);
    return {old[0] + work.end - work.first, old[1] ^ 1};
  });
}

void Pipeline::run(Loading loading, bool startsGathers, Val tiles, Val depth,
                   Produce produce, Locate locate, Finish finish) {
  fences = startsGathers;
  steps = narrow(divideUp(depth, stageDepth));
  partSteps = divideUp(steps, parts);
  shares = b.index(1);
  if (schedule.splits) {
    // The real count decides, so that no block has more than two items.
    constexpr int64_t mostItems = 2;
    shares =
        select(tiles <= b.countBlocks() * mostItems / parts, b.index(parts), 1);
    scratch =
        b.addScratch(mostItems * warpgroupWarps * getRecordBytes(schedule));
  }
  items = tiles * shares;
  specialise(
      b, loading, [&] { runProducer(produce); },
      [&] { runConsumer(locate, finish); });
}
