//===- AttentionStep.cpp - One query's attention to a cache ---------------===//
//
// A work item is a span of one sequence's keys, for all heads. It reads those
// in the order of memory, and then their values, while it asks for the next
// span.
//
//===----------------------------------------------------------------------===//

#include "Cpu.h"

#include "../Common/Partials.h"

#include <numeric>

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

namespace LLVM = mlir::LLVM;

static constexpr int64_t spanSize = kernel::StepLayout::shortestSpan;

namespace {
class AttentionStep final : public Kernel {
public:
  explicit AttentionStep(kernel::AttentionStepOp op) : op(op) {}

  Val countItems(Function &f) override {
    return f.get(op.getBatches()) * divideUp(f.get(op.getKeys()), spanSize);
  }
  Val run(Function &f, Val begin, Val end) override;

private:
  /// As many as divide `width`, so that no vector needs a mask.
  static int64_t getLanes(Function &f, int64_t width) {
    return std::gcd(width, 8 * f.isa.lanes);
  }
  static void forVectors(Function &f, Val count, int64_t width,
                         function_ref<void(Val, Lanes, int64_t)> body);
  void prefetch(Function &f, bool isValue, Val position, Val group);
  void prefetchSpan(Function &f);
  void multiplyKeys(Function &f);
  void applySoftmax(Function &f, Val head, Memory part);
  void addValues(Function &f, Memory parts);
  void attend(Function &f, Val span, Val fresh);

  kernel::AttentionStepOp op;
  int64_t heads = op.getHeads(), groups = op.getGroups();
  int64_t keyWidth = op.getKeyWidth(), valueWidth = op.getValueWidth();
  Memory queries, scores;
  /// Of the item at hand: the sequence's keys, and those of its span.
  Val batch, keys, first, count;
};
} // namespace

/// Runs `body` on each vector of `count` heads or groups.
void AttentionStep::forVectors(Function &f, Val count, int64_t width,
                               function_ref<void(Val, Lanes, int64_t)> body) {
  int64_t lanes = getLanes(f, width);
  f.e.loop(0, count, 1, [&](Val head) {
    f.e.loop(0, width, lanes,
             [&](Val i) { body(head, Lanes::from(i, lanes), lanes); });
  });
}

void AttentionStep::prefetch(Function &f, bool isValue, Val position,
                             Val group) {
  for (const Memory &row : f.findAccesses(
           isValue ? op.getValue() : op.getKey(),
           {batch, minimum(position, keys - 1), group, f.e.integer(0)}))
    f.prefetch(row, isValue ? valueWidth : keyWidth);
}

/// For one that no span before it has asked for.
void AttentionStep::prefetchSpan(Function &f) {
  f.e.loop(first, first + count, 1, [&](Val position) {
    for (bool isValue : {false, true})
      f.e.loop(0, groups, 1,
               [&](Val group) { prefetch(f, isValue, position, group); });
  });
}

void AttentionStep::multiplyKeys(Function &f) {
  Emitter &e = f.e;
  int64_t lanes = std::gcd(keyWidth, f.isa.lanes), sharers = heads / groups;
  e.loop(0, count, 1, [&](Val k) {
    e.loop(0, groups, 1, [&](Val group) {
      prefetch(f, /*isValue=*/false, first + k + spanSize, group);
      int64_t wide = getLanes(f, keyWidth);
      Vals key;
      for (int64_t i = 0; i < keyWidth; i += wide)
        key.push_back(
            f.run(op.getKey(),
                  {batch, first + k, group, Lanes::from(e.integer(i), wide)},
                  wide)[0]);
      e.loop(group * sharers, (group + 1) * sharers, 1, [&](Val head) {
        Val sum = e.real(0, lanes);
        for (int64_t i = 0; i < keyWidth; i += lanes) {
          Val whole = key[i / wide];
          auto own = llvm::to_vector(llvm::seq(i % wide, i % wide + lanes));
          sum = multiplyAdd((queries + (head * keyWidth + i)).load(lanes),
                            pickLanes(whole, whole, own), sum);
        }
        (scores + (head * spanSize + k))
            .store(reduceLanes(nn::Reduction::Sum, sum));
      });
    });
  });
}

/// Turns a head's products into weights, of which the largest is 1.
void AttentionStep::applySoftmax(Function &f, Val head, Memory part) {
  Emitter &e = f.e;
  int64_t lanes = f.isa.lanes;
  Memory own = scores + head * spanSize;
  Val largest = e.loop(
      0, count, lanes, e.real(-FLT_MAX, lanes), [&](Val k, Vals most) -> Vals {
        Val mask = e.firstLanes(count - k, lanes);
        Val products = select(mask, (own + k).load(lanes), 0);
        Val score =
            f.run(op.getScore(),
                  {batch, head, Lanes::from(first + k, lanes), products}, lanes,
                  mask)[0];
        score = select(mask, score, -HUGE_VAL);
        (own + k).store(score);
        return {maximum(most[0], score)};
      })[0];
  largest = reduceLanes(nn::Reduction::Max, largest);
  Val total =
      e.loop(0, count, lanes, e.real(0, lanes), [&](Val k, Vals sum) -> Vals {
        Val weights =
            ((own + k).load(lanes) - largest).apply<mlir::math::ExpOp>();
        (own + k).store(weights);
        return {sum[0] + weights};
      })[0];
  kernel::StepLayout layout{valueWidth};
  (part + layout.getLargestOffset()).store(largest);
  (part + layout.getTotalOffset())
      .store(reduceLanes(nn::Reduction::Sum, total));
}

