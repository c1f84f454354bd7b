//===- TokenRows.h - Any layout, as a row for each token --------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_TOKENROWS_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_TOKENROWS_H

#include "../Analysis/TokenLayout.h"
#include "mod/Dialect/NN/Builder.h"

namespace mod {

/// Views `value`, which broadcasts to `shape`, as B x S x what one token keeps.
/// B and S are 1 where the value does not vary along them.
mlir::Value toTokenMajor(nn::Builder &b, mlir::Value value, ArrayRef<Dim> shape,
                         const TokenLayout &layout);

/// Whether a tensor holds nothing but one vector per token, on its last axis.
bool holdsRows(mlir::Value value, const TokenLayout &layout, const Dim &width);
/// Such a tensor as B x S x D, and the inverse of that.
mlir::Value toRows(nn::Builder &b, mlir::Value value,
                   const TokenLayout &layout);
mlir::Value fromRows(nn::Builder &b, mlir::Value rows, mlir::Value like,
                     const TokenLayout &layout);
/// The same for one that is token-major already. A static batch of 1 leaves its
/// own axis among each token's.
mlir::Value toRows(nn::Builder &b, mlir::Value value);

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_ROUTING_TOKENROWS_H
