//===- Merged.cpp - A merged decoder's two graphs, under an If ------------===//

#include "Export.h"
#include "mod/Dialect/Mod/ModOps.h"

using namespace mod;
using namespace mod::exporter;

namespace {
/// Declares values that have one shape in each graph. Dimensions share a name
/// only if they are equal in both.
class Declarations {
public:
  void add(onnx::ValueInfoProto &merged, const onnx::ValueInfoProto &a,
           const onnx::ValueInfoProto &b);

private:
  std::map<std::pair<std::string, std::string>, Name> names;
  llvm::StringSet<> taken;
};
} // namespace

void Declarations::add(onnx::ValueInfoProto &merged,
                       const onnx::ValueInfoProto &a,
                       const onnx::ValueInfoProto &b) {
  merged = a;
  onnx::TensorShapeProto &shape =
      *merged.mutable_type()->mutable_tensor_type()->mutable_shape();
  for (auto [dim, other] :
       llvm::zip(*shape.mutable_dim(), b.type().tensor_type().shape().dim())) {
    std::pair key(dim.SerializeAsString(), other.SerializeAsString());
    if (dim.has_dim_value() && key.first == key.second)
      continue;
    Name &name = names[key];
    if (name.empty()) {
      name = dim.has_dim_param() ? dim.dim_param() : other.dim_param();
      if (name.empty() || taken.contains(name))
        name = other.has_dim_param() ? other.dim_param() : "size";
      while (!taken.insert(name).second)
        name += "_";
    }
    dim.set_dim_param(name);
  }
}

Initializers exporter::writeMergedGraph(ArrayRef<mlir::func::FuncOp> branches,
                                        onnx::ModelProto &proto) {
  onnx::GraphProto &graph = *proto.mutable_graph();
  onnx::NodeProto &node = *graph.add_node();
  node.set_op_type("If");
  node.set_name("branch");
  node.add_input(
      branches[1]
          ->getParentOp()
          ->getAttrOfType<mlir::StringAttr>(ModDialect::conditionAttr)
          .str());

  Initializers initializers;
  llvm::StringSet<> written;
  SmallVector<onnx::GraphProto *, 2> graphs;
  for (auto [model, name] :
       llvm::zip(branches, std::array{"else_branch", "then_branch"})) {
    onnx::AttributeProto &attribute = *node.add_attribute();
    attribute.set_name(name);
    attribute.set_type(onnx::AttributeProto::GRAPH);
    graphs.push_back(attribute.mutable_g());
    graphs.back()->set_name(name);
    for (auto &entry : writeGraph(model, proto, *graphs.back()))
      if (written.insert(entry.first).second)
        initializers.push_back(std::move(entry));
  }

  Declarations declarations;
  for (auto [i, a, b] :
       llvm::enumerate(graphs[0]->input(), graphs[1]->input())) {
    auto isRead = [&, i = i](mlir::func::FuncOp model) {
      return !model.getArgument(i).use_empty();
    };
    declarations.add(*graph.add_input(), isRead(branches[0]) ? a : b,
                     isRead(branches[1]) || !isRead(branches[0]) ? b : a);
  }
  for (auto [a, b] : llvm::zip(graphs[0]->output(), graphs[1]->output())) {
    node.add_output(a.name());
    declarations.add(*graph.add_output(), a, b);
  }
  for (onnx::GraphProto *branch : graphs)
    branch->clear_input();
  return initializers;
}
