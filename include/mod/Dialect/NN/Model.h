//===- Model.h - The function that is a model, and its weights --*- C++ -*-===//

#ifndef MOD_DIALECT_NN_MODEL_H
#define MOD_DIALECT_NN_MODEL_H

#include "mod/Dialect/NN/NNOps.h"

namespace mod::nn {

/// The module's one public function. Throws if there is none, or if it is not
/// straight-line code on tensors with named dimensions.
mlir::func::FuncOp getModel(mlir::ModuleOp module);

/// A pass that `run`s on the model, and fails with whatever that throws.
template <typename Generated>
struct ModelPass : Generated {
  using Generated::Generated;
  virtual void run(mlir::func::FuncOp model) = 0;

  void runOnOperation() final {
    mlir::ModuleOp module = this->getOperation();
    if (failed(diagnose(module.getLoc(), [&] { run(getModel(module)); })))
      this->signalPassFailure();
  }
};

std::string getInputName(mlir::func::FuncOp model, unsigned index);
std::string getOutputName(mlir::func::FuncOp model, unsigned index);
bool hasOutput(mlir::func::FuncOp model, StringRef name);
mlir::Value addInput(mlir::func::FuncOp model, StringRef name, mlir::Type type);
void addOutput(mlir::func::FuncOp model, StringRef name, mlir::Value value);
/// Whether `--mod-grad` has been applied.
bool hasGradients(mlir::func::FuncOp model);

/// Polynomials that are not negative for any sizes that the model accepts.
ArrayRef<Dim> getAssumptions(mlir::func::FuncOp model);
void assumeNonNegative(mlir::func::FuncOp model, const Dim &dim);

void removeDeadOps(mlir::func::FuncOp model);
/// Merges equal ops and erases unused ones.
void removeRedundancy(mlir::func::FuncOp model);

NamedTensors &getWeights(mlir::MLIRContext *context);
/// Throws if the data is missing or has another type.
const HostTensor &getData(WeightOp weight);
/// The data of a constant that holds no symbols.
HostTensor getData(ConstantOp constant);
/// That of a weight or of such a constant, through any reshapes.
std::optional<HostTensor> findData(mlir::Value value);

} // namespace mod::nn

#endif // MOD_DIALECT_NN_MODEL_H
