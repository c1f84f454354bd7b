//===- Order.cpp - Nodes in the order of their dataflow -------------------===//

#include "Order.h"

using namespace mod;
using namespace mod::importer;

/// Appends the names that `node` reads from the graph that holds it.
static void findReads(const onnx::NodeProto &node,
                      SmallVector<StringRef> &reads) {
  reads.append(node.input().begin(), node.input().end());
  for (const onnx::AttributeProto &attribute : node.attribute()) {
    SmallVector<StringRef> inner;
    llvm::StringSet<> own;
    for (const onnx::TensorProto &tensor : attribute.g().initializer())
      own.insert(tensor.name());
    for (const onnx::NodeProto &nested : attribute.g().node()) {
      findReads(nested, inner);
      own.insert(nested.output().begin(), nested.output().end());
    }
    for (const onnx::ValueInfoProto &output : attribute.g().output())
      inner.push_back(output.name());
    llvm::copy_if(inner, std::back_inserter(reads),
                  [&](StringRef name) { return !own.contains(name); });
  }
}

std::vector<const onnx::NodeProto *> importer::sortNodes(const Nodes &nodes) {
  llvm::DenseMap<StringRef, const onnx::NodeProto *> makers;
  for (const onnx::NodeProto &node : nodes)
    for (const std::string &output : node.output())
      if (!output.empty())
        makers.try_emplace(output, &node);

  // Depth first, on a stack of our own, since a chain may be long.
  std::vector<const onnx::NodeProto *> sorted;
  std::vector<std::pair<const onnx::NodeProto *, SmallVector<StringRef>>> stack;
  llvm::DenseSet<const onnx::NodeProto *> seen;
  auto enter = [&](const onnx::NodeProto *node) {
    if (node && seen.insert(node).second)
      findReads(*node,
                stack.emplace_back(node, SmallVector<StringRef>()).second);
  };
  for (const onnx::NodeProto &root : nodes) {
    for (enter(&root); !stack.empty();) {
      auto &[node, reads] = stack.back();
      if (!reads.empty()) {
        enter(makers.lookup(reads.pop_back_val()));
        continue;
      }
      sorted.push_back(node);
      stack.pop_back();
    }
  }
  return sorted;
}
