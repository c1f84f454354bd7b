//===- RowSpace.h - The rows that a kernel covers ---------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_KERNEL_FUSION_ROWSPACE_H
#define MOD_LIB_DIALECT_KERNEL_FUSION_ROWSPACE_H

#include "RegionBuilder.h"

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
  static RowSpace along(const EntryBuilder &entry, mlir::Operation *op,
                        const Dim &extent);

  Index getIndex(const Dim &batch, const Dim &row) const;
  /// How many rows of `batch` are in use.
  Val getLimit(RegionBuilder &e, const Dim &batch) const;
  void defineLimit(RegionBuilder &e, mlir::Region &region) const;
  /// Appends a kernel that runs `body` on each row's index.
  RowsOp build(EntryBuilder &entry, RegionBuilder &e,
               function_ref<void(Index)> body) const;

  Shape shape;
  RouteOp route;
  size_t batchAxes;
  Dim batches, rows;
};

/// Appends a kernel that runs `body` on every index of `shape`.
RowsOp buildMap(EntryBuilder &entry, RegionBuilder &e, Shape shape,
                RouteOp route, function_ref<void(Index)> body);
/// Appends a kernel that writes `tensor` to `buffer`, but for the unused slots
/// of `route`.
RowsOp buildCopy(EntryBuilder &entry, mlir::Value tensor, mlir::Value buffer,
                 RouteOp route = {});

} // namespace mod::kernel

#endif // MOD_LIB_DIALECT_KERNEL_FUSION_ROWSPACE_H
