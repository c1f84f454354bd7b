//===- Subsets.h - Rows that NonZero picks ----------------------*- C++ -*-===//

#ifndef MOD_LIB_ONNX_IMPORT_SUBSETS_H
#define MOD_LIB_ONNX_IMPORT_SUBSETS_H

#include "Node.h"

namespace mod::importer {

/// A placeholder, with a symbol of its own for the number of true elements.
Value importNonZero(Node &n);

/// The result of a ScatterElements that returns such rows to their places, in
/// terms of all rows. Null if its updates are no subset.
Value scatterSubset(Node &n);

/// Throws if the model still depends on a NonZero.
void checkSubsetsAreGone(mlir::func::FuncOp model);

} // namespace mod::importer

#endif // MOD_LIB_ONNX_IMPORT_SUBSETS_H
