//===- RouteBlock.h - Putting a block's units behind routes -----*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_ROUTEBLOCK_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_ROUTEBLOCK_H

#include "../Options.h"
#include "PaddingReads.h"

namespace mod {

/// What to route in one block.
struct BlockRouting {
  SmallVector<RoutedUnit, 2> kinds;
  SmallVector<Capacity, 2> capacities;
  Keys keys;
  Capacity keyCapacity;
  PaddingReads reads;
};

/// How to route every block.
struct RoutingSettings {
  Selection select;
  int64_t keepFirst, keepLast;
  Gate gate;
  Router router;
  int64_t seed, window;
};

/// Says why the block cannot be routed as one unit, with routed keys.
llvm::Error checkWhollyRoutable(TransformerBlock block);

/// Throws if the block cannot be routed soundly.
void routeBlock(mlir::func::FuncOp model, TransformerBlock block,
                int64_t number, const BlockRouting &wanted,
                const RoutingSettings &settings);

/// Runs `rewrite`, which must route the later `blocks` first. Meanwhile each
/// one's input passes through an identity, so that no fold reaches from one
/// block into the one before.
void rewriteApart(mlir::func::FuncOp model,
                  llvm::MutableArrayRef<TransformerBlock> blocks,
                  function_ref<void()> rewrite);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_ROUTEBLOCK_H
