//===- LinalgBuilder.h - Tensors from formulas of scalars -------*- C++ -*-===//

#ifndef MOD_LIB_CONVERSION_MODTOLINALG_LINALGBUILDER_H
#define MOD_LIB_CONVERSION_MODTOLINALG_LINALGBUILDER_H

#include "mlir/IR/Builders.h"
#include "mlir/IR/OpDefinition.h"

namespace mod {

/// An input of a `linalg.generic`, and the loop that each of its axes follows.
struct Access {
  /// In place of a loop, for an axis of size 1 that is stretched.
  static constexpr int64_t stretched = -1;

  /// Axis i follows loop i.
  Access(mlir::Value tensor);
  Access(mlir::Value tensor, llvm::ArrayRef<int64_t> loops)
      : tensor(tensor), loops(loops) {}
  /// The same, but that `axis` follows `loop`.
  Access with(int64_t axis, int64_t loop) const;

  mlir::Value tensor;
  llvm::SmallVector<int64_t> loops;
};

class LinalgBuilder : public mlir::ImplicitLocOpBuilder {
public:
  using Value = mlir::Value;
  using Sizes = llvm::SmallVector<mlir::OpFoldResult>;
  /// Takes an element of each input.
  using Body = llvm::function_ref<Value(mlir::ValueRange)>;
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;

  Sizes getSizes(Value tensor);
  /// The size of one axis, as an i64.
  Value getSize(Value tensor, int64_t axis);
  Value fill(const Sizes &sizes, Value scalar);
  /// A tensor whose elements `body` gives. Loop i runs along its axis i.
  Value map(const Sizes &sizes, mlir::Type element,
            llvm::ArrayRef<Access> inputs, Body body);
  /// Likewise, with one more loop, which reduces. `body` takes the value so far
  /// after its inputs.
  Value reduce(const Sizes &sizes, Value initial, llvm::ArrayRef<Access> inputs,
               Body body);
  /// For how many steps of that loop `isCounted` holds, as i64.
  Value count(const Sizes &sizes, llvm::ArrayRef<Access> inputs,
              Body isCounted);
  /// In a body: where `loop` is, as an i64.
  Value position(int64_t loop);
  llvm::SmallVector<Value> positions(int64_t loops);
  /// An element of `tensor`, at i64 coordinates.
  Value extract(Value tensor, mlir::ValueRange coordinates);
  /// `tensor`, with the static and dynamic sizes of `type`.
  Value castTo(mlir::Type type, Value tensor);

  // Scalars. Integers are signed, and comparisons with NaN are false.
  Value integer(int64_t value);
  Value number(mlir::Type type, double value);
  Value add(Value a, Value b);
  Value sub(Value a, Value b);
  Value mul(Value a, Value b);
  /// Integers truncate.
  Value div(Value a, Value b);
  Value min(Value a, Value b);
  Value max(Value a, Value b);
  Value equal(Value a, Value b);
  Value less(Value a, Value b);
  Value atMost(Value a, Value b);
  /// Whether 0 <= `index` < `size`.
  Value isIndex(Value index, Value size);
  Value both(Value a, Value b);
  Value either(Value a, Value b);
  Value invert(Value a);
  Value select(Value condition, Value a, Value b);
  /// A `select` whose first value is computed only if it is chosen.
  Value guard(Value condition, llvm::function_ref<Value()> compute,
              Value otherwise);
  /// Extends or rounds a float.
  Value convertFloat(Value x, mlir::Type type);

private:
  Value createGeneric(Value output, bool reduces, llvm::ArrayRef<Access> inputs,
                      Body body);
};

} // namespace mod

#endif // MOD_LIB_CONVERSION_MODTOLINALG_LINALGBUILDER_H
