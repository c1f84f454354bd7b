//===- ModOps.cpp - Constraints and folds of the routing ops --------------===//

#include "mod/Dialect/Mod/ModOps.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mod/Dialect/NN/Builder.h"

using namespace mod;
using namespace mod::nn;
using mlir::LogicalResult;
using mlir::Value;

#include "mod/Dialect/Mod/ModDialect.cpp.inc"
#include "mod/Dialect/Mod/ModEnums.cpp.inc"
#define GET_OP_CLASSES
#include "mod/Dialect/Mod/ModOps.cpp.inc"

void ModDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "mod/Dialect/Mod/ModOps.cpp.inc"
      >();
}

LogicalResult
ModDialect::verifyOperationAttribute(mlir::Operation *op,
                                     mlir::NamedAttribute attribute) {
  if (attribute.getName() == conditionAttr) {
    if (!llvm::isa<mlir::StringAttr>(attribute.getValue()))
      return op->emitError("expected the name of an input, got ")
             << attribute.getValue();
    return mlir::success();
  }
  if (attribute.getName() != versionAttr)
    return op->emitError("unknown attribute ") << attribute.getName();
  if (mlir::getConstantIntValue(attribute.getValue()) != currentVersion)
    return op->emitError("expected format version ")
           << currentVersion << ", got " << attribute.getValue();
  return mlir::success();
}

static LogicalResult verifyShape(mlir::Operation *op, Value value,
                                 ArrayRef<Dim> expected, StringRef name) {
  if (!value || ArrayRef(getShape(value)) == expected)
    return mlir::success();
  return op->emitOpError("expected ")
         << name << " of shape " << toString(expected) << ", got "
         << toString(getShape(value));
}

/// The shape of `tokens`, with its first two axes replaced by `leading`.
static Shape withLeading(Value tokens, Shape leading) {
  Shape shape = getShape(tokens);
  llvm::append_range(
      leading, llvm::drop_begin(shape, std::min<size_t>(2, shape.size())));
  return leading;
}

static LogicalResult verifyRows(mlir::Operation *op, Value rows) {
  auto route = rows.getDefiningOp<RouteOp>();
  if (!route || route.getRows() != rows)
    return op->emitOpError("expected the rows of a mod.route");
  return mlir::success();
}

//===----------------------------------------------------------------------===//
// RouteOp
//===----------------------------------------------------------------------===//

RouteOp mod::createRoute(mlir::OpBuilder &builder, mlir::Location loc,
                         Selection select, Value scores, Value real,
                         Capacity capacity, int64_t keepFirst, int64_t block) {
  auto model =
      llvm::cast<mlir::func::FuncOp>(builder.getBlock()->getParentOp());
  Shape taken;
  for (Value input : model.getArguments())
    taken.append(getShape(input));
  for (RouteOp other : model.getOps<RouteOp>())
    taken.push_back(other.getSlots());
  std::string name = toText("k", block);
  while (llvm::is_contained(taken, Dim::symbol(name)))
    name += "_";

  Dim batch = getDim(scores, 0);
  mlir::Type i64 = builder.getI64Type();
  return RouteOp::create(
      builder, loc, getTensorType({batch, Dim::symbol(name)}, i64),
      getTensorType(batch, i64), select, scores, real,
      /*earlier=*/Value(), /*logits=*/Value(), /*controls=*/Value(),
      capacity.str(), keepFirst, block);
}

SmallVector<RouteOp> mod::getRoutes(mlir::func::FuncOp model) {
  llvm::StringSet<> labels;
  SmallVector<RouteOp> routes;
  for (RouteOp route : model.getOps<RouteOp>())
    if (labels.insert(route.getLabel()).second)
      routes.push_back(route);
  require(!routes.empty(), "the model has no routed blocks; use --mod-convert");
  return routes;
}

void mod::simplifySelection(mlir::func::FuncOp model) {
  for (RouteOp route : model.getOps<RouteOp>()) {
    if (route.getSelect() == Selection::Predictor) {
      route.getScoresMutable().set(route.getLogits());
      route.setSelect(Selection::Threshold);
    }
    route.getLogitsMutable().clear();
    if (route.getSelect() == Selection::Threshold && route.getControls()) {
      mlir::OpBuilder builder(route);
      Builder b(builder, route.getLoc());
      route.getScoresMutable().set(
          b.sub(route.getScores(), b.slice(route.getControls(), 0, 1, 1)));
      route.getControlsMutable().clear();
    }
  }
}

