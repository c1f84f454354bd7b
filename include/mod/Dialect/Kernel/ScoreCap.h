//===- ScoreCap.h - What bounds attention's scores --------------*- C++ -*-===//

#ifndef MOD_DIALECT_KERNEL_SCORECAP_H
#define MOD_DIALECT_KERNEL_SCORECAP_H

#include "mod/Dialect/Kernel/Val.h"

#include "mlir/Dialect/Math/IR/Math.h"

namespace mod::kernel {

/// The `softcap` and then the `clamp` of an attention op.
class ScoreCap {
public:
  template <typename Op>
  explicit ScoreCap(Op op)
      : soft(op.getSoftcap() ? op.getSoftcap()->convertToDouble() : 0),
        bounds(op.getClamp().value_or(ArrayRef<float>())) {}

  explicit operator bool() const { return soft != 0 || !bounds.empty(); }

  Val apply(Val product, double scale) const {
    Val score =
        soft == 0
            ? product * scale
            : (product * (scale / soft)).apply<mlir::math::TanhOp>() * soft;
    return bounds.empty() ? score
                          : minimum(maximum(score, bounds[0]), bounds[1]);
  }

  /// The derivative where it gave `score`.
  Val getSlope(Val score) const {
    Val slope = 1.0 - score * score * (soft == 0 ? 0 : 1 / (soft * soft));
    return bounds.empty()
               ? slope
               : select((score > bounds[0]) & (score < bounds[1]), slope, 0);
  }

private:
  double soft;
  ArrayRef<float> bounds;
};

} // namespace mod::kernel

#endif // MOD_DIALECT_KERNEL_SCORECAP_H
