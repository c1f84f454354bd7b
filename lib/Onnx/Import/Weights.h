//===- Weights.h - Tensors as constants and tied weights --------*- C++ -*-===//

#ifndef MOD_LIB_ONNX_IMPORT_WEIGHTS_H
#define MOD_LIB_ONNX_IMPORT_WEIGHTS_H

#include "mod/Dialect/NN/Builder.h"

namespace mod::importer {

/// Puts scalars and shapes into the IR, and other tensors beside it.
class WeightTable {
public:
  /// A matrix that equals an earlier one, or its transpose, becomes that one.
  mlir::Value add(nn::Builder &b, StringRef name, const HostTensor &data,
                  bool isInitializer);

private:
  SmallVector<std::pair<HostTensor, mlir::Value>> matrices;
  llvm::StringSet<> names;
};

} // namespace mod::importer

#endif // MOD_LIB_ONNX_IMPORT_WEIGHTS_H
