//===- Limits.h - What a graph may not exceed -------------------*- C++ -*-===//

#ifndef MOD_LIB_ONNX_IMPORT_LIMITS_H
#define MOD_LIB_ONNX_IMPORT_LIMITS_H

#include "mod/Dialect/NN/NNOps.h"

namespace mod::importer {

/// Far above what real models need, and below what would exhaust the compiler's
/// stack or its user's patience.
class Limits {
public:
  static void checkRank(size_t rank);
  /// Throws if there are too many nodes, or this one ends too long a chain.
  void addNode(StringRef type, ArrayRef<mlir::Value> inputs,
               ArrayRef<mlir::Value> results);

private:
  int64_t nodes = 0;
  /// How many nodes a kernel might have to inline for an element of a value.
  llvm::DenseMap<mlir::Value, int64_t> chains;
};

} // namespace mod::importer

#endif // MOD_LIB_ONNX_IMPORT_LIMITS_H
