//===- Import.cpp - Walking an ONNX graph ---------------------------------===//
//
// Functions are inlined, and so is the branch of an `If` that shapes decide. A
// graph whose `If` tests an input, as a merged decoder's does, is imported once
// for each answer. Shapes are inferred: the ones that a file declares are often
// wrong.
//
//===----------------------------------------------------------------------===//

#include "Limits.h"
#include "Quantized.h"
#include "Schema.h"
#include "Subsets.h"
#include "Weights.h"
#include "mod/Dialect/Mod/ModOps.h"
#include "mod/Onnx/Onnx.h"

using namespace mod;
using namespace mod::importer;

using Substitutions = llvm::MapVector<const Atom *, Dim>;
using Attributes = std::map<std::string, const onnx::AttributeProto *>;

namespace {
/// The value that a boolean input is taken to have.
struct Choice {
  std::string input;
  bool value = false;
};

/// What an attempt to import learns too late for the ops that it has built: an
/// equality of sizes, or that an `If` needs a choice.
using Discovery = std::variant<Equality, Choice>;

/// The names that a graph or a function body can use.
struct Scope {
  const Scope *parent = nullptr;
  /// Those of the function call, if any.
  Attributes attributes;
  std::string prefix;
  llvm::StringMap<Value> values;

  Value lookup(StringRef name) const {
    if (Value value = values.lookup(name))
      return value;
    require(parent, "no input, initializer or earlier node defines '", name,
            "'");
    return parent->lookup(name);
  }
};

class Importer {
public:
  Importer(const Schema &schema, TensorReader &tensors, mlir::ModuleOp module,
           const std::optional<Choice> &choice)
      : schema(schema), tensors(tensors), module(module), choice(choice),
        builder(module.getBodyRegion()), weights(!schema.hasExplicitTies()) {}
  /// Stops at a discovery, and leaves the module unfinished.
  std::optional<Discovery> importModel(const onnx::GraphProto &graph,
                                       const Substitutions &substitutions);

private:
  Results importGraph(const onnx::GraphProto &graph, Scope &scope);
  void importNodes(const Nodes &nodes, Scope &scope);
  void importNode(const onnx::NodeProto &proto, Node &node, StringRef name,
                  Scope &scope);
  Results call(const onnx::FunctionProto &function, Node &node, Scope inner);
  Results importIf(Node &node, const Attributes &branches, const Scope &scope);
  Attribute decode(const onnx::AttributeProto &attribute, Node &node,
                   StringRef owner);
  mlir::Location locate(StringRef name) {
    return mlir::NameLoc::get(builder.getStringAttr(name));
  }

  const Schema &schema;
  TensorReader &tensors;
  mlir::ModuleOp module;
  std::optional<Choice> choice;
  mlir::OpBuilder builder;
  mlir::func::FuncOp model;
  WeightTable weights;
  QuantizedValues quantized;
  Limits limits;
  unsigned callDepth = 0;
  std::optional<Discovery> discovery;
};
} // namespace

Attribute Importer::decode(const onnx::AttributeProto &attribute, Node &node,
                           StringRef owner) {
  switch (attribute.type()) {
  case onnx::AttributeProto::INT:
    return attribute.i();
  case onnx::AttributeProto::FLOAT:
    return double(attribute.f());
  case onnx::AttributeProto::STRING:
    return attribute.s();
  case onnx::AttributeProto::INTS:
    return SmallVector<int64_t>(attribute.ints().begin(),
                                attribute.ints().end());
  case onnx::AttributeProto::FLOATS:
    return SmallVector<double>(attribute.floats().begin(),
                               attribute.floats().end());
  case onnx::AttributeProto::TENSOR:
    return weights.add(node, owner, tensors.read(attribute.t()),
                       /*isInitializer=*/false);
  default:
    return {};
  }
}

