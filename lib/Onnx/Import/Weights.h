//===- Weights.h - Tensors as constants and tied weights --------*- C++ -*-===//

#ifndef MOD_LIB_ONNX_IMPORT_WEIGHTS_H
#define MOD_LIB_ONNX_IMPORT_WEIGHTS_H

#include "mod/Dialect/NN/Builder.h"

namespace mod::importer {

/// Puts scalars and shapes into the IR, and other tensors beside it.
class WeightTable {
public:
  mlir::Value add(nn::Builder &b, StringRef name, const HostTensor &data,
                  bool isInitializer);
  /// Makes weights of the initializers of one element that turned out to be a
  /// bias, and ties each head to the embedding table that it equals.
  void finish(mlir::func::FuncOp model);

private:
  mlir::Value addWeight(nn::Builder &b, StringRef name, const HostTensor &data);

  llvm::MapVector<mlir::Value, std::string> possibleBiases;
  llvm::StringSet<> names;
};

} // namespace mod::importer

#endif // MOD_LIB_ONNX_IMPORT_WEIGHTS_H
