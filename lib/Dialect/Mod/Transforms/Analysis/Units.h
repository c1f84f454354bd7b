//===- Units.h - The parts of a block that can be routed --------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_UNITS_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_UNITS_H

#include "Blocks.h"

namespace mod {

/// A whole block, or one of its residual sublayers. A token that skips it gets
/// `base` for `output`.
struct Unit {
  RoutedUnit kind;
  /// The two differ only for an MLP that lies beside its attention.
  mlir::Value input, base;
  mlir::Value output;
};

/// The units of `kinds`. A block that adds its attention and its MLP to the
/// stream at once is first rewritten to add one after the other, which gives it
/// a new output. Throws, suggesting `remedy`, if the block has no such
/// sublayer.
SmallVector<Unit> findUnits(TransformerBlock &block, ArrayRef<RoutedUnit> kinds,
                            StringRef remedy = "");

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_UNITS_H