Results Importer::call(const onnx::FunctionProto &function, Node &node,
                       Scope inner) {
  require(++callDepth < 64,
          "its function calls itself, or calls nest more than 63 deep");
  std::vector<onnx::AttributeProto> defaults = Schema::getDefaults(function);
  for (const auto &[name, value] : inner.attributes)
    require(llvm::is_contained(function.attribute(), name) ||
                llvm::any_of(defaults,
                             [&](auto &known) { return known.name() == name; }),
            "attribute '", name, "' is not supported");
  for (const onnx::AttributeProto &fallback : defaults)
    inner.attributes.emplace(fallback.name(), &fallback);
  // An input that the caller left out stays absent in the body.
  for (auto [i, name] : llvm::enumerate(function.input()))
    inner.values[name] = node.optional(i);
  importNodes(function.node(), inner);
  if (discovery)
    return {};
  Results results;
  for (const std::string &name : function.output())
    results.push_back(inner.lookup(name));
  --callDepth;
  return results;
}

Results Importer::importIf(Node &node, const Attributes &branches,
                           const Scope &scope) {
  std::optional<double> known = nn::getSplat(node.input(0));
  if (!known) {
    auto input = llvm::dyn_cast<mlir::BlockArgument>(node.input(0));
    require(!choice && input && nn::isBool(input) &&
                product(nn::getShape(input)) == 1,
            "a condition that static shapes do not decide is not supported, "
            "unless it is the model's one boolean input");
    discovery = Choice{nn::getInputName(model, input.getArgNumber())};
    return {};
  }
  auto branch = branches.find(*known != 0 ? "then_branch" : "else_branch");
  require(branch != branches.end() && branch->second, "a branch is missing");
  Scope inner{&scope, scope.attributes, scope.prefix};
  return importGraph(branch->second->g(), inner);
}

static StringRef getFirstOutput(const onnx::NodeProto &proto) {
  return proto.output_size() ? StringRef(proto.output(0)) : "";
}

void Importer::importNode(const onnx::NodeProto &proto, Node &node,
                          StringRef name, Scope &scope) {
  node.quantized = &quantized;
  node.opset = schema.getOpset();
  node.followsCache = choice && choice->value;
  node.outputCount = proto.output_size();
  require(node.outputCount > 0, "it has no outputs");
  for (const std::string &input : proto.input()) {
    bool absent =
        input.empty() || (scope.values.contains(input) && !scope.values[input]);
    node.inputs.push_back(absent ? Value() : scope.lookup(input));
    require(!quantized.nibbles.contains(node.inputs.back()) ||
                proto.op_type() == "DequantizeLinear" ||
                proto.op_type() == "GatherBlockQuantized",
            "its input '", input,
            "' has 4 bits, which can only be dequantised");
  }
  Attributes attributes;
  for (const onnx::AttributeProto &attribute : proto.attribute()) {
    if (attribute.ref_attr_name().empty())
      attributes[attribute.name()] = &attribute;
    else if (scope.attributes.contains(attribute.ref_attr_name()))
      attributes[attribute.name()] =
          scope.attributes[attribute.ref_attr_name()];
  }

  Results results;
  if (const auto *import = schema.findImporter(proto)) {
    for (const auto &[key, attribute] : attributes)
      node.attributes[key] =
          decode(*attribute, node, toText(scope.prefix, getFirstOutput(proto)));
    results = (*import)(node);
    node.checkAttributesUnderstood();
  } else if (const onnx::FunctionProto *function = schema.findFunction(proto)) {
    results = call(*function, node, {nullptr, attributes, toText(name, "/")});
  } else {
    results = importIf(node, attributes, scope);
  }
  if (discovery || node.equality)
    return;
  limits.addNode(proto.op_type(), node.inputs, results);
  for (auto [i, output] : llvm::enumerate(proto.output())) {
    require(output.empty() || (i < results.size() && results[i]), "output ", i,
            " is not supported");
    if (!output.empty())
      scope.values[output] = results[i];
  }
}

