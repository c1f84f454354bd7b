//===- Backward.h - The gradients that reverse mode has found ---*- C++ -*-===//

#ifndef MOD_LIB_AUTODIFF_BACKWARD_H
#define MOD_LIB_AUTODIFF_BACKWARD_H

#include "mod/Autodiff/Autodiff.h"
#include "mod/Dialect/NN/Builder.h"

#include <functional>

namespace mod::autodiff {

/// Builds the backward pass. It collects each value's gradient in parts, and
/// sums them in the order that moves the least data.
class Backward : public nn::Builder {
public:
  using Builder::Builder;

  /// Whether `value` depends on a trained parameter.
  bool wants(Value value) const { return active.contains(value); }
  void activate(Value value) { active.insert(value); }
  /// Activates the results that a gradient can flow back from.
  void activateResults(mlir::Operation *op);

  /// Adds what `make` builds, summed over the axes along which `value` was
  /// broadcast. It builds nothing for a value that is not wanted.
  void give(Value value, function_ref<Value()> make);
  /// Adds `part` to the elements from `start` on.
  void giveSlice(Value value, int64_t axis, const Dim &start, Value part);
  /// Adds a few rows: `addTo` takes the sum of the other parts.
  void giveRows(Value value, std::function<Value(Value)> addTo);
  /// Sums and forgets the parts. Null if there are none.
  Value collect(Value value);

  Value sumTo(Value x, ArrayRef<Dim> shape);
  /// The first `axes` of `x` as one, and the others as a second.
  Value flatten(Value x, int64_t axes);

private:
  struct Slice {
    int64_t axis;
    Dim start;
    Value part;
  };
  struct Parts {
    SmallVector<Value> whole;
    SmallVector<Slice> slices;
    SmallVector<std::function<Value(Value)>> rows;
  };
  Value joinSlices(Value value, SmallVector<Slice> &slices);
  bool hasSlots(const Dim &size) const;

  llvm::DenseSet<Value> active;
  llvm::DenseMap<Value, Parts> parts;
};

/// The rule of an elementwise function.
void pullBackMap(Backward &b, nn::MapOp op, mlir::Value gradient);

} // namespace mod::autodiff

#endif // MOD_LIB_AUTODIFF_BACKWARD_H