void mod::checkSlotsStayApart(mlir::func::FuncOp model,
                              bool (*stopsAtCounts)(mlir::Operation *)) {
  auto routes = llvm::to_vector(model.getOps<RouteOp>());
  for (mlir::Operation &op : model.getOps()) {
    if (stopsAtCounts && stopsAtCounts(&op))
      continue;
    Dim combined = llvm::TypeSwitch<mlir::Operation *, Dim>(&op)
                       .Case<ReduceOp, SoftmaxOp, ArgSortOp>([](auto along) {
                         return getDim(along.getInput(), along.getAxis());
                       })
                       .Case<MatMulOp, NormOp>(
                           [&](auto) { return getDim(op.getOperand(0), -1); })
                       .Default([](auto) { return 1; });
    for (RouteOp route : routes)
      if (combined.uses(route.getSlots().getSymbol()))
        fail(describe(&op),
             " reduces over the slots of a route, which only attention can do");
  }
}

Dim RouteOp::getSlots() { return getDim(getRows(), 1); }

Dim RouteOp::getTopKCount(const Dim &n) {
  auto [numerator, denominator] = Capacity::parse(getCapacity());
  Dim least = std::max<int64_t>(1, getKeepFirst() + getKeepLast());
  return min(n, max(floorDiv(n * numerator, denominator), least));
}

Dim RouteOp::getBound() {
  Dim length = getDim(getScores(), 1);
  return getSelect() == Selection::TopK ? getTopKCount(length) : length;
}

std::string RouteOp::getLabel() {
  if (getUnit() == RoutedUnit::Expert)
    return toText(getBlock(), ".expert", getExpert());
  bool isAlone =
      isDepth() &&
      llvm::none_of((*this)->getBlock()->getOps<RouteOp>(), [&](RouteOp other) {
        return other.isDepth() && other.getBlock() == getBlock() &&
               other.getUnit() != getUnit();
      });
  return isAlone ? toText(getBlock())
                 : toText(getBlock(), ".", stringifyRoutedUnit(getUnit()));
}

RouteOp RouteOp::getOuter() {
  for (RouteOp other : (*this)->getBlock()->getOps<RouteOp>())
    if (other.getSlots() == getDim(getScores(), 1))
      return other;
  return {};
}

/// Scatters into a constant only mark the rows, or carry a gradient.
ScatterAddOp RouteOp::getScatter() {
  ScatterAddOp first;
  for (mlir::Operation *user : getRows().getUsers()) {
    auto scatter = llvm::dyn_cast<ScatterAddOp>(user);
    if (scatter && !getSplat(scatter.getBase()) &&
        (!first || scatter->isBeforeInBlock(first)))
      first = scatter;
  }
  return first;
}

LogicalResult RouteOp::verify() {
  Shape shape = getShape(getScores()), rows = getShape(getRows());
  if (shape.size() != 2) // C1
    return emitOpError("expected scores of rank 2, got ") << toString(shape);
  const Atom *slots = rows.size() == 2 ? rows[1].getSymbol() : nullptr;
  if (!slots || rows[0] != shape[0] || product(shape).uses(slots)) // C2
    return emitOpError("expected rows of shape [")
           << shape[0].str() << ", a new symbol], got " << toString(rows);
  if (failed(verifyShape(*this, getReal(), shape, "real")) ||          // C1
      failed(verifyShape(*this, getLogits(), shape, "logits")) ||      // C1
      failed(verifyShape(*this, getEarlier(), shape[0], "earlier")) || // C3
      failed(verifyShape(*this, getCounts(), shape[0], "counts")) ||   // C3
      failed(verifyShape(*this, getControls(), Dim(2), "controls")))   // C7
    return mlir::failure();
  for (auto [name, number] : {std::pair("keep_first", getKeepFirst()),
                              {"keep_last", getKeepLast()},
                              {"block", getBlock()},
                              {"expert", getExpert()},
                              {"window", getWindow()}})
    if (number < 0 || number > INT32_MAX) // C5
      return emitOpError("expected ")
             << name << " in [0, 2^31), got " << number;
  if (getSelect() == Selection::Predictor && !getLogits()) // C6
    return emitOpError("expected the logits of a predictor");
  return diagnose(getLoc(), [&] { Capacity::parse(getCapacity()); }); // C4
}

