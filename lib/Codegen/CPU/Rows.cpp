//===- Rows.cpp - Maps and reductions -------------------------------------===//
//
// A work item is a row. The innermost loops run on vectors.
//
//===----------------------------------------------------------------------===//

#include "Cpu.h"

#include <numeric>

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

/// Elements that take about as long as waking a thread.
static constexpr int64_t elementsPerRange = 8192;

Val Function::emit(kernel::ReduceOp op) {
  Val extent = get(op.getExtent()),
      identity = e.getIdentity(op.getKind(), op.getType());
  if (hasLoops(op.getBody()))
    return e.loop(0, extent, 1, identity, [&](Val i, Vals total) -> Vals {
      return {e.combine(op.getKind(), total[0], run(op.getBody(), {i})[0])};
    })[0];

  // Four vectors at a time hide the latency of the sum.
  int64_t fixed = extent.getConstant().value_or(0), wide = 4 * isa.lanes;
  int64_t lanes =
      fixed >= 4 * wide || (fixed && fixed % wide == 0) ? wide : isa.lanes;
  Vals totals = e.loopVectors(
      extent, lanes, identity.broadcast(lanes),
      [&](Val start, Val mask, Vals total) -> Vals {
        Val next = run(op.getBody(), Lanes::from(start, lanes), lanes, mask)[0];
        return {e.combine(op.getKind(), total[0],
                          mask ? select(mask, next, identity) : next)};
      });
  return reduceLanes(op.getKind(), totals[0]);
}

void Function::emit(kernel::SweepOp op) {
  // So do several vectors where each lane has a sum of its own.
  Val extent = get(op.getExtent());
  int64_t lanes = isa.lanes;
  if (hasLoops(op.getBody()))
    lanes =
        std::max(lanes, std::gcd(extent.getConstant().value_or(1), 8 * lanes));
  e.loopVectors(extent, lanes, [&](Val start, Val mask) {
    run(op.getBody(), Lanes::from(start, lanes), lanes, mask);
  });
}

namespace {
struct Rows final : Kernel {
  explicit Rows(kernel::RowsOp op) : op(op) {
    Dim width = 1;
    op.getBody().walk([&](mlir::Operation *loop) {
      if (!llvm::isa<kernel::ReduceOp, kernel::SweepOp>(loop))
        return;
      mlir::Value extent = loop->getOperand(0);
      bool isFixed = extent.getParentBlock() == op->getBlock();
      width = width + (isFixed ? getExtent(extent) : elementsPerRange / 8);
    });
    serialItems = grain = ceilDiv(elementsPerRange, width);
  }

  Val countItems(Function &f) override {
    return f.get(op.getBatches()) * f.get(op.getRows());
  }

  Val run(Function &f, Val begin, Val end) override {
    Val rows = maximum(f.get(op.getRows()), 1);
    return f.e.loop(begin / rows, divideUp(end, rows), 1, f.e.integer(0),
                    [&](Val batch, Vals work) -> Vals {
                      Val first = maximum(begin - batch * rows, 0);
                      Val last = minimum(end - batch * rows,
                                         f.run(op.getLimit(), {batch})[0]);
                      f.e.loop(first, last, 1, [&](Val row) {
                        f.run(op.getBody(), {batch, row});
                      });
                      return {work[0] + maximum(last - first, 0)};
                    })[0];
  }

  kernel::RowsOp op;
};
} // namespace

std::unique_ptr<Kernel> cpu::createKernel(kernel::RowsOp op) {
  return std::make_unique<Rows>(op);
}
