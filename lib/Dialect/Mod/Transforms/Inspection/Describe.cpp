//===- Describe.cpp - A model's parts, as JSON ----------------------------===//

#include "../Analysis/Blocks.h"
#include "../Analysis/Causality.h"
#include "../Decoding/DropCache.h"
#include "../Pruning/Channels.h"
#include "RouteJson.h"
#include "mod/Dialect/Mod/InputRoles.h"
#include "mod/Dialect/Mod/Parameters.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/Mod/Routers.h"
#include "mod/Dialect/NN/Model.h"

namespace mod {
#define GEN_PASS_DEF_DESCRIBEPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;
using mlir::func::FuncOp;

namespace json = llvm::json;

/// JSON has no way to spell bytes that are not UTF-8.
static std::string toUnicode(StringRef name) {
  return json::isUTF8(name) ? name.str() : json::fixUTF8(name);
}

static json::Value describeSize(const Dim &size) {
  if (size.isConstant())
    return *size.getConstant();
  return toUnicode(size.getSymbol() ? toText(size.getSymbol()->name)
                                    : toText(size));
}

static json::Object describeTensor(StringRef name, mlir::Value tensor) {
  return json::Object{
      {"name", toUnicode(name)},
      {"type", toText(getElement(tensor))},
      {"shape", json::Array(llvm::map_range(getShape(tensor), describeSize))}};
}

static json::Array describeInputs(FuncOp model) {
  json::Array inputs;
  for (auto [i, role] : llvm::enumerate(findInputRoles(model))) {
    json::Object input =
        describeTensor(getInputName(model, i), model.getArgument(i));
    input["role"] = getName(role);
    inputs.push_back(std::move(input));
  }
  return inputs;
}

static json::Array describeOutputs(FuncOp model) {
  llvm::BitVector isCache = findCachePorts(model).outputs;
  json::Array outputs;
  for (auto [i, value] :
       llvm::enumerate(model.front().getTerminator()->getOperands())) {
    json::Object output = describeTensor(getOutputName(model, i), value);
    output["role"] = model.getResultAttr(i, gradientAttr) ? "gradient"
                     : isCache[i]                         ? "cache"
                                                          : "other";
    outputs.push_back(std::move(output));
  }
  return outputs;
}

static json::Array describeBlocks(FuncOp model) {
  json::Array blocks;
  auto found = llvm::expectedToOptional(lookForBlocks(model));
  if (!found)
    return blocks;
  for (auto [number, block] : llvm::enumerate(*found)) {
    json::Array routers;
    for (RouteOp route : llvm::concat<RouteOp>(
             block.getRoutes(), block.getRoutes(RoutedUnit::Keys),
             block.getRoutes(RoutedUnit::Expert)))
      routers.push_back(route.getLabel());
    json::Object prunable;
    for (const Channels &channels : findChannels(block))
      prunable[stringifyRoutedUnit(channels.kind)] = channels.count;
    blocks.push_back(
        json::Object{{"block", number},
                     {"heads", describeSize(getDim(block.attention, 2))},
                     {"causal", looksCausal(block.attention)},
                     {"prunable", std::move(prunable)},
                     {"routers", std::move(routers)}});
  }
  return blocks;
}

static json::Array describeRouters(FuncOp model,
                                   ArrayRef<WeightOp> parameters) {
  json::Array routers;
  auto values = findRouterValues(model);
  if (values.empty())
    return routers;
  for (RouteOp route : getRoutes(model)) {
    json::Array names;
    for (WeightOp parameter : parameters)
      if (llvm::is_contained(values[route], parameter.getResult()))
        names.push_back(toUnicode(parameter.getName()));
    json::Object router = describeRoute(route);
    router["block"] = route.getBlock();
    router["parameters"] = std::move(names);
    routers.push_back(std::move(router));
  }
  return routers;
}

static json::Array describeParameters(ArrayRef<WeightOp> parameters) {
  return json::Array(llvm::map_range(parameters, [](WeightOp weight) {
    json::Object parameter = describeTensor(weight.getName(), weight);
    parameter["norms"] = countNorms(weight);
    return json::Value(std::move(parameter));
  }));
}

namespace {
struct Describe final : ModelPass<mod::impl::DescribePassBase<Describe>> {
  void run(FuncOp model) override {
    SmallVector<WeightOp> parameters = parametersOf(model);
    std::pair<StringRef, json::Array> lists[] = {
        {"inputs", describeInputs(model)},
        {"outputs", describeOutputs(model)},
        {"blocks", describeBlocks(model)},
        {"routers", describeRouters(model, parameters)},
        {"parameters", describeParameters(parameters)}};

    // Each entry takes one line, for people and for grep.
    json::OStream stream(llvm::outs(), /*IndentSize=*/2);
    stream.object([&] {
      stream.attribute("version", 1);
      for (const auto &[key, entries] : lists)
        stream.attributeArray(key, [&] {
          for (const json::Value &entry : entries)
            stream.rawValue(toText(entry));
        });
    });
    llvm::outs() << "\n";
    markAllAnalysesPreserved();
  }
};
} // namespace
