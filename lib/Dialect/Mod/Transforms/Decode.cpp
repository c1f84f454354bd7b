//===- Decode.cpp - Continuing sequences from their caches ----------------===//

#include "Options.h"
#include "Positions.h"
#include "mod/Dialect/Mod/Cache.h"
#include "mod/Dialect/Mod/Passes.h"

namespace mod {
#define GEN_PASS_DEF_DECODEPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;
using mlir::func::FuncOp;

//===----------------------------------------------------------------------===//
// What cannot be decoded
//===----------------------------------------------------------------------===//

static void checkRoute(RouteOp route) {
  require(route.getSelect() != Selection::TopK, "router ", route.getLabel(),
          " selects by top-k, which looks at later tokens; use "
          "--mod-set=select=threshold or select=predictor");
  require(route.getKeepLast() == 0, "router ", route.getLabel(),
          " keeps the last tokens, which are not known yet; use "
          "--mod-set=keep-last=0");
}

/// Whether `op`, which is no attention, combines the tokens of an activation.
static bool mixesTokens(Operation *op, function_ref<bool(Dim)> hasTokens) {
  if (auto axis = op->getAttrOfType<mlir::IntegerAttr>("axis"))
    return hasTokens(getDim(op->getOperand(0), axis.getInt()));
  if (llvm::isa<MatMulOp, NormOp>(op))
    return hasTokens(getDim(op->getOperand(0), -1));
  return llvm::isa<ConvOp, PutOp>(op) &&
         hasTokens(product(getShape(op->getOperand(0))));
}

namespace {
struct FewTokens final : Probe {
  Dim bind(const Dim &size) const override {
    return size.substitute([](const Atom *) { return Dim(4); });
  }
  std::optional<Scalar> guess(Operation *, ArrayRef<Dim>) const override {
    return std::nullopt;
  }
};
} // namespace

/// Whether `mask` is known to hide a key, even if only one of its terms is.
static bool hides(Value mask, ArrayRef<Dim> outer) {
  Index index = getBroadcastIndex(mask, outer);
  FewTokens probe;
  if (std::optional<Scalar> known = evaluate(mask, index, &probe))
    return isFloat(mask) ? std::get<double>(*known) <= hidingAddend
                         : std::get<Dim>(*known) == 0;
  Operation *op = mask.getDefiningOp();
  if (isView(op))
    return hides(op->getOperand(0), getSourceIndex(op, index));
  return (getMap(mask, Fn::And) || getMap(mask, Fn::Add)) &&
         llvm::any_of(op->getOperands(),
                      [&](Value term) { return hides(term, index); });
}

static void checkCausal(ArrayRef<Value> masks) {
  for (auto [query, key] : {std::pair(0, 1), {2, 3}})
    require(
        llvm::any_of(
            masks, [&](Value mask) { return hides(mask, {0, 0, query, key}); }),
        "it lets a token see later ones, so the model is not causal; "
        "compile it without --decode");
}

//===----------------------------------------------------------------------===//
// The rewrite
//===----------------------------------------------------------------------===//

namespace {
class Decoder {
public:
  Decoder(FuncOp model, const Shape &tokens, mlir::Type cacheType);
  void run();

private:
  template <typename Rewrite>
  void rewriteAt(Operation *op, Rewrite rewrite);
  RouteOp findRoute(const Dim &size) const;
  bool isSelfAttention(AttentionOp op) const;
  /// The positions of the new tokens that `route` takes, or of all if it is
  /// null.
  Value getPositions(Builder &b, RouteOp route) const;
  Value getCachedPositions(Builder &b, RouteOp route, Value lengths) const;
  void cache(Builder &b, AttentionOp op);
  void countEarlier(Builder &b, RouteOp route) const;
  Value keepWanted(Builder &b, Value value) const;
  void finishOutputs(Builder &b);