/// Takes a few rows at a time. Those past the count have weights of 0.
void AttentionStep::addValues(Function &f, Memory parts) {
  constexpr int64_t together = 4;
  Emitter &e = f.e;
  int64_t sharers = heads / groups;
  int64_t partSize = kernel::StepLayout{valueWidth}.getPartSize();
  int64_t lanes =
      std::gcd(valueWidth, f.isa.lanes * f.isa.getAttentionTile().vectors);
  forVectors(f, e.integer(heads), valueWidth,
             [&](Val head, Lanes i, int64_t wide) {
               (parts + (head * partSize + i.value)).store(e.real(0, wide));
             });
  auto add = [&](Val k, Val group, Val i) {
    Vals values;
    for (int64_t j = 0; j < together; ++j) {
      Val position = first + minimum(k + j, count - 1);
      values.push_back(f.run(op.getValue(),
                             {batch, position, group, Lanes::from(i, lanes)},
                             lanes)[0]);
    }
    e.loop(group * sharers, (group + 1) * sharers, 1, [&](Val head) {
      Memory own = parts + (head * partSize + i);
      Val sum = own.load(lanes);
      for (int64_t j = 0; j < together; ++j)
        sum = multiplyAdd((scores + (head * spanSize + k + j)).load(),
                          values[j], sum);
      own.store(sum);
    });
  };
  e.loop(0, count, together, [&](Val k) {
    e.loop(0, groups, 1, [&](Val group) {
      for (int64_t j = 0; j < together; ++j)
        prefetch(f, /*isValue=*/true, first + k + (j + spanSize), group);
      e.loop(0, valueWidth, lanes, [&](Val i) { add(k, group, i); });
    });
  });
}

void AttentionStep::attend(Function &f, Val span, Val fresh) {
  Emitter &e = f.e;
  auto append = [&](mlir::Region &region, int64_t width) {
    if (!region.empty())
      forVectors(f, e.integer(groups), width,
                 [&](Val group, Lanes i, int64_t lanes) {
                   f.run(region, {batch, group, i}, lanes);
                 });
  };
  e.when(equal(fresh / spanSize, span), [&] {
    append(op.getAppendKey(), keyWidth);
    append(op.getAppendValue(), valueWidth);
  });
  forVectors(f, e.integer(heads), keyWidth,
             [&](Val head, Lanes i, int64_t lanes) {
               (queries + (head * keyWidth + i.value))
                   .store(f.run(op.getQuery(), {batch, head, i}, lanes)[0]);
             });
  multiplyKeys(f);
  Partials partials(f, e, op, batch);
  e.loop(0, heads, 1, [&](Val head) {
    applySoftmax(f, head, partials.getPart(span, head));
  });
  addValues(f, partials.getPart(span, e.integer(0)));

  Memory counter = f.getMemory(op.getCounters()) + batch * groups;
  Val one = kernel::makeConstant(e, e.getI32Type(), 1);
  Val ended = e.wrap(LLVM::AtomicRMWOp::create(e, LLVM::AtomicBinOp::add,
                                               counter.pointer, one,
                                               LLVM::AtomicOrdering::acq_rel));
  Val all = divideUp(keys, spanSize);
  e.when(equal(fromStorage(ended + 1, e.getI32Type()), all), [&] {
    counter.store(one - one);
    forVectors(
        f, e.integer(heads), valueWidth, [&](Val head, Lanes i, int64_t lanes) {
          Val results = partials.combine(head, i.value, lanes, all,
                                         /*together=*/1, /*alignment=*/1);
          f.run(op.getEpilogue(), {batch, head, i, results}, lanes);
        });
  });
}

Val AttentionStep::run(Function &f, Val begin, Val end) {
  queries = f.allocateFloats(heads * keyWidth);
  scores = f.allocateFloats(heads * spanSize);
  Val bound = divideUp(f.get(op.getKeys()), spanSize);
  return f.e.loop(
      begin, end, 1, f.e.integer(0), [&](Val item, Vals work) -> Vals {
        batch = item / bound;
        first = item % bound * spanSize;
        Vals limits = f.run(op.getLimit(), {batch});
        keys = limits[0];
        count = maximum(minimum(keys - first, spanSize), 0);
        f.e.when(equal(item, begin) | equal(first, 0),
                 [&] { prefetchSpan(f); });
        f.e.when(count > 0, [&] { attend(f, item % bound, limits[1]); });
        return {work[0] + count * (heads * (keyWidth + valueWidth))};
      })[0];
}

std::unique_ptr<Kernel> cpu::createKernel(kernel::AttentionStepOp op) {
  return std::make_unique<AttentionStep>(op);
}