void Importer::importNodes(const Nodes &nodes, Scope &scope) {
  for (const onnx::NodeProto &proto : nodes) {
    std::string name =
        toText(scope.prefix, proto.name().empty() ? getFirstOutput(proto)
                                                  : StringRef(proto.name()));
    Node node(nn::Builder(builder, locate(name)), model);
    try {
      importNode(proto, node, name, scope);
    } catch (const Error &error) {
      // With one size under two names, only the next attempt can judge it.
      require(node.equality.has_value(), "node '", name, "' (",
              Schema::getName(proto), "): ", error.what());
    }
    if (node.equality)
      discovery = *node.equality;
    if (discovery)
      return;
  }
}

Results Importer::importGraph(const onnx::GraphProto &graph, Scope &scope) {
  require(graph.sparse_initializer().empty(),
          "sparse initializers are not supported");
  for (const onnx::TensorProto &tensor : graph.initializer()) {
    nn::Builder b(builder, locate(tensor.name()));
    scope.values[tensor.name()] =
        weights.add(b, tensor.name(), tensors.read(tensor),
                    /*isInitializer=*/true);
    if (hasNibbles(tensor))
      quantized.nibbles.insert(scope.values[tensor.name()]);
  }
  importNodes(graph.node(), scope);
  if (discovery)
    return {};
  Results results;
  for (const onnx::ValueInfoProto &output : graph.output()) {
    results.push_back(scope.lookup(output.name()));
    require(!isSequence(results.back()), "expected output '", output.name(),
            "' to be a tensor, got a sequence");
  }
  return results;
}

static Type getInputType(const onnx::ValueInfoProto &input,
                         const Substitutions &substitutions,
                         mlir::MLIRContext *context) try {
  const onnx::TypeProto::Tensor &tensor = input.type().tensor_type();
  require(tensor.has_shape(), "expected a tensor of known rank");
  Limits::checkRank(tensor.shape().dim_size());
  Shape shape;
  for (const onnx::TensorShapeProto::Dimension &declared :
       tensor.shape().dim()) {
    Dim dim = Dim::symbol(declared.dim_param().empty()
                              ? toText(input.name(), "_", shape.size())
                              : declared.dim_param());
    if (declared.has_dim_value() && declared.dim_value() >= 0)
      dim = declared.dim_value();
    for (const auto &[symbol, value] : substitutions)
      dim = dim.replace(Dim(symbol), value);
    shape.push_back(dim);
  }
  return nn::getTensorType(
      shape, getElementType(getDTypeFromOnnx(tensor.elem_type()), context));
} catch (const Error &error) {
  fail("input '", input.name(), "': ", error.what());
}

/// Callers pass dummies for what a branch does not read, so those inputs must
/// not tie the sizes of the others.
static void loosenUnusedInputs(mlir::func::FuncOp model) {
  Shape known;
  for (Value input : model.getArguments())
    if (!input.use_empty())
      known.append(nn::getShape(input));
  for (mlir::BlockArgument input : model.getArguments()) {
    if (!input.use_empty())
      continue;
    Shape shape = nn::getShape(input);
    for (auto [axis, dim] : llvm::enumerate(shape)) {
      if (dim.getSymbol() && !llvm::is_contained(known, dim))
        known.push_back(dim);
      else if (!dim.isConstant())
        dim = Dim::symbol(
            toText(nn::getInputName(model, input.getArgNumber()), "_", axis));
    }
    input.setType(nn::getTensorType(shape, nn::getElement(input)));
  }
  model.setType(model.getFunctionType().clone(model.front().getArgumentTypes(),
                                              model.getResultTypes()));
}

