//===- Sample.cpp - Choosing a token from its logits ----------------------===//
//
// A block takes a sequence, and follows the runtime's Chooser without sorting:
// top-k, top-p and the draw each ask where a running sum reaches some amount,
// which histograms find. Masses are integers, so that no sum depends on the
// order of atomics, and a seed always gives the same token. Penalties are
// applied first, to the logits in place.
//
//===----------------------------------------------------------------------===//

#include "Block.h"

#include "../Common/Selection.h"
#include "Math.h"
#include "mod/Runtime/Program.h"

#include <cfloat>
#include <numbers>

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

namespace arith = mlir::arith;
namespace LLVM = mlir::LLVM;
using runtime::Draw;

/// More would leave each too few registers.
static constexpr int64_t blockThreads = 512;
static constexpr int64_t digitBits = 11, bins = 1 << digitBits;
/// A key is a weight's 30 bits, and then this many of the token's complement.
static constexpr int64_t tokenBits = 25, tokenMask = (1 << tokenBits) - 1;
static constexpr int64_t keyBits = 30 + tokenBits;
static_assert(keyBits % digitBits == 0);
/// The mass of the likeliest token. A whole vocabulary's stays below 2^63.
static constexpr double unit = 0x1p38;
/// Below it, the host's weight is 0, and the token is no candidate.
static constexpr double leastExponent = -103.97;

namespace {
/// The first of some amounts at which their running sum reaches what is wanted.
struct Reached {
  /// `left` is what was still wanted as it came to that one.
  Val index, left, total;
};
/// The same of the tokens, from the likeliest on.
struct Cut {
  Val key, total;
};

class Sample {
public:
  Sample(Block &b, kernel::SampleOp op) : b(b), e(b.e), op(op) {}
  void emit();

private:
  using Wanted = function_ref<Val(Val total)>;

  /// The field of the Draw at this offset.
  Val getOption(size_t offset) const {
    return (options + offset / sizeof(double)).load();
  }
  Memory findLogit(Val token);
  Val getLogit(Val token);
  void applyPenalties();
  Val getExponent(Val logit) const { return (logit - largest) * coldness; }
  Val getWeight(Val logit) const {
    return exp2(getExponent(logit) * std::numbers::log2e);
  }
  Val getMass(Val logit) const {
    Val weight = getWeight(logit);
    return (select(weight < leastWeight, 0, weight) * unit)
        .convert<arith::FPToSIOp>(e.getI64Type());
  }
  /// Runs `body` on begin, begin + step, ... below `end`, and on a few more
  /// whose logits are -inf.
  Vals forTokens(Val begin, Val end, int64_t step, ArrayRef<Val> initial,
                 function_ref<Vals(Val token, Val logit, Vals)> body);
  Reached findReached(ArrayRef<Val> own, Wanted wanted);
  void addToBin(Memory bin, Val amount);
  Cut findCut(Val lowest, Val isByCount, Wanted wanted);
  Val drawInOrder(Wanted wanted);
  Val draw();

  Block &b;
  Emitter &e;
  kernel::SampleOp op;
  Val batch = widen(b.number), vocabulary = b.index(op.getVocabulary());
  Memory options;
  /// Tokens below `leastWeight` have no mass.
  Val largest, coldness, leastWeight;
};
} // namespace

static Val getToken(Val key) { return tokenMask - (key & tokenMask); }

/// At least 1, and at most `total`.
static Val takeShare(Val total, Val share) {
  Val exact = total.convert<arith::SIToFPOp>(share.getElement()) * share;
  Val part = exact.apply<mlir::math::CeilOp>().convert<arith::FPToSIOp>(
      total.getElement());
  return maximum(minimum(part, total), 1);
}

Memory Sample::findLogit(Val token) {
  return b.getMemory(op.getLogits()) + batch * op.getVocabulary() + token;
}

Val Sample::getLogit(Val token) {
  return fromStorage(findLogit(token).load(), nn::getElement(op.getLogits()));
}

void Sample::applyPenalties() {
  Val begin = b.index(Draw::words);
  auto replace = [&](size_t count, function_ref<Val(Val)> rule) {
    Val end = begin + getOption(count).convert<arith::FPToSIOp>(e.getI32Type());
    e.loop(begin + b.thread, end, b.index(blockThreads), [&](Val i) {
      Val token = (options + i).load().convert<arith::FPToSIOp>(e.getI32Type());
      findLogit(token).store(
          toStorage(rule(getLogit(token)), nn::getElement(op.getLogits())));
    });
    b.barrier();
    begin = end;
  };
  Val penalty = getOption(offsetof(Draw, penalty))
                    .convert<arith::TruncFOp>(e.getF32Type());
  replace(offsetof(Draw, penalizedCount), [&](Val logit) {
    return select(logit < 0, logit * penalty, logit / penalty);
  });
  replace(offsetof(Draw, suppressedCount),
          [&](Val) { return e.real(-HUGE_VAL); });
}

