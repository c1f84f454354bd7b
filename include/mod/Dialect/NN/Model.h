//===- Model.h - The function that is a model, and its weights --*- C++ -*-===//

#ifndef MOD_DIALECT_NN_MODEL_H
#define MOD_DIALECT_NN_MODEL_H

#include "mod/Dialect/NN/NNOps.h"

namespace mod::nn {

/// The module's one public function. Throws if there is none, or if it is not
/// straight-line code on tensors with named dimensions.
mlir::func::FuncOp getModel(mlir::ModuleOp module);

/// Null unless `function` is one of a library's entries.
inline EntryAttr getEntry(mlir::func::FuncOp function) {
  return function->getAttrOfType<EntryAttr>(entryAttr);
}
void setEntry(mlir::func::FuncOp function, EntryKind kind);
SmallVector<mlir::func::FuncOp> getEntries(mlir::ModuleOp module);
/// The entries that still compute on tensors; or the model, as `getModel` finds
/// it, in a module without entries.
SmallVector<mlir::func::FuncOp> getUnfusedEntries(mlir::ModuleOp module);

/// A pass that `run`s on the model, and fails with whatever that throws.
template <typename Generated>
struct ModelPass : Generated {
  using Generated::Generated;
  virtual void run(mlir::func::FuncOp model) = 0;
  virtual SmallVector<mlir::func::FuncOp> getModels(mlir::ModuleOp module) {
    return {getModel(module)};
  }

  void runOnOperation() final {
    mlir::ModuleOp module = this->getOperation();
    if (failed(diagnose(module.getLoc(), [&] {
          for (mlir::func::FuncOp model : getModels(module))
            run(model);
        })))
      this->signalPassFailure();
  }
};

/// A ModelPass that is a step of lowering, and so runs on each entry.
template <typename Pass>
struct EntryPass : Pass {
  using Pass::Pass;
  SmallVector<mlir::func::FuncOp> getModels(mlir::ModuleOp module) final {
    return getUnfusedEntries(module);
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
mlir::RankedTensorType getTensorType(const HostTensor &data,
                                     mlir::MLIRContext *context);
/// Throws if the data is missing or has another type.
const HostTensor &getData(StringRef name, mlir::Type type);
inline const HostTensor &getData(WeightOp weight) {
  return getData(weight.getName(), weight.getType());
}
/// The data of a constant that holds no symbols.
HostTensor getData(ConstantOp constant);
/// That of a weight or of such a constant, through any reshapes.
std::optional<HostTensor> findData(mlir::Value value);

} // namespace mod::nn

#endif // MOD_DIALECT_NN_MODEL_H
