//===- Selection.h - The order of tokens, for every target ------*- C++ -*-===//

#ifndef MOD_LIB_CODEGEN_COMMON_SELECTION_H
#define MOD_LIB_CODEGEN_COMMON_SELECTION_H

#include "Emitter.h"

namespace mod::codegen {

inline constexpr int64_t rankBits = 33;
inline constexpr int64_t rankOfZero = int64_t(1) << 31;

/// Orders tokens for selection, in `rankBits` bits: padding is 0, then come
/// NaN, the scores in ascending order, and the tokens that are kept.
inline Val getSelectionRank(Val score, Val isReal, Val isKept) {
  mlir::Builder &b = *score.builder;
  Val bits = score.convert<mlir::arith::BitcastOp>(b.getI32Type());
  Val magnitude =
      (bits & INT32_MAX).convert<mlir::arith::ExtUIOp>(b.getI64Type());
  Val rank = select(score < 0, -magnitude, magnitude) + rankOfZero;
  rank = select(equal(score, score), rank, 1);
  return select(isReal, select(isKept, 2 * rankOfZero, rank), 0);
}

/// How many of `real` tokens top-k selects.
inline Val getTopKCount(kernel::SelectOp op, Val real) {
  Val share = real * op.getNumerator() / op.getDenominator();
  return minimum(real, maximum(share, std::max<int64_t>(1, op.getKeepFirst())));
}

} // namespace mod::codegen

#endif // MOD_LIB_CODEGEN_COMMON_SELECTION_H
