//===- Decode.cpp - Continuing sequences from their caches ----------------===//

#include "../Analysis/Causality.h"
#include "../Routing/Candidates.h"
#include "../Routing/RoutedClone.h"
#include "../Routing/Router.h"
#include "../Routing/Unread.h"
#include "CacheRows.h"
#include "DropCache.h"
#include "Positions.h"
#include "mod/Dialect/Mod/Branches.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/Mod/Source.h"
#include "mod/Dialect/NN/Masks.h"

namespace mod {
#define GEN_PASS_DEF_DECODEPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;
using mlir::func::FuncOp;

namespace {
/// A run of an attention's keys, once it comes from a cache.
struct Cached {
  Value key, value;
  /// How many of them each sequence has.
  Value counts;
  SmallVector<Value> masks;
};

class Decoder {
public:
  Decoder(FuncOp model, const Shape &tokens, mlir::Type cacheType);
  void run(bool hasSource);
  /// Has `route` take the new tokens whose outputs are wanted.
  void takeWanted(RouteOp route) const;

private:
  template <typename Rewrite>
  void rewriteAt(Operation *op, Rewrite rewrite);
  RouteOp findRoute(const Dim &size) const;
  /// 0 for cross-attention, and 2 under a window.
  int64_t countCaches(AttentionOp op) const;
  /// The positions of the new tokens that `route` takes, or of all if it is
  /// null.
  Value getPositions(Builder &b, RouteOp route) const;
  Value getCachedPositions(Builder &b, RouteOp route, Value lengths) const;
  SmallVector<Value> readMasks(Builder &b, AttentionOp op, unsigned run) const;
  Cached append(Builder &b, Cached tokens, int64_t window);
  Cached appendWithWindow(Builder &b, AttentionOp op);
  void cache(Builder &b, AttentionOp op);
  void countEarlier(Builder &b, RouteOp route) const;
  void finishOutputs(Builder &b);
  void describeState(bool readsLength);

