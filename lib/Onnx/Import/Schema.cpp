//===- Schema.cpp - A model's opsets, functions and ops -------------------===//

#include "Schema.h"

#include "mod/Onnx/Onnx.h"

using namespace mod;
using namespace mod::importer;

static constexpr int64_t oldestOpset = 9, newestOpset = 29;

// Fields that are newer than the oldest schema that we build against.
static constexpr int nodeOverloadField = 8;
static constexpr int functionDefaultsField = 11, functionOverloadField = 13;

/// The values of a length-delimited field, whether or not the schema has it.
static std::vector<std::string>
getField(const google::protobuf::Message &message, int number) {
  google::protobuf::UnknownFieldSet fields;
  fields.ParseFromString(message.SerializeAsString());
  std::vector<std::string> values;
  for (int i = 0; i < fields.field_count(); ++i) {
    const google::protobuf::UnknownField &field = fields.field(i);
    if (field.number() == number && field.type() == field.TYPE_LENGTH_DELIMITED)
      values.emplace_back(field.length_delimited());
  }
  return values;
}

static bool isDefaultDomain(StringRef domain) {
  return domain.empty() || domain == "ai.onnx";
}

static std::string qualify(StringRef domain, StringRef name) {
  return isDefaultDomain(domain) ? name.str() : toText(domain, ".", name);
}

static std::string withOverload(StringRef name,
                                const google::protobuf::Message &message,
                                int field) {
  return toText(name, ":", llvm::join(getField(message, field), ""));
}

std::string Schema::getName(const onnx::NodeProto &node) {
  return qualify(node.domain(), node.op_type());
}

const Registry::mapped_type *
Schema::findImporter(const onnx::NodeProto &node) const {
  auto entry = importers.find(getName(node));
  return entry == importers.end() ? nullptr : &entry->second;
}

const onnx::FunctionProto *
Schema::findFunction(const onnx::NodeProto &node) const {
  return functions.lookup(withOverload(getName(node), node, nodeOverloadField));
}

std::vector<onnx::AttributeProto>
Schema::getDefaults(const onnx::FunctionProto &function) {
  std::vector<onnx::AttributeProto> defaults;
  for (const std::string &bytes : getField(function, functionDefaultsField))
    require(defaults.emplace_back().ParseFromString(bytes), "function '",
            function.name(), "' has a malformed attribute");
  return defaults;
}

void Schema::findUnsupported(const Nodes &nodes) {
  for (const onnx::NodeProto &node : nodes) {
    for (const onnx::AttributeProto &attribute : node.attribute())
      findUnsupported(attribute.g().node());
    if (findImporter(node) || getName(node) == "If")
      continue;
    const onnx::FunctionProto *function = findFunction(node);
    if (!function)
      unsupported.emplace(getName(node), node.name());
    else if (visited.insert(function).second)
      findUnsupported(function->node());
  }
}

static Registry registerOps() {
  Registry importers;
  for (auto add :
       {registerElementwiseOps, registerLayoutOps, registerSequenceOps,
        registerIndexingOps, registerReductionOps, registerLinearOps,
        registerNormOps, registerSpatialOps, registerAttentionOps,
        registerQuantizedOps, registerRoutingOps, adaptToOpsets})
    add(importers);
  return importers;
}

std::vector<std::string> mod::listOnnxOps() {
  std::vector<std::string> names = {"If"};
  for (const auto &entry : registerOps())
    names.push_back(entry.getKey().str());
  llvm::sort(names);
  return names;
}

Schema::Schema(const onnx::ModelProto &model) : importers(registerOps()) {
  for (const onnx::OperatorSetIdProto &entry : model.opset_import()) {
    if (isDefaultDomain(entry.domain()))
      opset = entry.version();
    require(entry.domain() != routingDomain ||
                entry.version() == routingVersion,
            "it is routed with format version ", entry.version(),
            ", but this release reads version ", routingVersion);
  }
  require(oldestOpset <= opset && opset <= newestOpset,
          "expected an opset from ", oldestOpset, " to ", newestOpset, ", got ",
          opset);

  for (const onnx::FunctionProto &function : model.functions())
    functions[withOverload(qualify(function.domain(), function.name()),
                           function, functionOverloadField)] = &function;

  findUnsupported(model.graph().node());
  SmallVector<std::string> listed;
  for (const auto &[op, node] : unsupported)
    listed.push_back(node.empty() ? op : toText(op, " (node '", node, "')"));
  require(listed.empty(), "unsupported ops: ", llvm::join(listed, ", "));
}
