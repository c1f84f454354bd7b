//===- KernelBuilder.h - The kernel of one group ----------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_KERNEL_FUSION_KERNELBUILDER_H
#define MOD_LIB_DIALECT_KERNEL_FUSION_KERNELBUILDER_H

#include "Elements.h"
#include "Plan.h"

namespace mod::kernel {

/// A tile map for each set of masks, kept for the layers that share them.
using TileMaps = llvm::StringMap<mlir::Value>;

/// Appends the kernel that stores the results of `group`, with any that it
/// needs first, and gives the host their buffers.
void buildKernel(Host &host, const Group &group, TileMaps &tileMaps);

/// Appends a kernel that writes all of `tensor` to `buffer`.
RowsOp buildCopy(Host &host, mlir::Value tensor, mlir::Value buffer);

/// Rows of an index space, in batches. Where the space begins B x K, a batch is
/// a sequence, and its rows stop at the route's count.
struct RowSpace {
  /// `route` may be null.
  RowSpace(ArrayRef<Dim> shape, RouteOp route);
  /// The first `batchAxes` of `shape` are the batches.
  RowSpace(ArrayRef<Dim> shape, RouteOp route, size_t batchAxes);

  Index getIndex(const Dim &batch, const Dim &row) const;
  void defineLimit(Elements &elements, mlir::Region &region) const;
  /// Appends a kernel that runs `body` on each row's index.
  RowsOp build(Host &host, Elements &elements,
               function_ref<void(Index)> body) const;

  Shape shape;
  RouteOp route;
  size_t batchAxes;
  Dim batches, rows;
};

/// Defines the `limit`, `tile` and `mask` regions of `kernel`, and appends the
/// kernel of its tile map ahead of it if there is none yet.
void defineMasking(Host &host, Elements &elements, nn::AttentionOp op,
                   AttentionOp kernel, TileMaps &tileMaps);

} // namespace mod::kernel

#endif // MOD_LIB_DIALECT_KERNEL_FUSION_KERNELBUILDER_H
