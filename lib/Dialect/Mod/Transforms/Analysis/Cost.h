//===- Cost.h - What a block costs, dense and routed ------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_COST_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_COST_H

#include "Blocks.h"

namespace mod {

/// The FLOPs of matrix products, at two per multiply-add, and the bytes of keys
/// and values.
struct Cost {
  Dim flops, kvBytes;
};

/// `routed` is in terms of the K of each routed unit. Keys and experts count at
/// their capacities. `dense` has the same experts, and no other router.
struct BlockCost {
  /// Only a label: a probe cannot tell a long window from no window.
  bool isCausal;
  Cost dense, routed;
};

BlockCost measureBlock(const TransformerBlock &block);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ANALYSIS_COST_H