Vals Sample::forTokens(Val begin, Val end, int64_t step, ArrayRef<Val> initial,
                       function_ref<Vals(Val, Val, Vals)> body) {
  constexpr int64_t together = 8;
  return e.loop(
      begin, end, b.index(together * step), initial,
      [&](Val first, Vals carried) {
        Vals logits;
        for (int64_t i = 0; i < together; ++i)
          logits.push_back(getLogit(minimum(first + i * step, end - 1)));
        for (int64_t i = 0; i < together; ++i)
          carried = body(widen(first + i * step),
                         select(first + i * step < end, logits[i], -HUGE_VAL),
                         carried);
        return carried;
      });
}

/// Each thread has as many amounts, and they are in the order of the threads.
Reached Sample::findReached(ArrayRef<Val> own, Wanted wanted) {
  Memory found = b.allocate(e.getI64Type(), 2);
  Val sum = e.integer(0);
  for (Val amount : own)
    sum = sum + amount;
  Block::Scan scan = b.scan(sum);
  Val left = wanted(scan.total) - scan.before;
  for (size_t i = 0; i < own.size(); ++i) {
    e.when((left > 0) & (left <= own[i]), [&] {
      found.store(widen(b.thread) * own.size() + i);
      (found + 1).store(left);
    });
    left = left - own[i];
  }
  b.barrier();
  Val index = found.load();
  return {index, (found + 1).load(), scan.total};
}

/// In halves, since shared memory adds only 32 bits at once.
void Sample::addToBin(Memory bin, Val amount) {
  auto add = [&](Memory half, Val part) {
    return e.wrap(LLVM::AtomicRMWOp::create(e, LLVM::AtomicBinOp::add,
                                            half.pointer, narrow(part),
                                            LLVM::AtomicOrdering::monotonic));
  };
  Val high = (widen(add(bin, amount)) + amount) >> 32;
  e.when(high > 0, [&] { add(bin + b.index(bins), high); });
}

/// Among the tokens whose keys are at least `lowest`. It finds a digit of the
/// key at a time, until only one token begins with those.
Cut Sample::findCut(Val lowest, Val isByCount, Wanted wanted) {
  Memory histogram = b.allocate(e.getI32Type(), 2 * bins);
  enum : uint8_t { Unknown, Known, Left, Total, Matches, Key };
  Val zero = e.integer(0);
  auto refine = [&](Vals old) -> Vals {
    for (int64_t i = 0; i < 2 * bins; i += blockThreads)
      (histogram + (b.thread + i)).store(b.index(0));
    b.barrier();
    Val shift = maximum(old[Unknown] - digitBits, 0);
    auto visit = [&](Val token, Val logit, Vals seen) {
      Val bits = getWeight(logit).convert<arith::BitcastOp>(e.getI32Type());
      Val key = (widen(bits) << tokenBits) | (tokenMask - token);
      Val matches = (getExponent(logit) > leastExponent) & (key >= lowest) &
                    equal(key >> old[Unknown], old[Known]);
      return e.when(matches, seen, [&]() -> Vals {
        Val amount = select(isByCount, 1, getMass(logit));
        Val bin = bins - 1 - narrow(key >> shift) % bins;
        e.when(amount > 0, [&] { addToBin(histogram + bin, amount); });
        return {seen[0] + 1, key};
      });
    };
    Vals seen =
        forTokens(b.thread, vocabulary, blockThreads, {zero, zero}, visit);
    b.barrier();
    Vals own;
    for (int64_t i = 0; i < bins / blockThreads; ++i) {
      Memory bin = histogram + (b.thread * (bins / blockThreads) + i);
      Val low = widen(bin.load());
      own.push_back(low | widen((bin + b.index(bins)).load()) << 32);
    }
    Val isFirst = equal(old[Unknown], keyBits);
    Reached bin = findReached(own, [&](Val total) {
      return select(isFirst, wanted(total), old[Left]);
    });
    Val matches = b.reduce(nn::Reduction::Sum, seen[0], blockThreads);
    return {shift,    old[Known] * bins + (bins - 1 - bin.index),
            bin.left, select(isFirst, bin.total, old[Total]),
            matches,  b.reduce(nn::Reduction::Max, seen[1], blockThreads)};
  };
  Vals end = e.loopWhile(
      {e.integer(keyBits), zero, zero, zero, e.integer(2), zero},
      [](Vals state) { return state[Matches] > 1; }, refine);
  return {end[Key], end[Total]};
}

