//===- Source.h - What a decoder's cross-attention reads --------*- C++ -*-===//

#ifndef MOD_DIALECT_MOD_SOURCE_H
#define MOD_DIALECT_MOD_SOURCE_H

#include "mod/Dialect/NN/NNOps.h"

namespace mod {

/// The function that `--mod-decode` adds to fill cross-attention's caches.
inline constexpr llvm::StringLiteral sourceName = "source";
/// Its attribute: the rows and the width of each cache, as a `#nn.dims`.
inline constexpr llvm::StringLiteral sourceCachesAttr = "nn.source_caches";

/// Moves cross-attention's keys and values out of `model`, whose tokens are
/// `batch` x `length`, and into that function. Attention is left reading an
/// `nn.append` of no rows. Returns false if there is nothing to move.
bool splitSource(mlir::func::FuncOp model, const Dim &batch, const Dim &length,
                 mlir::Type cacheType);

/// Whether the rest of `model` would notice that a source has been padded with
/// zeros, to the length of a neighbour's.
bool readsSourceLength(mlir::func::FuncOp model);

} // namespace mod

#endif // MOD_DIALECT_MOD_SOURCE_H
