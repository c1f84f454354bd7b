//===- SplitProjections.h - Unfusing query, key and value -------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_SPLITPROJECTIONS_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_SPLITPROJECTIONS_H

#include "../Analysis/Blocks.h"

namespace mod {

/// Rewrites each slice of a projection ahead of the block's attention as a
/// projection by a slice of the weights. The keys of all tokens can then be
/// computed without their queries.
void splitProjections(const TransformerBlock &block);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_SPLITPROJECTIONS_H
