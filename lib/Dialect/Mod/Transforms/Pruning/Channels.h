//===- Channels.h - The heads and columns that can be removed ---*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_PRUNING_CHANNELS_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_PRUNING_CHANNELS_H

#include "../Analysis/Blocks.h"

namespace mod {

/// An attention's heads, or an MLP's columns. Each is a run of rows of the
/// matrix that projects them back to the stream. Queries that share a key and a
/// value are one channel.
struct Channels {
  RoutedUnit kind;
  nn::MatMulOp projection;
  int64_t count;
};

/// The attention's and then the MLP's, as far as the block has them. Quantised
/// weights have none, and nor has attention in a model that returns its cache.
SmallVector<Channels, 2> findChannels(const TransformerBlock &block);

/// Whether `value` is a view of a weight that is stored as floats.
bool isFloatWeight(mlir::Value value);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_PRUNING_CHANNELS_H
