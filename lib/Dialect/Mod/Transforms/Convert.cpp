//===- Convert.cpp - Routing a transformer's blocks -----------------------===//

#include "RoutedClone.h"
#include "Router.h"
#include "SplitProjections.h"
#include "Units.h"
#include "mod/Dialect/Mod/Cache.h"
#include "mod/Dialect/Mod/Passes.h"

namespace mod {
#define GEN_PASS_DEF_CONVERTPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

namespace {
/// What to route in one block.
struct Wanted {
  SmallVector<RoutedUnit, 2> kinds;
  SmallVector<Capacity, 2> capacities;
  Keys keys;
  Capacity keyCapacity;
};

struct Settings {
  Selection select;
  int64_t keepFirst, keepLast;
  Gate gate;
  Router router;
  int64_t seed, window, blockCount;
  std::map<int64_t, Wanted> blocks;
};
} // namespace

/// The ops up to a unit's output that still run on every token.
static OpSet getDenseOps(const TransformerBlock &block, const Unit &unit,
                         const OpSet &ops, Keys keys, int64_t window) {
  SmallVector<Value> needed = {unit.base};
  if (unit.kind == RoutedUnit::Mlp)
    return getAncestors(needed);
  for (Operation *op : ops)
    require(!llvm::isa<AttentionOp>(op) || op == block.attention ||
                keys == Keys::Routed ||
                !ops.contains(op->getOperand(1).getDefiningOp()),
            describe(op), " needs the keys of skipped tokens; use keys=routed");
  if (keys == Keys::All || (keys == Keys::Router && window))
    llvm::append_range(needed, block.attention->getOperands().slice(1, 2));
  // Queries and keys with a router each still share their norm.
  for (Value cut : findCuts(unit.input, block.attention->getOperands()))
    if (keys == Keys::Router && !hasProduct(unit.input, cut))
      needed.push_back(cut);
  // An MLP beside the attention can share its norm.
  for (Operation *op : block.getOps())
    for (Value operand : op->getOperands())
      if (!ops.contains(op) && operand != unit.output &&
          ops.contains(operand.getDefiningOp()))
        needed.push_back(operand);
  return getAncestors(needed);
}

/// Throws if something outside the unit reads a value that routing leaves
/// uncomputed for skipped tokens.
static void checkEscapes(const TransformerBlock &block, const Unit &unit,
                         const OpSet &ops, const OpSet &dense, Keys keys) {
  OpSet ahead = getAncestors(block.attention->getOperands());
  for (Operation *op : ops) {
    if (dense.contains(op) || op == unit.output.getDefiningOp())
      continue;
    for (Operation *user : op->getUsers())
      require(ops.contains(user), "the result of ", describe(op),
              " is used outside it",
              keys != Keys::All && ahead.contains(op) ? "; use keys=all" : "");
  }
}

/// Returns the unit's route, and then that of its keys if they have their own.
static SmallVector<RouteOp> route(const TransformerBlock &block,
                                  const Unit &unit, const RouterId &id,
                                  Capacity capacity, const Wanted &wanted,
                                  const Settings &settings) {
  Keys keys = unit.kind == RoutedUnit::Mlp ? Keys::All : wanted.keys;
  OpSet ops = getOpsBetween(block.input, unit.output);
  OpSet dense = getDenseOps(block, unit, ops, keys, settings.window);
  TokenLayouts layouts(block, ops);
  for (Value value : {unit.base, unit.output})
    require(holdsRows(value, layouts.get(value), getDim(block.input, -1)),
            "its output is not laid out as its input is");
  checkEscapes(block, unit, ops, dense, keys);

  mlir::OpBuilder builder(unit.output.getDefiningOp());
  Builder b(builder, mlir::NameLoc::get(builder.getStringAttr(
                         toText(routerPrefix, id.label))));
  mlir::Type element = getElement(unit.output);
  Value x = toRows(b, unit.input, layouts.get(unit.input));
  Value base = b.cast(unit.base == unit.input
                          ? x
                          : toRows(b, unit.base, layouts.get(unit.base)),
                      element);
  SmallVector<RouteOp> routes;
  auto addRouter = [&](const RouterId &own, Capacity share) {
    Value scores = buildScores(b, x, settings.router, own);
    Value real = buildRealTokens(b, block.attention, getDim(x, 0));
    Value earlier = buildEarlierTokens(b, block.attention, getDim(x, 0));
    RouteOp route = createRoute(builder, b.loc, Selection::TopK, scores, real,
                                share, settings.keepFirst, id.block);
    route.setUnit(own.unit);
    if (earlier)
      route.getEarlierMutable().assign(earlier);
    return routes.emplace_back(route);
  };
  RouteOp route = addRouter(id, capacity);
  route.setKeepLast(settings.keepLast);
  Value gates = buildGates(b, route, settings.gate);

  KeyRouting kept{keys == Keys::Routed ? route : RouteOp()};
  if (keys == Keys::Router) {
    kept.route = addRouter(
        {toText(id.block, ".keys"), id.block, RoutedUnit::Keys, id.seed},
        wanted.keyCapacity);
    kept.route.setWindow(settings.window);
    if (!settings.window) // Or else an early query could see no key.
      kept.route.setKeepFirst(std::max<int64_t>(settings.keepFirst, 1));
    kept.gates = buildGates(b, kept.route, settings.gate);
  }

  RoutedClone clone(builder, layouts, route, dense, kept);
  Value before = b.cast(toRows(b, clone.get(unit.base)), element);
  Value updates = b.sub(toRows(b, clone.get(unit.output)), before);
  Value y = ScatterAddOp::create(builder, b.loc, base.getType(), updates, base,
                                 route.getRows(), gates);
  Value output = unit.output;
  output.replaceAllUsesWith(fromRows(b, y, output, layouts.get(output)));
  return routes;
}

static void routeBlock(mlir::func::FuncOp model, TransformerBlock block,
                       int64_t number, const Wanted &wanted,
                       const Settings &settings) {
  require(block.getRoutes().empty(), "it is routed already; use --mod-set");
  if (wanted.keys != Keys::Routed && wanted.kinds[0] != RoutedUnit::Mlp)
    splitProjections(block);
  SmallVector<Unit> units = findUnits(block, wanted.kinds, "; use unit=block");
  SmallVector<RouteOp> routes;
  // Last first, since routing a unit replaces its output.
  for (auto [unit, capacity] :
       llvm::reverse(llvm::zip(units, wanted.capacities))) {
    removeDeadOps(model);
    std::string label =
        units.size() == 1 ? toText(number)
                          : toText(number, ".", stringifyRoutedUnit(unit.kind));
    SmallVector<RouteOp> own =
        route(block, unit, {label, number, unit.kind, settings.seed}, capacity,
              wanted, settings);
    routes.append(own);
    if (unit.output == block.output)
      block.output = own[0].getScatter();
  }
  for (RouteOp route : routes)
    setSelection(route, settings.select, settings.seed);
  removeDeadOps(model);
}

/// Passes each block's input through an identity, so that no fold reaches from
/// one block into the one before.
static SmallVector<mlir::UnrealizedConversionCastOp>
pinInputs(llvm::MutableArrayRef<TransformerBlock> blocks) {
  SmallVector<mlir::UnrealizedConversionCastOp> pins;
  for (TransformerBlock &block : blocks) {
    mlir::OpBuilder builder(block.input.getContext());
    builder.setInsertionPointAfterValue(block.input);
    auto pin = mlir::UnrealizedConversionCastOp::create(
        builder, block.input.getLoc(), block.input.getType(), block.input);
    block.input.replaceAllUsesExcept(pin.getResult(0), pin);
    block.input = pins.emplace_back(pin).getResult(0);
  }
  return pins;
}

static void routeBlocks(mlir::func::FuncOp model, const Settings &settings) {
  removeRedundancy(model);
  SmallVector<TransformerBlock> found = findBlocks(model);
  require(int64_t(found.size()) == settings.blockCount,
          "the two graphs of the merged decoder have ", settings.blockCount,
          " and ", found.size(), " blocks");
  auto pins = pinInputs(found);
  // Last first, since routing a block replaces its output.
  for (const auto &[number, units] : llvm::reverse(settings.blocks)) {
    try {
      routeBlock(model, found[number], number, units, settings);
    } catch (const Error &error) {
      fail("cannot route block ", number, ": ", error.what());
    }
  }
  for (mlir::UnrealizedConversionCastOp pin : pins)
    pin.replaceAllUsesWith(pin.getInputs());
  removeRedundancy(model);
}

namespace {
struct Convert final : ModelPass<mod::impl::ConvertPassBase<Convert>> {
  using ModelPass::ModelPass;

