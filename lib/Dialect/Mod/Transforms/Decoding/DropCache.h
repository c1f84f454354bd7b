//===- DropCache.h - A decoder without its cache interface ------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_DECODING_DROPCACHE_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_DECODING_DROPCACHE_H

#include "mod/Dialect/NN/NNOps.h"

namespace mod {

/// The inputs and outputs that `dropCache` removes.
struct CachePorts {
  llvm::BitVector inputs, outputs;
  /// The one among them that picks a merged decoder's graph.
  std::optional<unsigned> condition;
};
CachePorts findCachePorts(mlir::func::FuncOp model);

/// Leaves the model that an empty cache gives, without the inputs and outputs
/// that carry keys and values. Returns whether there were any.
bool dropCache(mlir::func::FuncOp model);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_DECODING_DROPCACHE_H
