//===- Masks.h - A mask's effect on a score, on any target ------*- C++ -*-===//

#ifndef MOD_LIB_CODEGEN_COMMON_MASKS_H
#define MOD_LIB_CODEGEN_COMMON_MASKS_H

#include "Emitter.h"

namespace mod::codegen {

/// Applies what an attention's `mask` region gave to a score that counts in
/// multiples of `unit`.
inline Val applyMask(Val score, double unit, ArrayRef<Val> mask) {
  if (mask.size() == 1)
    return score + mask[0] * (1 / unit);
  // The sum rounds as the model's own does, so a huge addend swamps the score.
  // Nothing huge is scaled, which could overflow, before the shift has gone.
  Val sum = select(mask[2], score, 0) * unit + mask[0];
  return (sum - mask[1]) * (1 / unit);
}

/// Whether an attention's `mask` region may put a number in a score's place.
inline bool replacesScores(mlir::Region &mask) {
  mlir::ValueRange values = mask.front().getTerminator()->getOperands();
  return values.size() > 1 &&
         !values.back().getDefiningOp<mlir::arith::ConstantOp>();
}

} // namespace mod::codegen

#endif // MOD_LIB_CODEGEN_COMMON_MASKS_H
