//===- Masking.h - Attention's masks, and maps of their tiles ---*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_KERNEL_FUSION_MASKING_H
#define MOD_LIB_DIALECT_KERNEL_FUSION_MASKING_H

#include "RegionBuilder.h"

namespace mod::kernel {

/// A tile map for each set of masks, kept for the layers that share them.
using TileMaps = llvm::StringMap<mlir::Value>;

/// The sum of `masks` at (batch, head, query, key), or -inf if any hides it.
Val getAddend(RegionBuilder &e, ArrayRef<mlir::Value> masks,
              ArrayRef<Dim> index, mlir::Builder &b);

/// The masks of an attention, and the regions of its kernel that they decide.
struct Masking {
  /// `lengths` is null unless the keys are a cache.
  mlir::Value query, key, lengths;
  SmallVector<mlir::Value> masks;
  mlir::Region &limit, &tile, &mask;

  /// Also puts the kernel of the tile map ahead, if there is none yet.
  void define(EntryBuilder &entry, RegionBuilder &e, TileMaps &tileMaps) const;
};

} // namespace mod::kernel

#endif // MOD_LIB_DIALECT_KERNEL_FUSION_MASKING_H
