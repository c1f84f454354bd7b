//===- Selection.h - The order of tokens, for every target ------*- C++ -*-===//

#ifndef MOD_LIB_CODEGEN_COMMON_SELECTION_H
#define MOD_LIB_CODEGEN_COMMON_SELECTION_H

#include "Emitter.h"
#include "mod/Dialect/Mod/ModOps.h"

namespace mod::codegen {

inline constexpr int64_t rankBits = 33;
inline constexpr int64_t rankOfZero = int64_t(1) << 31;
inline constexpr int64_t rankOfKept = 2 * rankOfZero;

/// Orders tokens for selection, in `rankBits` bits: padding is 0, then come
/// NaN, the scores in ascending order, and the tokens that are kept.
inline Val getSelectionRank(Val score, Val isReal, Val isKept) {
  mlir::Builder &b = *score.builder;
  Val bits = score.convert<mlir::arith::BitcastOp>(b.getI32Type());
  Val magnitude =
      (bits & INT32_MAX).convert<mlir::arith::ExtUIOp>(b.getI64Type());
  Val rank = select(score < 0, -magnitude, magnitude) + rankOfZero;
  rank = select(equal(score, score), rank, 1);
  return select(isReal, select(isKept, rankOfKept, rank), 0);
}

/// How many leading real tokens of sequence `batch` are kept. `f` runs regions.
Val getKeptFirst(kernel::SelectOp op, auto &f, Val batch) {
  Val first = f.e.integer(op.getKeepFirst());
  return op.getEarlier().empty()
             ? first
             : maximum(first - f.run(op.getEarlier(), {batch})[0], 0);
}

/// How many of `real` tokens top-k selects.
Val getTopKCount(kernel::SelectOp op, auto &f, Val batch, Val real,
                 Val keptFirst) {
  Val share = real * op.getNumerator() / op.getDenominator();
  if (!op.getCapacity().empty())
    share = minimum(share,
                    real * f.run(op.getCapacity(), {batch})[0] / capacitySteps);
  Val kept = keptFirst + op.getKeepLast();
  return minimum(real, maximum(share, maximum(kept, 1)));
}

} // namespace mod::codegen

#endif // MOD_LIB_CODEGEN_COMMON_SELECTION_H
