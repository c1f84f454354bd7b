//===- Defaults.h - Inputs that have an initializer -------------*- C++ -*-===//

#ifndef MOD_LIB_ONNX_DEFAULTS_H
#define MOD_LIB_ONNX_DEFAULTS_H

#include "Proto.h"
#include "mlir/IR/BuiltinOps.h"

namespace mod {

/// Says which of those stay inputs, which a caller may leave out, and which are
/// frozen as their initializers.
class Defaults {
public:
  explicit Defaults(const onnx::ModelProto &model);

  bool isInput(llvm::StringRef name) const { return inputs.contains(name); }
  bool isFrozen(llvm::StringRef name) const { return frozen.contains(name); }
  /// For a model that cannot be imported so, as when one is a shape: freezes
  /// the i64s, or else the other integers, or else all. Returns whether there
  /// were any left.
  bool freezeMore();
  /// Stores the inputs' defaults in `module`, and warns of those that are
  /// frozen though the file lets a caller give them.
  void record(mlir::ModuleOp module, TensorReader &tensors) const;

private:
  bool mayBeGiven;
  std::map<llvm::StringRef, const onnx::TensorProto *> inputs, frozen;
};

} // namespace mod

#endif // MOD_LIB_ONNX_DEFAULTS_H