  Settings readOptions(mlir::func::FuncOp model) const {
    bool paper =
        preset.hasValue() && OptionText(preset).asChoice({"paper"}) == 0;
    Settings settings{OptionText(select, "topk").asSelection(),
                      OptionText(keepFirst, paper ? "0" : "1").asInteger(0),
                      OptionText(keepLast, "0").asInteger(0),
                      OptionText(gate, paper ? "raw" : "one").asGate(),
                      Router(OptionText(router, paper ? "linear" : "normed")
                                 .asChoice({"linear", "normed", "random"})),
                      OptionText(seed, "0").asInteger(0),
                      OptionText(window, "0").asInteger(0),
                      int64_t(findBlocks(model).size())};
    SmallVector<int64_t> listed =
        OptionText(blocks, "odd")
            .asBlocks(llvm::to_vector(llvm::seq(settings.blockCount)));
    auto units = OptionText(unit, "block").asUnits(listed.size());
    SmallVector<Capacity> capacities =
        OptionText(capacity, paper ? "0.125" : "0.5")
            .asCapacities(llvm::map_to_vector(
                units, [](const auto &kinds) { return kinds.size(); }));
    SmallVector<size_t> keyChoices =
        OptionText(keys, paper ? "routed" : "all")
            .asChoices({"routed", "all", "router"}, listed.size());
    SmallVector<Capacity> keyCapacities =
        OptionText(keyCapacity, "0.5")
            .asCapacities(SmallVector<size_t>(listed.size(), 1));
    for (const auto *option : {&keyCapacity, &window})
      require(!option->hasValue() ||
                  llvm::is_contained(keyChoices, size_t(Keys::Router)),
              "option '", option->getArgStr(), "' needs keys=router");
    const Capacity *next = capacities.begin();
    for (auto [number, kinds, choice, share] :
         llvm::zip(listed, units, keyChoices, keyCapacities)) {
      settings.blocks[number] = {
          kinds, {next, next + kinds.size()}, Keys(choice), share};
      next += kinds.size();
    }
    return settings;
  }

  void run(mlir::func::FuncOp model) override {
    removeRedundancy(model);
    Settings settings = readOptions(model);
    bool skipsKeys = llvm::any_of(settings.blocks, [](const auto &block) {
      return block.second.keys != Keys::All &&
             block.second.kinds[0] != RoutedUnit::Mlp;
    });
    if (skipsKeys && dropCache(model))
      mlir::emitWarning(getOperation().getLoc())
          << "dropped the inputs and outputs of the cache, which under "
             "keys=routed has no entry for a skipped token; generate with "
             "mod-compile --decode, or keep them with keys=all";
    for (mlir::func::FuncOp branch : getBranches(model))
      routeBlocks(branch, settings);
    if (settings.router != Router::Random)
      mlir::emitRemark(getOperation().getLoc())
          << "routed " << settings.blocks.size() << " of "
          << settings.blockCount
          << " blocks; the new routers are untrained, so train them or load "
             "trained ones with --mod-load-weights";
  }
};
} // namespace
