//===- RowSpace.h - The rows that a kernel covers ---------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_KERNEL_FUSION_ROWSPACE_H
#define MOD_LIB_DIALECT_KERNEL_FUSION_ROWSPACE_H

#include "Elements.h"

namespace mod::kernel {

/// Rows of an index space, in batches. Where the space begins B x (n + K), a
/// batch is a sequence, and its rows stop at the route's count.
struct RowSpace {
  /// `route` may be null.
  RowSpace(ArrayRef<Dim> shape, RouteOp route);
  /// The first `batchAxes` of `shape` are the batches.
  RowSpace(ArrayRef<Dim> shape, RouteOp route, size_t batchAxes);
  /// The positions along an axis that `op` sums over. One that has a route's K
  /// in its `extent` must merge B x K x others.
  static RowSpace along(const Host &host, mlir::Operation *op,
                        const Dim &extent);

  Index getIndex(const Dim &batch, const Dim &row) const;
  /// How many rows of `batch` are in use.
  Val getLimit(Elements &elements, const Dim &batch) const;
  void defineLimit(Elements &elements, mlir::Region &region) const;
  /// Appends a kernel that runs `body` on each row's index.
  RowsOp build(Host &host, Elements &elements,
               function_ref<void(Index)> body) const;

  Shape shape;
  RouteOp route;
  size_t batchAxes;
  Dim batches, rows;
};

/// Appends a kernel that runs `body` on every index of `shape`.
RowsOp buildMap(Host &host, Elements &elements, Shape shape, RouteOp route,
                function_ref<void(Index)> body);
/// Appends a kernel that writes `tensor` to `buffer`, but for the unused slots
/// of `route`.
RowsOp buildCopy(Host &host, mlir::Value tensor, mlir::Value buffer,
                 RouteOp route = {});

} // namespace mod::kernel

#endif // MOD_LIB_DIALECT_KERNEL_FUSION_ROWSPACE_H