std::optional<Discovery>
Importer::importModel(const onnx::GraphProto &graph,
                      const Substitutions &substitutions) {
  model = mlir::func::FuncOp::create(builder, module.getLoc(), "main",
                                     builder.getFunctionType({}, {}));
  builder.setInsertionPointToEnd(model.addEntryBlock());
  builder.setInsertionPoint(
      mlir::func::ReturnOp::create(builder, module.getLoc()));

  Scope scope;
  for (const onnx::ValueInfoProto &input : graph.input()) {
    if (llvm::any_of(graph.initializer(),
                     [&](auto &t) { return t.name() == input.name(); }))
      continue;
    unsigned index = model.getNumArguments();
    Type type = getInputType(input, substitutions, builder.getContext());
    std::ignore = model.insertArgument(index, type, {}, locate(input.name()));
    model.setArgAttr(index, nn::nameAttr, builder.getStringAttr(input.name()));
    Value value = model.getArgument(index);
    if (choice && choice->input == input.name()) {
      nn::Builder b(builder, value.getLoc());
      value = b.constant(nn::Scalar(Dim(choice->value)), nn::getShape(value),
                         nn::getElement(value));
    }
    scope.values[input.name()] = value;
  }
  Results results = importGraph(graph, scope);
  if (discovery)
    return discovery;
  for (auto [output, value] : llvm::zip(graph.output(), results))
    nn::addOutput(model, output.name(), value);
  weights.finish(model);
  quantized.finish(model);
  nn::removeRedundancy(model);
  checkSubsetsAreGone(model);
  if (choice)
    loosenUnusedInputs(model);
  return std::nullopt;
}

static void importMetadata(const onnx::ModelProto &proto,
                           mlir::ModuleOp module) {
  mlir::Builder builder(module);
  mlir::NamedAttrList metadata, header;
  for (const onnx::StringStringEntryProto &entry : proto.metadata_props())
    if (!entry.key().empty())
      metadata.set(entry.key(), builder.getStringAttr(entry.value()));
  using Field = std::pair<StringRef, StringRef>;
  for (auto [key, value] : {Field{"graph", proto.graph().name()},
                            {"domain", proto.domain()},
                            {"doc_string", proto.doc_string()}})
    if (!value.empty())
      header.set(key, builder.getStringAttr(value));
  if (proto.model_version())
    header.set("model_version",
               builder.getI64IntegerAttr(proto.model_version()));
  if (!metadata.empty())
    module->setAttr(metadataAttr, builder.getDictionaryAttr(metadata));
  module->setAttr(ModDialect::versionAttr,
                  builder.getI64IntegerAttr(ModDialect::currentVersion));
  module->setAttr(headerAttr, builder.getDictionaryAttr(header));
}

mlir::OwningOpRef<mlir::ModuleOp> mod::importOnnx(StringRef path,
                                                  mlir::MLIRContext *context) {
  context->loadDialect<mlir::func::FuncDialect, ModDialect>();
  auto proto = std::make_shared<onnx::ModelProto>();
  readMessage(path, *proto, "model");
  require(proto->graph().output_size() && proto->opset_import_size(), path,
          " is truncated, or not an ONNX model");
  try {
    Schema schema(*proto);
    TensorReader tensors(proto, path);
    std::optional<Choice> choice;
    auto importBranch = [&]() {
      for (Substitutions substitutions;;) {
        mlir::OwningOpRef<mlir::ModuleOp> module = mlir::ModuleOp::create(
            mlir::FileLineColLoc::get(context, path, 0, 0));
        std::optional<Discovery> discovery =
            Importer(schema, tensors, *module, choice)
                .importModel(proto->graph(), substitutions);
        if (!discovery)
          return module;
        if (auto *equality = std::get_if<Equality>(&*discovery)) {
          substitutions[equality->symbol] = equality->value;
        } else {
          choice = std::get<Choice>(*discovery);
          substitutions.clear();
        }
      }
    };
    mlir::OwningOpRef<mlir::ModuleOp> module = importBranch();
    if (choice) {
      choice->value = true;
      mlir::ModuleOp second = importBranch().release();
      second->setAttr(ModDialect::conditionAttr,
                      mlir::StringAttr::get(context, choice->input));
      module->push_back(second);
    }
    importMetadata(*proto, *module);
    return module;
  } catch (const Error &error) {
    fail(path, ": ", error.what());
  }
}