/// In the order of the tokens. Each round, the warps share out the range that
/// the last one found.
Val Sample::drawInOrder(Wanted wanted) {
  constexpr int64_t warps = blockThreads / warpSize;
  auto refine = [&](Vals range) -> Vals {
    Val each = divideUp(range[1] - range[0], warps);
    auto getEnd = [&](Val begin) { return minimum(begin + each, range[1]); };
    Val begin = range[0] + b.warp * each;
    Val mass = forTokens(begin + b.lane, getEnd(begin), warpSize, e.integer(0),
                         [&](Val, Val logit, Vals sum) -> Vals {
                           return {sum[0] + getMass(logit)};
                         })[0];
    mass = b.reduce(nn::Reduction::Sum, mass, warpSize);
    Reached part =
        findReached(select(equal(b.lane, 0), mass, 0), [&](Val total) {
          return select(range[2] > 0, range[2], wanted(total));
        });
    begin = range[0] + narrow(part.index) / warpSize * each;
    return {begin, getEnd(begin), part.left};
  };
  return widen(e.loopWhile(
      {b.index(0), vocabulary, e.integer(0)},
      [](Vals range) { return range[1] - range[0] > 1; }, refine)[0]);
}

Val Sample::draw() {
  Val topK =
      getOption(offsetof(Draw, topK)).convert<arith::FPToSIOp>(e.getI64Type());
  Val topP = getOption(offsetof(Draw, topP));
  Val minP =
      getOption(offsetof(Draw, minP)).convert<arith::TruncFOp>(e.getF32Type());
  Val number = getOption(offsetof(Draw, number));
  // Top-k and top-p each raise the lowest key, and leave the tokens sorted.
  Vals start = {e.integer(0), kernel::makeConstant(e, e.getI1Type(), 0)};
  Vals end = e.loop(0, 3, 1, start, [&](Val stage, Vals old) {
    Val isTopK = equal(stage, 0), isTopP = equal(stage, 1);
    leastWeight = select(isTopK | isTopP, 0, minP);
    Val runs = select(isTopK, (topK > 0) & (topK < op.getVocabulary()),
                      select(isTopP, (topP > 0) & (topP < 1), old[1]));
    return e.when(runs, old, [&]() -> Vals {
      Cut cut = findCut(old[0], isTopK, [&](Val total) {
        return select(isTopK, minimum(topK, total),
                      takeShare(total, select(isTopP, topP, number)));
      });
      return {cut.key, invert(isTopK) | (topK < cut.total)};
    });
  });
  leastWeight = minP;
  return e.when(invert(end[1]), getToken(end[0]), [&]() -> Vals {
    return {drawInOrder([&](Val total) { return takeShare(total, number); })};
  })[0];
}

void Sample::emit() {
  options = b.getMemory(op.getDraws());
  options = options + batch * getOption(offsetof(Draw, width))
                                  .convert<arith::FPToSIOp>(e.getI64Type());
  applyPenalties();
  Val isReal = kernel::makeConstant(e, e.getI1Type(), 1);
  Val best = forTokens(
      b.thread, vocabulary, blockThreads, e.integer(0),
      [&](Val token, Val logit, Vals most) -> Vals {
        Val rank = getSelectionRank(logit, isReal, invert(equal(logit, logit)));
        return {maximum(most[0], (rank << tokenBits) | (tokenMask - token))};
      })[0];
  Val token = getToken(b.reduce(nn::Reduction::Max, best, blockThreads));
  largest = getLogit(token);

  Val temperature = getOption(offsetof(Draw, temperature))
                        .convert<arith::TruncFOp>(e.getF32Type());
  coldness = minimum(1.0 / temperature, FLT_MAX);
  Val isFinite = largest.apply<mlir::math::AbsFOp>() < HUGE_VAL;
  token = e.when((temperature > 0) & isFinite, token,
                 [&]() -> Vals { return {draw()}; })[0];
  token = select(largest > -HUGE_VAL, token, Draw::impossible);
  e.when(equal(b.thread, 0), [&] {
    (b.getMemory(op.getTokens()) + batch)
        .store(select(equal(largest, largest), token, Draw::undefined));
  });
}

SmallVector<Variant> gpu::getVariants(kernel::SampleOp op) {
  return {{getExtent(op.getBatches()), blockThreads,
           [=](Block &b) { Sample(b, op).emit(); }}};
}