  FuncOp model;
  Dim batch, length, total = Dim::symbol("mod.total");
  Positions positions;
  SmallVector<RouteOp> routes;
  /// For each router, the route of the tokens that take its unit. The runtime
  /// keeps their positions.
  SmallVector<RouteOp> recorded;
  Value fresh, wanted, places, taken, memory;
  SmallVector<CacheAttr> caches;
};
} // namespace

Decoder::Decoder(FuncOp model, const Shape &tokens, mlir::Type cacheType)
    : model(model), batch(tokens[0]), length(tokens[1]),
      positions(model, batch, length, total), routes(model.getOps<RouteOp>()) {
  for (RouteOp route : routes)
    if (!route.isDerived())
      recorded.push_back(route.getTaker());
  int64_t count = 0;
  for (AttentionOp op : model.getOps<AttentionOp>())
    count += countCaches(op);
  require(count, "the model has only cross-attention, and nothing to cache");
  auto addIndices = [&](StringRef name, ArrayRef<Dim> shape) {
    return addInput(
        model, name,
        getTensorType(shape, mlir::IntegerType::get(model.getContext(), 64)));
  };
  fresh = addIndices("mod.new", {batch, length});
  wanted = addIndices("mod.wanted", Dim::symbol("mod.wanted"));
  places = addIndices("mod.places", {batch, count, 2});
  taken = addIndices("mod.taken", {batch, std::ssize(recorded), total});
  memory = addInput(model, "mod.memory", getTensorType(Dim(0), cacheType));
}

template <typename Rewrite>
void Decoder::rewriteAt(Operation *op, Rewrite rewrite) {
  mlir::OpBuilder builder(op);
  Builder b(builder, op->getLoc());
  try {
    rewrite(b);
  } catch (const Error &error) {
    fail("cannot decode ", describe(op), ": ", error.what());
  }
}

RouteOp Decoder::findRoute(const Dim &size) const {
  const RouteOp *found = llvm::find_if(
      routes, [&](RouteOp route) { return route.getSlots() == size; });
  return found == routes.end() ? RouteOp() : *found;
}

int64_t Decoder::countCaches(AttentionOp op) const {
  Dim keys = getDim(op.getKey(), 1);
  return findRoute(keys - length) ? 2
                                  : int64_t(keys == length || findRoute(keys));
}

Value Decoder::getPositions(Builder &b, RouteOp route) const {
  return route ? GatherOp::create(b.builder, b.loc, fresh, route.getRows())
               : fresh;
}

Value Decoder::getCachedPositions(Builder &b, RouteOp route,
                                  Value lengths) const {
  int64_t number = llvm::find(recorded, route) - recorded.begin();
  Value slot = b.sub(b.iota(total), b.unsqueeze(lengths, 1));
  return b.select(b.less(slot, 0),
                  b.squeeze(b.slice(taken, 1, getOpaque(number), 1), 1),
                  b.takeRows(getPositions(b, route),
                             b.clamp(slot, 0, route.getSlots() - 1)));
}

static void readAlong(Builder &b, llvm::MutableArrayRef<Value> masks,
                      int64_t axis, Value rows) {
  for (Value &mask : masks)
    mask = getDim(mask, axis) == 1 ? mask : takeRowsAlong(b, mask, axis, rows);
}

/// The masks of a run of keys, for the new queries and every position.
SmallVector<Value> Decoder::readMasks(Builder &b, AttentionOp op,
                                      unsigned run) const {
  SmallVector<Value> masks;
  for (Value mask : op.getMasks())
    masks.push_back(positions.getWholeMask(b, mask, run));
  if (countCaches(op))
    checkCausal(masks);
  readAlong(b, masks, 2, getPositions(b, findRoute(getDim(op, 1))));
  return masks;
}

/// Gives the new `tokens` a cache, and returns what attention sees of it: all,
/// or what `window` can reach.
Cached Decoder::append(Builder &b, Cached tokens, int64_t window) {
  RouteOp route = findRoute(getDim(tokens.key, 1));
  AppendOp cache = appendRows(b, joinRows(b, tokens.key, tokens.value), total,
                              memory, places, std::ssize(caches));
  Value all = cache, before = cache.getLengths();
  Dim width = getDim(all, 2);
  caches.push_back(CacheAttr::get(
      model.getContext(), *width.getConstant(),
      route ? llvm::find(recorded, route) - recorded.begin() : -1, window));

  if (route) {
    readAlong(b, tokens.masks, 3, getCachedPositions(b, route, before));
    tokens.counts = b.add(before, route.getCounts());
  } else if (window) {
    // Early in a sequence, its first row stands in for those that it lacks.
    Dim reach = min(window - 1, total);
    Value offsets = b.sub(b.iota(reach + length), reach);
    Value position = b.add(b.slice(fresh, 1, 0, 1), offsets);
    all = b.takeRows(
        all, b.map(Fn::Max, {b.add(b.unsqueeze(before, 1), offsets), 0}));
    readAlong(b, tokens.masks, 3, b.map(Fn::Max, {position, 0}));
    tokens.masks.push_back(b.reshapeAxes(b.less(-1, position), 1, 1, {1, 1}));
  } else {
    // Dense caches have one length, so that they can share a map of tiles.
    tokens.counts = b.add(b.squeeze(b.slice(fresh, 1, 0, 1), 1), length);
  }
  std::tie(tokens.key, tokens.value) =
      splitRows(b, all, tokens.key, tokens.value);
  return tokens;
}

/// Recent tokens and kept ones have a cache each.
Cached Decoder::appendWithWindow(Builder &b, AttentionOp op) {
  RouteOp route = findRoute(getDim(op.getKey(), 1) - length);
  auto getRun = [&](Value x, unsigned run) {
    auto runs = x.getDefiningOp<ConcatOp>();
    require(runs && runs->getNumOperands() == 2 && route.getWindow() &&
                getDim(runs->getOperand(0), 1) == length,
            "its keys are not a window and then a route's");
    return runs->getOperand(run);
  };
  auto appendRun = [&](unsigned run, int64_t window) {
    return append(b,
                  {getRun(op.getKey(), run),
                   getRun(op.getValue(), run),
                   {},
                   readMasks(b, op, run)},
                  window);
  };
  Cached recent = appendRun(0, route.getWindow()), kept = appendRun(1, 0);
  Dim size = getDim(recent.key, 1);
  kept.masks.push_back(b.raiseRank(b.scalar(Dim(1), b.builder.getI1Type()), 4));
  for (auto [first, second] : llvm::zip(recent.masks, kept.masks))
    second = joinMasks(b, first, size, second, total);
  return {b.concat({recent.key, kept.key}, 1),
          b.concat({recent.value, kept.value}, 1), b.add(kept.counts, size),
          kept.masks};
}

/// The cache that `splitSource` has given cross-attention, or null.
static AppendOp findSourceCache(AttentionOp op) {
  Operation *keys = op.getKey().getDefiningOp();
  while (isView(keys))
    keys = keys->getOperand(0).getDefiningOp();
  return llvm::dyn_cast_if_present<AppendOp>(keys);
}

void Decoder::cache(Builder &b, AttentionOp op) {
  require(getDim(op, 0) == batch &&
              (findRoute(getDim(op, 1)) || getDim(op, 1) == length),
          "its queries are not the model's tokens");
  Cached keys;
  if (countCaches(op) == 2) {
    keys = appendWithWindow(b, op);
  } else {
    keys = {op.getKey(), op.getValue(), {}, readMasks(b, op, 0)};
    if (countCaches(op))
      keys = append(b, keys, 0);
    else if (AppendOp source = findSourceCache(op))
      keys.counts = source.getLengths();
    else
      return op.setMasks(keys.masks);
  }
  if (op.getSinks())
    keys.masks.push_back(op.getSinks());
  op.replaceAllUsesWith(
      CachedAttentionOp::create(b.builder, b.loc, op.getType(), op.getQuery(),
                                keys.key, keys.value, keys.counts, keys.masks,
                                op.getScaleAttr(), op.getSoftcapAttr(),
                                op.getClampAttr())
          .getResult());
}

/// The real tokens ahead of the new ones count towards `keep-first`.
void Decoder::countEarlier(Builder &b, RouteOp route) const {
  Value count = b.slice(fresh, 1, 0, 1);
  if (Value real = getUnnestedReal(route)) {
    require(!positions.isActivation(real),
            "its padding is not a function of position");
    real = b.map(Fn::And, {real, b.less(b.iota(total), count)});
    count = b.reduce(Reduction::Sum, b.toI64(real), 1);
  }
  route.getEarlierMutable().assign(b.squeeze(count, 1));
}

void Decoder::takeWanted(RouteOp route) const {
  mlir::OpBuilder builder(route);
  Builder b(builder, route.getLoc());
  Value isWanted = b.less(length - getDim(wanted, 0) - 1, b.iota(length));
  route.getRealMutable().assign(b.broadcast(isWanted, {batch, length}));
}

[[noreturn]] static void refuseOutput(FuncOp model, mlir::OpOperand &output) {
  unsigned number = output.getOperandNumber();
  fail("output '", getOutputName(model, number),
       "' is not batch x sequence x ..., but ",
       toString(getShape(output.get())),
       model.getNumResults() == 1
           ? ""
           : toText("; keep only the outputs that you need, as in mod-opt "
                    "--mod-outputs=names=",
                    getOutputName(model, number == 0)));
}

void Decoder::finishOutputs(Builder &b) {
  for (mlir::OpOperand &output :
       model.front().getTerminator()->getOpOperands()) {
    Value few = pickTokens(b, output.get(), batch, length, wanted);
    if (!few)
      refuseOutput(model, output);
    output.set(few);
  }
  model.setType(b.builder.getFunctionType(
      model.front().getArgumentTypes(),
      model.front().getTerminator()->getOperandTypes()));
  SmallVector<Value> choices;
  for (RouteOp route : recorded)
    choices.append(
        {b.unsqueeze(route.getCounts(), 1), buildPositions(b, route)});
  if (!recorded.empty())
    addOutput(model, "mod.routes", b.concat(choices, 1));
}

void Decoder::describeState(bool readsLength) {
  mlir::Builder builder(model);
  auto routers = llvm::map_to_vector(recorded, [&](RouteOp route) {
    return builder.getAttr<RouterAttr>(route.getDecider().getLabel());
  });
  model->setAttr(decodingAttr, builder.getAttr<DecodingAttr>(
                                   builder.getAttr<DimsAttr>(Shape{total}),
                                   caches, routers, readsLength));
}

void Decoder::run(bool hasSource) {
  auto hasTokens = [&](const Dim &size) {
    return size.uses(length.getSymbol()) || size.uses(total.getSymbol());
  };
  // An attention map would otherwise be refused by a node that it reads.
  for (mlir::OpOperand &output : model.front().getTerminator()->getOpOperands())
    if (llvm::count_if(getShape(output.get()), hasTokens) > 1)
      refuseOutput(model, output);
  SmallVector<Operation *> users;
  for (Operation &op : model.getOps())
    if (!op.getNumResults() || positions.isActivation(op.getResult(0)))
      users.push_back(&op);
  for (AttentionOp op : llvm::to_vector(model.getOps<AttentionOp>()))
    rewriteAt(op, [&](Builder &b) { cache(b, op); });
  for (RouteOp route : routes)
    if (route.getKeepFirst())
      rewriteAt(route, [&](Builder &b) { countEarlier(b, route); });

  // Last first, so that the old masks are seen to be unused.
  for (Operation *op : llvm::reverse(users)) {
    if (mlir::isOpTriviallyDead(op)) {
      op->erase();
      continue;
    }
    rewriteAt(op, [&](Builder &b) {
      require(!mixesTokens(op, hasTokens),
              "it combines tokens, which only attention may do");
      for (mlir::OpOperand &use : op->getOpOperands())
        if (usesSymbol(use.get(), total))
          use.set(positions.read(b, use, fresh));
    });
  }
  mlir::OpBuilder builder(users.back());
  Builder b(builder, model.getLoc());
  finishOutputs(b);
  describeState(positions.readsLength() ||
                (hasSource && readsSourceLength(model)));
}

/// The batch and the sequence, as the first route or attention has them. An
/// encoder's come earlier, but no output has their length.
static Shape findTokens(FuncOp model) {
  auto ops = llvm::filter_to_vector(llvm::make_pointer_range(model.getOps()),
                                    llvm::IsaPred<RouteOp, AttentionOp>);
  require(!ops.empty(), "the model has no self-attention to cache");
  auto *first = llvm::find_if(ops, [&](Operation *op) {
    return model.getNumResults() &&
           llvm::is_contained(getShape(model.getResultTypes()[0]),
                              getDim(op->getOperand(0), 1));
  });
  Shape shape = getShape((first == ops.end() ? ops[0] : *first)->getOperand(0));
  shape.resize(2);
  require(shape[1].getSymbol() && (shape[0] == 1 || shape[0].getSymbol()),
          "decoding needs a batch x sequence of tokens, got ", toString(shape),
          "; export the model with a dynamic sequence length");
  return shape;
}

namespace {
struct Decode final : ModelPass<mod::impl::DecodePassBase<Decode>> {
  using ModelPass::ModelPass;

  void run(FuncOp model) override {
    mlir::Builder builder(model);
    mlir::Type types[] = {builder.getF32Type(), builder.getF16Type(),
                          builder.getBF16Type()};
    size_t type = OptionText(cacheType, "f32").asChoice({"f32", "f16", "bf16"});
    dropCache(model);
    Shape tokens = findTokens(model);
    bool hasSource = splitSource(model, tokens[0], tokens[1], types[type]);
    dropUnhiding(model); // It shows later tokens to padding.
    for (RouteOp route : model.getOps<RouteOp>())
      checkCausal(route);
    simplifySelection(model);

    RouteOp last = skipsUnwanted ? routeLastBlock(model) : RouteOp();
    Decoder decoder(model, tokens, types[type]);
    decoder.run(hasSource);
    if (last)
      decoder.takeWanted(last);
    removeRedundancy(model);
  }
};
} // namespace
