//===- Weights.h - Tensors as constants and tied weights --------*- C++ -*-===//

#ifndef MOD_LIB_ONNX_IMPORT_WEIGHTS_H
#define MOD_LIB_ONNX_IMPORT_WEIGHTS_H

#include "mod/Dialect/NN/Builder.h"

namespace mod::importer {

/// Puts scalars and shapes into the IR, and other tensors beside it.
class WeightTable {
public:
  /// With `tiesMatrices`, a matrix that equals an earlier one, or its
  /// transpose, becomes that one.
  explicit WeightTable(bool tiesMatrices) : tiesMatrices(tiesMatrices) {}

  mlir::Value add(nn::Builder &b, StringRef name, const HostTensor &data,
                  bool isInitializer);
  /// Makes weights of the initializers of one element that turned out to be a
  /// router's, as its bias is.
  void finish(mlir::func::FuncOp model);

private:
  mlir::Value addWeight(nn::Builder &b, StringRef name, const HostTensor &data);

  bool tiesMatrices;
  SmallVector<std::pair<HostTensor, mlir::Value>> matrices;
  llvm::DenseMap<mlir::Value, std::string> possibleBiases;
  llvm::StringSet<> names;
};

} // namespace mod::importer

#endif // MOD_LIB_ONNX_IMPORT_WEIGHTS_H
