//===- Host.h - The function that launches the kernels ----------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_KERNEL_FUSION_HOST_H
#define MOD_LIB_DIALECT_KERNEL_FUSION_HOST_H

#include "mod/Dialect/Kernel/KernelOps.h"
#include "mod/Dialect/Kernel/Passes.h"

namespace mod::kernel {

/// Builds the buffers and sizes that stand for a model's tensors.
class Host {
public:
  /// Creates the new function, ahead of `model`.
  Host(mlir::func::FuncOp model, const FusePassOptions &options);

  mlir::func::FuncOp getFunction() const { return function; }
  /// Appends to the function.
  mlir::ImplicitLocOpBuilder &getBuilder() { return builder; }
  bool isStep() const { return options.step; }
  mlir::Type getOperandType() const { return operandType; }

  mlir::Value allocate(const Dim &size, mlir::Type element);
  void setBuffer(mlir::Value tensor, mlir::Value buffer) {
    buffers[tensor] = buffer;
  }
  /// Null for a tensor that is not in memory.
  mlir::Value findBuffer(mlir::Value tensor);
  mlir::Value getOutput(unsigned index);
  /// `matrix` in panels, or null unless it is a matrix of weights.
  mlir::Value findPacked(mlir::Value matrix);
  mlir::Value getSize(const Dim &size);
  SmallVector<mlir::Value> getSizes(ArrayRef<Dim> shape) {
    return llvm::map_to_vector(shape,
                               [&](auto &size) { return getSize(size); });
  }

  /// The route whose K is `size`, or null.
  RouteOp findRoute(const Dim &size) const {
    return routes.lookup(size.getSymbol());
  }
  /// A route whose K occurs in `size`, or null.
  RouteOp findRouteIn(const Dim &size) const;
  /// The route whose slots end an axis of `size`, which is K or n + K; or null.
  RouteOp findRouteAtEnd(const Dim &size) const;
  /// Whether `index` is in range for every input that the model accepts.
  bool isInRange(const Dim &index, const Dim &extent) const;
  /// Returns the status buffer, and the top bits of a code for this check.
  std::pair<mlir::Value, int64_t> addCheck(mlir::Operation *op,
                                           const Dim &extent);

private:
  /// Replaces each K by its bound.
  Dim resolve(const Dim &size) const;
  nn::DimsAttr getAttr(const Dim &size) const;
  template <typename Op, typename... Args>
  mlir::Value declare(Args &&...args);
  mlir::Value declareWeight(StringRef name, mlir::Type element);
  std::string store(StringRef name, const HostTensor &data);

  mlir::func::FuncOp model, function;
  FusePassOptions options;
  mlir::ImplicitLocOpBuilder builder;
  mlir::Type operandType;
  llvm::DenseMap<mlir::Value, mlir::Value> buffers, packed;
  llvm::DenseMap<mlir::Attribute, mlir::Value> sizes;
  llvm::DenseMap<const Atom *, RouteOp> routes;
  llvm::MapVector<mlir::Operation *, mlir::Attribute> checks;
  mlir::Value status;
};

} // namespace mod::kernel

#endif // MOD_LIB_DIALECT_KERNEL_FUSION_HOST_H
