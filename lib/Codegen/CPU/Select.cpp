//===- Select.cpp - Choosing tokens ---------------------------------------===//
//
// A work item is a sequence. Top-k finds the k-th highest rank a bit at a time,
// and then one pass in order of position writes the rows, already ascending.
//
//===----------------------------------------------------------------------===//

#include "Cpu.h"

#include "../Common/Selection.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

namespace {
struct Select final : Kernel {
  explicit Select(kernel::SelectOp op) : op(op) {}

  Val countItems(Function &f) override { return f.get(op.getBatches()); }

  Val run(Function &f, Val begin, Val end) override {
    Memory ranks = f.allocate(f.e.getI64Type(), getExtent(op.getTokens()));
    f.e.loop(begin, end, 1, [&](Val batch) { selectIn(f, batch, ranks); });
    return end - begin;
  }

  Val countAbove(Function &f, Memory ranks, Val bar) {
    int64_t lanes = f.isa.lanes;
    Vals counts = f.e.loopVectors(
        f.get(op.getTokens()), lanes, f.e.integer(0).broadcast(lanes),
        [&](Val t, Val mask, Vals count) -> Vals {
          return {count[0] + select((ranks + t).load(lanes, mask) > bar, 1, 0)};
        });
    return reduceLanes(nn::Reduction::Sum, counts[0]);
  }

  void keepLast(Function &f, Memory ranks) {
    Val tokens = f.get(op.getTokens());
    f.e.loop(0, tokens, 1, f.e.integer(0), [&](Val i, Vals seen) -> Vals {
      Memory rank = ranks + (tokens - 1 - i);
      Val isReal = rank.load() > 0;
      f.e.when(isReal & (seen[0] < op.getKeepLast()),
               [&] { rank.store(f.e.integer(rankOfKept)); });
      return {seen[0] + select(isReal, 1, 0)};
    });
  }

  void selectIn(Function &f, Val batch, Memory ranks) {
    Emitter &e = f.e;
    Val tokens = f.get(op.getTokens()), zero = e.integer(0);
    Val first = getKeptFirst(op, f, batch);
    Val real = e.loop(0, tokens, 1, zero, [&](Val t, Vals seen) -> Vals {
      Vals token = f.run(op.getToken(), {batch, t});
      (ranks + t).store(getSelectionRank(token[0], token[1], seen[0] < first));
      return {seen[0] + select(token[1], 1, 0)};
    })[0];
    if (op.getKeepLast())
      keepLast(f, ranks);

    // Select every rank above the bar, and the first few that equal it.
    Val bar = e.integer(rankOfZero), ties = zero;
    if (op.getSelect() == Selection::TopK) {
      Val k = getTopKCount(op, f, batch, real, first);
      bar = e.loop(0, rankBits, 1, zero, [&](Val i, Vals known) -> Vals {
        Val higher = known[0] | (1 << (rankBits - 1 - i));
        return {
            select(countAbove(f, ranks, higher - 1) >= k, higher, known[0])};
      })[0];
      ties = k - countAbove(f, ranks, bar);
    }

    Val slots = f.get(op.getSlots());
    Memory rows = f.getMemory(op.getRows()) + batch * slots;
    Val count =
        e.loop(0, tokens, 1, {zero, ties}, [&](Val t, Vals state) -> Vals {
          Val rank = (ranks + t).load();
          Val takesTie = equal(rank, bar) & (state[1] > 0),
              isTaken = takesTie | (rank > bar);
          e.when(isTaken, [&] { (rows + state[0]).store(t); });
          return {state[0] + select(isTaken, 1, 0),
                  state[1] - select(takesTie, 1, 0)};
        })[0];
    e.loop(count, slots, 1, [&](Val slot) { (rows + slot).store(zero); });
    (f.getMemory(op.getCounts()) + batch).store(count);
  }

  kernel::SelectOp op;
};
} // namespace

std::unique_ptr<Kernel> cpu::createKernel(kernel::SelectOp op) {
  return std::make_unique<Select>(op);
}
