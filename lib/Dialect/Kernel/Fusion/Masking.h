//===- Masking.h - Attention's masks, and maps of their tiles ---*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_KERNEL_FUSION_MASKING_H
#define MOD_LIB_DIALECT_KERNEL_FUSION_MASKING_H

#include "Elements.h"

namespace mod::kernel {

/// A tile map for each set of masks, kept for the layers that share them.
using TileMaps = llvm::StringMap<mlir::Value>;

/// The masks of an attention, and the regions of its kernel that they decide.
struct Masking {
  mlir::Value query, key;
  SmallVector<mlir::Value> masks;
  mlir::Region &limit, &tile, &mask;

  /// Also puts the kernel of the tile map ahead, if there is none yet.
  void define(Host &host, Elements &e, TileMaps &tileMaps) const;
};

} // namespace mod::kernel

#endif // MOD_LIB_DIALECT_KERNEL_FUSION_MASKING_H
