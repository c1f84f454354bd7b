//===- RouteBlock.cpp - Putting a block's units behind routes -------------===//

#include "RouteBlock.h"

#include "../Analysis/Units.h"
#include "Padding.h"
#include "RoutedClone.h"
#include "Router.h"
#include "SplitProjections.h"

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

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
  AttentionOp attention = block.attention;
  llvm::append_range(needed, attention.getMasks());
  if (keys == Keys::All || (keys == Keys::Router && window))
    needed.append({attention.getKey(), attention.getValue()});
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
                                  Capacity capacity, const BlockRouting &wanted,
                                  const RoutingSettings &settings) {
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
  Value gates = settings.router == Router::None
                    ? Value()
                    : buildGates(b, route, settings.gate);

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
  Value y = ScatterAddOp::create(builder, b.loc, updates, base, route.getRows(),
                                 gates);
  Value output = unit.output;
  output.replaceAllUsesWith(fromRows(b, y, output, layouts.get(output)));
  return routes;
}

void mod::routeBlock(mlir::func::FuncOp model, TransformerBlock block,
                     int64_t number, const BlockRouting &wanted,
                     const RoutingSettings &settings) {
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

void mod::rewriteApart(mlir::func::FuncOp model,
                       llvm::MutableArrayRef<TransformerBlock> blocks,
                       function_ref<void()> rewrite) {
  SmallVector<mlir::UnrealizedConversionCastOp> pins;
  for (TransformerBlock &block : blocks) {
    mlir::OpBuilder builder(block.input.getContext());
    builder.setInsertionPointAfterValue(block.input);
    auto pin = mlir::UnrealizedConversionCastOp::create(
        builder, block.input.getLoc(), block.input.getType(), block.input);
    block.input.replaceAllUsesExcept(pin.getResult(0), pin);
    block.input = pins.emplace_back(pin).getResult(0);
  }
  rewrite();
  for (mlir::UnrealizedConversionCastOp pin : pins)
    pin.replaceAllUsesWith(pin.getInputs());
  removeRedundancy(model);
}