/// A mask that is true everywhere says nothing, and nor does an empty cache.
LogicalResult RouteOp::fold(FoldAdaptor,
                            llvm::SmallVectorImpl<mlir::OpFoldResult> &) {
  unsigned before = getNumOperands();
  if (getReal() && getSplat(getReal()) == 1)
    getRealMutable().clear();
  if (getEarlier() && getSplat(getEarlier()) == 0)
    getEarlierMutable().clear();
  return mlir::success(getNumOperands() != before);
}

//===----------------------------------------------------------------------===//
// GatherOp
//===----------------------------------------------------------------------===//

static mlir::Type getGatheredType(Value source, Value rows) {
  return getTensorType(withLeading(source, getShape(rows)), getElement(source));
}

void GatherOp::build(mlir::OpBuilder &builder, mlir::OperationState &state,
                     Value source, Value rows) {
  build(builder, state, getGatheredType(source, rows), source, rows);
}

RouteOp GatherOp::getRoute() { return getRows().getDefiningOp<RouteOp>(); }

LogicalResult GatherOp::verify() {
  if (failed(verifyRows(*this, getRows()))) // C1
    return mlir::failure();
  Shape tokens = getShape(getRoute().getScores());
  if (getRank(getSource()) > 0 && getDim(getSource(), 0) == 1)
    tokens[0] = 1;
  if (failed(verifyShape(*this, getSource(), withLeading(getSource(), tokens),
                         "a source"))) // C2
    return mlir::failure();
  mlir::Type expected = getGatheredType(getSource(), getRows());
  if (getType() != expected) // C3
    return emitOpError("expected result ") << expected << ", got " << getType();
  return mlir::success();
}

/// gather(scatter_add(updates, base, rows), rows) -> gather(base, rows) +
/// updates
LogicalResult GatherOp::canonicalize(GatherOp op,
                                     mlir::PatternRewriter &rewriter) {
  auto scatter = op.getSource().getDefiningOp<ScatterAddOp>();
  if (!scatter || scatter.getRows() != op.getRows())
    return rewriter.notifyMatchFailure(op, "not the rows just scattered");
  if (scatter.getGates())
    return rewriter.notifyMatchFailure(
        op, "gating again would cost more than it saves");
  Value old =
      GatherOp::create(rewriter, op.getLoc(), scatter.getBase(), op.getRows());
  rewriter.replaceOp(
      op, Builder(rewriter, op.getLoc()).add(old, scatter.getUpdates()));
  return mlir::success();
}

//===----------------------------------------------------------------------===//
// ScatterAddOp
//===----------------------------------------------------------------------===//

RouteOp ScatterAddOp::getRoute() { return getRows().getDefiningOp<RouteOp>(); }

LogicalResult ScatterAddOp::verify() {
  if (failed(verifyRows(*this, getRows()))) // C1
    return mlir::failure();
  Shape base = withLeading(getBase(), getShape(getRoute().getScores()));
  if (failed(verifyShape(*this, getBase(), base, "a base"))) // C2
    return mlir::failure();
  if (getType() != getBase().getType()) // C2
    return emitOpError("expected result ")
           << getBase().getType() << ", got " << getType();
  mlir::Type updates = getGatheredType(getBase(), getRows());
  if (getUpdates().getType() != updates) // C3
    return emitOpError("expected updates ")
           << updates << ", got " << getUpdates().getType();
  return verifyShape(*this, getGates(), getShape(getRows()), "gates"); // C4
}

/// Gates of 1 go, and so do ungated updates of 0.
mlir::OpFoldResult ScatterAddOp::fold(FoldAdaptor) {
  if (!getGates())
    return getSplat(getUpdates()) == 0 ? getBase() : Value();
  if (getSplat(getGates()) != 1)
    return {};
  getGatesMutable().clear();
  return getResult();
}
