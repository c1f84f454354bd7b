//===- Convert.cpp - Routing a transformer's blocks -----------------------===//

#include "RoutedClone.h"
#include "Router.h"
#include "SplitProjections.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/NN/Model.h"

namespace mod {
#define GEN_PASS_DEF_CONVERTPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;

namespace {
struct Settings {
  Selection select;
  int64_t keepFirst;
  Gate gate;
  Keys keys;
  Router router;
  int64_t seed;
};
} // namespace

/// The ops of a block that still run on every token.
static OpSet getDenseOps(const TransformerBlock &block, const OpSet &ops,
                         Keys keys) {
  for (Operation *op : ops)
    require(!llvm::isa<AttentionOp>(op) || op == block.attention ||
                keys == Keys::Routed ||
                !ops.contains(op->getOperand(1).getDefiningOp()),
            describe(op), " needs the keys of skipped tokens; use keys=routed");
  OpSet dense;
  if (keys == Keys::All)
    dense = getAncestors(block.attention->getOperands().slice(1, 2));
  return dense;
}

/// Throws if something outside the block reads a value that routing leaves
/// uncomputed for skipped tokens, as the cache outputs of a decoder do.
static void checkEscapes(const TransformerBlock &block, const OpSet &ops,
                         const OpSet &dense) {
  OpSet ahead = getAncestors(block.attention->getOperands());
  for (Operation *op : ops) {
    if (dense.contains(op) || op == block.output.getDefiningOp())
      continue;
    for (Operation *user : op->getUsers())
      require(ops.contains(user), "the result of ", describe(op),
              " is used outside it",
              dense.empty() && ahead.contains(op) ? "; use keys=all" : "");
  }
}

static void route(const TransformerBlock &block, int64_t number,
                  Capacity capacity, const Settings &settings) {
  OpSet ops = block.getOps();
  OpSet dense = getDenseOps(block, ops, settings.keys);
  TokenLayouts layouts(block, ops);
  const TokenLayout &layout = layouts.get(block.input);
  require(block.output.getType() == block.input.getType() &&
              layouts.get(block.output) == layout,
          "its output is not laid out as its input is");
  checkEscapes(block, ops, dense);

  mlir::OpBuilder builder(block.output.getDefiningOp());
  Builder b(builder, mlir::NameLoc::get(
                         builder.getStringAttr(toText(routerPrefix, number))));
  // A static batch of 1 leaves its own axis among each token's.
  auto toRows = [&](Value tokens) {
    return b.reshapeAxes(tokens, 2, getRank(tokens), getDim(tokens, -1));
  };
  Value x = toRows(toTokenMajor(b, block.input, getShape(block.input), layout));
  Value scores = buildScores(b, x, settings.router, number, settings.seed);
  Value real = buildRealTokens(b, block.attention, layout.batch.size);
  RouteOp route = createRoute(builder, b.loc, settings.select, scores, real,
                              capacity, settings.keepFirst, number);
  Value gates = buildGates(b, route, settings.gate);

  RoutedClone clone(builder, layouts, route, settings.keys, dense);
  Value before = clone.get(block.input);
  Value updates = toRows(b.sub(clone.get(block.output), before));
  Value y = ScatterAddOp::create(builder, b.loc, x.getType(), updates, x,
                                 route.getRows(), gates);
  if (layout.token.axis < layout.batch.axis)
    y = b.swapAxes(y, 0, 1);
  Value output = block.output;
  output.replaceAllUsesWith(b.reshape(y, getShape(output)));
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

namespace {
struct Convert final : ModelPass<mod::impl::ConvertPassBase<Convert>> {
  using ModelPass::ModelPass;

  void run(mlir::func::FuncOp model) override {
    bool paper =
        preset.hasValue() && OptionText(preset).asChoice({"paper"}) == 0;
    OptionText(unit, "block").asChoice({"block"});
    Settings settings{OptionText(select, "topk").asSelection(),
                      OptionText(keepFirst, paper ? "0" : "1").asInteger(0),
                      OptionText(gate, paper ? "raw" : "one").asGate(),
                      Keys(OptionText(keys, paper ? "routed" : "all")
                               .asChoice({"routed", "all"})),
                      Router(OptionText(router, paper ? "linear" : "normed")
                                 .asChoice({"linear", "normed", "random"})),
                      OptionText(seed, "0").asInteger(0)};

    removeRedundancy(model);
    SmallVector<TransformerBlock> found = findBlocks(model);
    SmallVector<int64_t> listed =
        OptionText(blocks, "odd")
            .asBlocks(llvm::to_vector(llvm::seq<int64_t>(found.size())));
    SmallVector<Capacity> capacities =
        OptionText(capacity, paper ? "0.125" : "0.5")
            .asCapacities(listed.size());

    auto pins = pinInputs(found);
    // Last first, since routing a block replaces its output.
    for (int64_t number : llvm::reverse(llvm::seq<int64_t>(found.size()))) {
      int64_t *entry = llvm::find(listed, number);
      if (entry == listed.end())
        continue;
      try {
        require(!found[number].getRoute(),
                "it is routed already; use --mod-set");
        if (settings.keys == Keys::All) {
          splitProjections(found[number]);
          removeDeadOps(model);
        }
        route(found[number], number, capacities[entry - listed.begin()],
              settings);
      } catch (const Error &error) {
        fail("cannot route block ", number, ": ", error.what());
      }
      removeDeadOps(model);
    }
    for (mlir::UnrealizedConversionCastOp pin : pins)
      pin.replaceAllUsesWith(pin.getInputs());
    removeRedundancy(model);
    if (settings.router != Router::Random)
      mlir::emitRemark(getOperation().getLoc())
          << "routed " << listed.size() << " of " << found.size()
          << " blocks; the new routers are untrained, so train them or load "
             "trained ones with --mod-load-weights";
  }
};
} // namespace
