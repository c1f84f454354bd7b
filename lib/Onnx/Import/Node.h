//===- Node.h - One ONNX node, as its importer sees it ----------*- C++ -*-===//

#ifndef MOD_LIB_ONNX_IMPORT_NODE_H
#define MOD_LIB_ONNX_IMPORT_NODE_H

#include "mod/Dialect/NN/Builder.h"

#include <functional>
#include <variant>

namespace mod::importer {

using mlir::Type;
using mlir::Value;

/// An attribute's value. Tensors are imported already; other kinds are opaque.
using Attribute =
    std::variant<std::monostate, int64_t, double, std::string,
                 SmallVector<int64_t>, SmallVector<double>, Value>;

/// Says that an input dimension equals other ones.
struct Equality {
  const Atom *symbol;
  Dim value;
};

inline bool isSequence(Value value) {
  return value && llvm::isa<mlir::TupleType>(value.getType());
}

class QuantizedValues;

/// A builder with a node's inputs and attributes. Reading an attribute marks it
/// as understood; one that is never read is an error.
class Node : public nn::Builder {
public:
  Node(const nn::Builder &builder, mlir::func::FuncOp model)
      : nn::Builder(builder), model(model) {}

  Value input(size_t i) const;
  /// Null if the input is absent.
  Value optional(size_t i) const;
  /// The tensors of an input that is a sequence.
  mlir::ValueRange sequence(size_t i) const;
  /// Bundles tensors in a placeholder, which is dead once they are taken out.
  Value makeSequence(mlir::ValueRange tensors);
  /// Throws if any of these inputs is present.
  void refuseInputs(size_t begin, size_t end = SIZE_MAX) const;

  template <typename T>
  std::optional<T> find(StringRef name) {
    auto entry = attributes.find(name);
    if (entry == attributes.end())
      return std::nullopt;
    const T *value = std::get_if<T>(&entry->second);
    require(value, "attribute '", name, "' has the wrong type");
    understood.insert(name);
    return *value;
  }
  template <typename T>
  T get(StringRef name) {
    std::optional<T> value = find<T>(name);
    if (!value)
      fail("attribute '", name, "' is missing");
    return *value;
  }
  int64_t getInt(StringRef name, int64_t fallback) {
    return find<int64_t>(name).value_or(fallback);
  }
  double getFloat(StringRef name, double fallback) {
    return find<double>(name).value_or(fallback);
  }
  /// One of `choices`, the first by default.
  StringRef getChoice(StringRef name, ArrayRef<StringRef> choices);
  /// A list that newer opsets take as input `i` rather than as an attribute.
  std::optional<SmallVector<int64_t>> findList(StringRef name, size_t i);
  /// Throws unless the attribute is absent or `value`.
  void expect(StringRef name, int64_t value);
  void checkAttributesUnderstood() const;

  /// The elements of a tensor that must not depend on data.
  Shape toDims(Value tensor);
  Dim toDim(Value tensor);
  /// `toDims`, for the dimensions of a result, which must not be negative.
  Shape toShape(Value tensor);
  SmallVector<int64_t> toInts(Value tensor);
  SmallVector<double> toFloats(Value tensor);

  /// Records that the model needs two sizes to be equal. Returns the simpler.
  Dim unify(const Dim &a, const Dim &b);
  void assumeAtMost(const Dim &a, const Dim &b);
  /// Whether none of `slacks` is negative, by what the model assumes. If that
  /// is open, a later `unify` may ask for them to be assumed.
  bool takesShortcut(ArrayRef<Dim> slacks);
  /// `x`, with `size` as the name of one dimension.
  Value conform(Value x, int64_t axis, const Dim &size);
  /// Broadcasts shapes, unifying dimensions that have different names.
  Shape unifyShapes(ArrayRef<Dim> a, ArrayRef<Dim> b);
  /// `x`, with dimensions that broadcast to `shape`.
  Value conform(Value x, ArrayRef<Dim> shape);
  /// `map`, on operands whose dimensions may need unifying.
  Value combine(nn::Fn fn, ArrayRef<Value> operands);
  /// `x + bias`, or `x` if that is null.
  Value addOptional(Value x, Value bias) {
    return bias ? combine(nn::Fn::Add, {x, bias}) : x;
  }
  /// `matmul`, with NumPy's treatment of vectors.
  Value multiply(Value a, Value b);
  /// Cuts an axis into consecutive parts that cover it.
  SmallVector<Value> split(Value x, int64_t axis, ArrayRef<Dim> sizes);
  Type toElementType(int64_t onnxCode) const;

  mlir::func::FuncOp model;
  QuantizedValues *quantized = nullptr;
  /// The first that `unify` has found. The import then starts again, so that
  /// every type uses one name for that dimension.
  std::optional<Equality> equality;
  /// The shortcuts that are open, and the slacks of those that `unify` needs.
  /// For these too, the import starts again.
  llvm::SmallVector<Shape, 0> *shortcuts = nullptr;
  Shape needed;
  int64_t opset = 0;
  /// Whether the node is in the graph that a merged decoder runs on its cache.
  bool followsCache = false;
  SmallVector<Value> inputs;
  size_t outputCount = 0;
  std::map<std::string, Attribute, std::less<>> attributes;

private:
  llvm::StringSet<> understood;
};

/// A node's outputs. Null ones are not supported.
struct Results : SmallVector<Value> {
  using SmallVector::SmallVector;
  Results(Value value) : SmallVector{value} {}
  Results(SmallVector<Value> values) : SmallVector(std::move(values)) {}
};

/// Importers by op type, with `domain.` in front outside the default domain.
using Registry = llvm::StringMap<std::function<Results(Node &)>>;

void registerElementwiseOps(Registry &ops);
void registerLayoutOps(Registry &ops);
void registerSequenceOps(Registry &ops);
void registerIndexingOps(Registry &ops);
void registerReductionOps(Registry &ops);
void registerLinearOps(Registry &ops);
void registerQuantizedOps(Registry &ops);
void registerNormOps(Registry &ops);
void registerSpatialOps(Registry &ops);
void registerAttentionOps(Registry &ops);
void registerRoutingOps(Registry &ops);
/// Teaches the importers above the other forms that their ops have had.
void adaptToOpsets(Registry &ops);

} // namespace mod::importer

#endif // MOD_LIB_ONNX_IMPORT_NODE_H
