//===- AddExperts.cpp - Turning dense MLPs into mixtures of experts -------===//

#include "../Analysis/Units.h"
#include "../Routing/PaddingReads.h"
#include "../Routing/RoutedClone.h"
#include "../Routing/Router.h"
#include "mod/Dialect/Mod/Branches.h"
#include "mod/Dialect/Mod/Parameters.h"
#include "mod/Dialect/Mod/Passes.h"

namespace mod {
#define GEN_PASS_DEF_ADDEXPERTSPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

namespace {
/// `sum` = `stream` + `output`, which products make of `input`. A norm ahead of
/// those is not part of it.
struct Mlp {
  Value input, output, stream, sum;
};

struct Settings {
  int64_t experts;
  bool hasNoOp;
  Selection select;
  int64_t seed;
};
} // namespace

static Mlp findMlp(TransformerBlock &block) {
  Unit unit = findUnits(block, RoutedUnit::Mlp)[0];
  SmallVector<Value> cuts = findCuts(unit.input, unit.output);
  const Value *first = llvm::find_if(
      cuts, [&](Value cut) { return hasProduct(unit.input, cut); });
  MapOp sum = first == cuts.end() ? MapOp() : getMap(*first, Fn::Add);
  require(sum && llvm::all_equal({sum.getInputs()[0].getType(),
                                  sum.getInputs()[1].getType()}),
          "it does not add its MLP to the stream");
  bool isStreamLast = hasProduct(unit.base, sum.getInputs()[0]);
  Mlp mlp{unit.input, sum.getInputs()[!isStreamLast],
          sum.getInputs()[isStreamLast], sum};
  for (Value cut : findCuts(unit.input, mlp.output))
    if (!hasProduct(unit.input, cut))
      mlp.input = cut;
  return mlp;
}

/// Computes `value` again from `copies`, with parameters of its own, whose
/// names begin with `prefix`.
static Value copy(mlir::OpBuilder &builder, Value value, StringRef prefix,
                  ArrayRef<WeightOp> parameters, mlir::IRMapping &copies) {
  Operation *op = value.getDefiningOp();
  if (!op || copies.contains(value))
    return copies.lookupOrDefault(value);
  for (Value operand : op->getOperands())
    copy(builder, operand, prefix, parameters, copies);
  auto weight = llvm::dyn_cast<WeightOp>(builder.clone(*op, copies));
  if (weight && llvm::is_contained(parameters, op)) {
    NamedTensors &weights = getWeights(builder.getContext());
    auto data = weights.find(weight.getName().str());
    weight.setName(toText(prefix, weight.getName()));
    if (data != weights.end())
      weights.insert_or_assign(weight.getName().str(), data->second);
  }
  return copies.lookup(value);
}

static void addExperts(mlir::func::FuncOp model, TransformerBlock block,
                       int64_t number, const PaddingReads &reads,
                       Capacity capacity, const Settings &settings) {
  require(block.getRoutes().empty(),
          "it is routed already; add experts before --mod-convert");
  require(llvm::none_of(block.getOps(), llvm::IsaPred<RouteOp, ArgSortOp>),
          "it has experts already");
  Mlp mlp = findMlp(block);
  mlir::OpBuilder builder(mlp.sum.getDefiningOp());
  SmallVector<WeightOp> parameters = parametersOf(model);
  SmallVector<Value> outputs;
  for (int64_t expert : llvm::seq(settings.experts)) {
    mlir::IRMapping copies;
    copies.map(mlp.input, mlp.input);
    outputs.push_back(copy(builder, mlp.output,
                           toText("mod.expert.", number, ".", expert, "."),
                           parameters, copies));
  }
  outputs.push_back(mlp.sum);
  TokenLayouts layouts =
      orFail(TokenLayouts::find(block, getOpsBetween(block.input, outputs)));
  outputs.pop_back();
  for (Value value : {mlp.input, mlp.sum})
    require(holdsRows(value, layouts.get(value), getDim(block.input, -1)),
            "its MLP is not laid out as its input is");

  RouterId id{toText(number, ".experts"), number, RoutedUnit::Expert,
              settings.seed};
  Builder b(builder, mlir::NameLoc::get(builder.getStringAttr(id.getName())));
  Value x = toRows(b, mlp.input, layouts.get(mlp.input));
  Value y = toRows(b, mlp.stream, layouts.get(mlp.sum));
  Value scores =
      buildExpertScores(b, x, settings.experts, settings.hasNoOp, id);
  Value real = buildNeededTokens(b, block.attention, getDim(x, 0), reads);
  OpSet dense = getAncestors(mlp.input);
  for (auto [expert, output] : llvm::enumerate(outputs)) {
    RouteOp route =
        createRoute(builder, b.loc, Selection::TopK,
                    b.squeeze(b.slice(scores, 2, int64_t(expert), 1), 2), real,
                    capacity, /*keepFirst=*/0, number);
    route.setUnit(RoutedUnit::Expert);
    route.setExpert(int64_t(expert));
    setSelection(route, settings.select, settings.seed);
    Value gates = buildGates(b, route, Gate::Sigmoid);
    Value updates =
        toRows(b, RoutedClone(builder, layouts, route, dense).get(output));
    y = ScatterAddOp::create(builder, b.loc, updates, y, route.getRows(),
                             gates);
  }
  mlp.sum.replaceAllUsesWith(fromRows(b, y, mlp.sum, layouts.get(mlp.sum)));
}

namespace {
struct AddExperts final
    : BranchPass<mod::impl::AddExpertsPassBase<AddExperts>> {
  using BranchPass::BranchPass;

  void runOnBranch(mlir::func::FuncOp model) override {
    constexpr int64_t mostExperts = 256;
    bool hasNoOp = OptionText(noOp, "0").asChoice({"0", "1"});
    Settings settings{OptionText(experts, "8").asInteger(hasNoOp ? 1 : 2),
                      hasNoOp, OptionText(select, "topk").asSelection(),
                      OptionText(seed, "0").asInteger(0)};
    require(settings.experts <= mostExperts,
            "option 'experts': expected at most ", mostExperts, ", got ",
            settings.experts);
    removeRedundancy(model);
    auto numbers =
        llvm::to_vector(llvm::seq<int64_t>(findBlocks(model).size()));
    numbers = OptionText(blocks, "all").asBlocks(numbers);
    std::string equalShare = toText("1/", settings.experts);
    SmallVector<Capacity> capacities =
        OptionText(capacity, equalShare)
            .asCapacities(SmallVector<size_t>(numbers.size(), 1));

    for (auto [number, share] : llvm::zip(numbers, capacities)) {
      try {
        TransformerBlock block = findBlocks(model)[number];
        PaddingReads reads =
            findPaddingReads(block, [](size_t) { return true; }).front();
        addExperts(model, block, number, reads, share, settings);
      } catch (const Error &error) {
        fail("cannot give block ", number, " experts: ", error.what());
      }
      removeRedundancy(model);
    }
  }
};
} // namespace
