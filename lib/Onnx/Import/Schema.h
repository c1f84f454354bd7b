//===- Schema.h - A model's opsets, functions and ops -----------*- C++ -*-===//

#ifndef MOD_LIB_ONNX_IMPORT_SCHEMA_H
#define MOD_LIB_ONNX_IMPORT_SCHEMA_H

#include "../Proto.h"
#include "Node.h"

namespace mod::importer {

using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

/// Says what each node of a model means.
class Schema {
public:
  /// Throws unless every opset and op is supported, listing all that are not.
  explicit Schema(const onnx::ModelProto &model);

  int64_t getOpset() const { return opset; }
  /// The node's op type, after its domain if that is not the default.
  static std::string getName(const onnx::NodeProto &node);
  const Registry::mapped_type *findImporter(const onnx::NodeProto &node) const;
  const onnx::FunctionProto *findFunction(const onnx::NodeProto &node) const;
  static std::vector<onnx::AttributeProto>
  getDefaults(const onnx::FunctionProto &function);

private:
  void findUnsupported(const Nodes &nodes);

  int64_t opset = 0;
  Registry importers;
  llvm::StringMap<const onnx::FunctionProto *> functions;
  llvm::DenseSet<const onnx::FunctionProto *> visited;
  /// The first node of each unsupported op.
  std::map<std::string, std::string> unsupported;
};

} // namespace mod::importer

#endif // MOD_LIB_ONNX_IMPORT_SCHEMA_H
