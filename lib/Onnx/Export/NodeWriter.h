//===- NodeWriter.h - Appending ONNX nodes ----------------------*- C++ -*-===//

#ifndef MOD_LIB_ONNX_EXPORT_NODEWRITER_H
#define MOD_LIB_ONNX_EXPORT_NODEWRITER_H

#include "../Proto.h"
#include "llvm/ADT/StringSet.h"

namespace mod::exporter {

using llvm::ArrayRef;
using llvm::StringRef;

/// The first opset with Gelu, and old enough for most runtimes.
inline constexpr int64_t opset = 20;

/// The name of a value.
using Name = std::string;

struct Attribute {
  using Proto = onnx::AttributeProto;

  Attribute(StringRef name, std::integral auto value) {
    setKind(name, Proto::INT).set_i(value);
  }
  Attribute(StringRef name, double value) {
    setKind(name, Proto::FLOAT).set_f(float(value));
  }
  Attribute(StringRef name, const char *value) {
    setKind(name, Proto::STRING).set_s(value);
  }
  Attribute(StringRef name, ArrayRef<int64_t> values) {
    setKind(name, Proto::INTS)
        .mutable_ints()
        ->Add(values.begin(), values.end());
  }

  Proto proto;

private:
  Proto &setKind(StringRef name, Proto::AttributeType type) {
    proto.set_name(name.str());
    proto.set_type(type);
    return proto;
  }
};

/// Everything of a TensorProto but its data.
void describeTensor(const HostTensor &tensor, onnx::TensorProto &proto);

/// Appends nodes to a graph or a function, and names their outputs uniquely.
class NodeWriter {
public:
  using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;
  explicit NodeWriter(Nodes &nodes) : nodes(nodes) {}

  onnx::NodeProto &addNode(StringRef op, ArrayRef<Name> inputs,
                           ArrayRef<Attribute> attributes, int outputs);
  /// Appends a node with one output.
  Name operator()(StringRef op, ArrayRef<Name> inputs,
                  ArrayRef<Attribute> attributes = {}) {
    return addNode(op, inputs, attributes, 1).output(0);
  }

  Name constant(const HostTensor &tensor);
  Name scalar(double value, DType dtype = DType::I64);
  Name list(ArrayRef<int64_t> values);
  Name cast(const Name &x, DType dtype) {
    return (*this)("Cast", x, {{"to", int(dtype)}});
  }
  /// One dimension of `x`, as a vector.
  Name dim(const Name &x, int64_t axis) {
    return (*this)("Shape", x, {{"start", axis}, {"end", axis + 1}});
  }
  /// 0, 1, ... up to `size`, which is a vector.
  Name iota(const Name &size);
  /// The positions of the `count` largest elements along `axis`.
  Name topIndices(const Name &x, const Name &count, int64_t axis) {
    return addNode("TopK", {x, count}, {{"axis", axis}}, 2).output(1);
  }

  /// Keeps `name` from being generated. Returns false if it is taken.
  bool reserve(StringRef name) { return taken.insert(name).second; }
  Name makeUnique(StringRef name);
  /// Renames values wherever nodes use or define them.
  void rename(const llvm::StringMap<Name> &names);

  /// What the next nodes are named after.
  std::string label = "node";

private:
  Nodes &nodes;
  llvm::StringSet<> taken;
  llvm::StringMap<unsigned> suffixes;
};

/// Adds the definition of the routing function `name` to `model`, for a call
/// with this many inputs.
void defineRoutingFunction(StringRef name, int64_t inputs,
                           onnx::ModelProto &model);

} // namespace mod::exporter

#endif // MOD_LIB_ONNX_EXPORT_NODEWRITER_H