  FuncOp model;
  Dim batch, length, total = Dim::symbol("mod.total");
  Positions positions;
  SmallVector<RouteOp> routes;
  Value fresh, wanted, places, taken, memory;
  SmallVector<int64_t> caches;
};
} // namespace

Decoder::Decoder(FuncOp model, const Shape &tokens, mlir::Type cacheType)
    : model(model), batch(tokens[0]), length(tokens[1]),
      positions(model, batch, length, total), routes(model.getOps<RouteOp>()) {
  int64_t count =
      llvm::count_if(model.getOps<AttentionOp>(),
                     [&](AttentionOp op) { return isSelfAttention(op); });
  require(count, "the model has only cross-attention, and nothing to cache");
  auto addIndices = [&](StringRef name, ArrayRef<Dim> shape) {
    return addInput(
        model, name,
        getTensorType(shape, mlir::IntegerType::get(model.getContext(), 64)));
  };
  fresh = addIndices("mod.new", {batch, length});
  wanted = addIndices("mod.wanted", Dim::symbol("mod.wanted"));
  places = addIndices("mod.places", {batch, count, 2});
  taken = addIndices("mod.taken", {batch, std::ssize(routes), total});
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

bool Decoder::isSelfAttention(AttentionOp op) const {
  Dim keys = getDim(op.getKey(), 1);
  return keys == length || findRoute(keys);
}

Value Decoder::getPositions(Builder &b, RouteOp route) const {
  return route ? GatherOp::create(b.builder, b.loc, fresh, route.getRows())
               : fresh;
}

Value Decoder::getCachedPositions(Builder &b, RouteOp route,
                                  Value lengths) const {
  int64_t number = llvm::find(routes, route) - routes.begin();
  Value slot = b.sub(b.iota(total), b.unsqueeze(lengths, 1));
  return b.select(b.less(slot, 0),
                  b.squeeze(b.slice(taken, 1, getOpaque(number), 1), 1),
                  b.takeRows(getPositions(b, route),
                             b.clamp(slot, 0, route.getSlots() - 1)));
}

void Decoder::cache(Builder &b, AttentionOp op) {
  RouteOp queries = findRoute(getDim(op, 1));
  RouteOp keys = findRoute(getDim(op.getKey(), 1));
  require(getDim(op, 0) == batch && (queries || getDim(op, 1) == length),
          "its queries are not the model's tokens");
  auto masks = llvm::map_to_vector(op.getMasks(), [&](Value mask) {
    return positions.getWholeMask(b, mask);
  });
  auto readAlong = [&](int64_t axis, Value rows) {
    for (Value &mask : masks)
      mask =
          getDim(mask, axis) == 1 ? mask : takeRowsAlong(b, mask, axis, rows);
  };
  if (isSelfAttention(op))
    checkCausal(masks);
  readAlong(2, getPositions(b, queries));
  if (!isSelfAttention(op))
    return op.getMasksMutable().assign(masks);

  // A row of the cache is a token's keys and then its values.
  Value place = b.slice(places, 1, getOpaque(std::ssize(caches) / 2), 1);
  Value bases = b.reshape(b.slice(place, 2, 0, 1), batch);
  Value before = b.reshape(b.slice(place, 2, 1, 1), batch);
  auto parts = llvm::map_to_vector(op.getOperands().slice(1, 2), [&](Value x) {
    return b.reshapeAxes(x, 2, 4, getDim(x, 2) * getDim(x, 3));
  });
  Value rows = b.concat(parts, 2);
  Dim width = getDim(rows, 2), split = getDim(parts[0], 2);
  Value all = AppendOp::create(
      b.builder, b.loc, getTensorType({batch, total, width}, getElement(rows)),
      rows, memory, bases, before);
  auto view = [&](Value x, const Dim &start, const Dim &size) {
    return b.reshape(b.slice(all, 2, start, size),
                     withAxis(getShape(x), 1, total));
  };
  caches.append({*width.getConstant(),
                 keys ? llvm::find(routes, keys) - routes.begin() : -1});

  if (keys)
    readAlong(3, getCachedPositions(b, keys, before));
  // Dense caches have one length, so that they can share a map of tiles.
  Value after = keys ? b.add(before, keys.getCounts())
                     : b.add(b.squeeze(b.slice(fresh, 1, 0, 1), 1), length);
  Value key = view(op.getKey(), 0, split);
  op.replaceAllUsesWith(CachedAttentionOp::create(
                            b.builder, b.loc, op.getType(), op.getQuery(), key,
                            view(op.getValue(), split, width - split), after,
                            masks, op.getScaleAttr(), op.getSoftcapAttr())
                            .getResult());
}

/// The real tokens ahead of the new ones count towards `keep-first`.
void Decoder::countEarlier(Builder &b, RouteOp route) const {
  Value count = b.slice(fresh, 1, 0, 1);
  if (Value real = route.getReal()) {
    require(!positions.isActivation(real),
            "its padding is not a function of position");
    real = b.map(Fn::And, {real, b.less(b.iota(total), count)});
    count = b.reduce(Reduction::Sum, b.toI64(real), 1);
  }
  route.getEarlierMutable().assign(b.squeeze(count, 1));
}

/// `value` for the wanted tokens only, chosen as early as a chain of ops
/// allows. Null if it has no axis to choose along.
Value Decoder::keepWanted(Builder &b, Value value) const {
  Operation *op = value.getDefiningOp();
  auto hasTokens = [&](Value x) { return usesSymbol(x, length); };
  if (llvm::isa_and_present<MapOp, MatMulOp, NormOp, ReshapeOp>(op) &&
      op->hasOneUse() && llvm::count_if(op->getOperands(), hasTokens) == 1) {
    Value input = *llvm::find_if(op->getOperands(), hasTokens);
    if (Value few = keepWanted(b, input)) {
      mlir::IRMapping operands;
      operands.map(input, few);
      Value result = b.builder.clone(*op, operands)->getResult(0);
      replaceSymbol(result, length, getDim(wanted, 0));
      return result;
    }
  }
  Shape shape = getShape(value);
  bool isByToken =
      shape.size() > 1 && shape[0] == batch && shape[1] == length &&
      !product(ArrayRef(shape).drop_front(2)).uses(length.getSymbol());
  return isByToken ? b.take(value, wanted, 1) : Value();
}

void Decoder::finishOutputs(Builder &b) {
  for (mlir::OpOperand &output :
       model.front().getTerminator()->getOpOperands()) {
    Value few = keepWanted(b, output.get());
    require(bool(few), "output '",
            getOutputName(model, output.getOperandNumber()),
            "' is not batch x sequence x ..., but ",
            toString(getShape(output.get())));
    output.set(few);
  }
  model.setType(b.builder.getFunctionType(
      model.front().getArgumentTypes(),
      model.front().getTerminator()->getOperandTypes()));
  SmallVector<Value> choices;
  SmallVector<mlir::Attribute> labels;
  for (RouteOp route : routes) {
    choices.append({b.unsqueeze(route.getCounts(), 1), route.getRows()});
    labels.push_back(b.builder.getStringAttr(route.getLabel()));
  }
  if (!routes.empty())
    addOutput(model, "mod.routes", b.concat(choices, 1));
  model->setAttr(routersAttr, b.builder.getArrayAttr(labels));
  model->setAttr(cachesAttr, b.builder.getDenseI64ArrayAttr(caches));
}

void Decoder::run() {
  auto hasTokens = [&](const Dim &size) {
    return size.uses(length.getSymbol()) || size.uses(total.getSymbol());
  };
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
}

/// The batch and the sequence, as the first route or attention has them.
static Shape findTokens(FuncOp model) {
  auto first =
      llvm::find_if(model.getOps(), llvm::IsaPred<RouteOp, AttentionOp>);
  require(first != model.getOps().end(),
          "the model has no self-attention to cache");
  Shape shape = getShape(first->getOperand(0));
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
    removeRedundancy(model);
    for (RouteOp route : model.getOps<RouteOp>())
      checkRoute(route);
    resolvePredictors(model);

    Decoder(model, findTokens(model), types[type]).run();
    removeRedundancy(model);
  }
};
} // namespace
