//===- Subsets.cpp - Rows that NonZero picks and a scatter returns --------===//
//
// A loop over experts finds each one's tokens by NonZero of a choices x tokens
// mask, computes on those rows, and scatters them back. That equals computing
// on all rows and selecting, whose shapes depend on no data and whose tokens
// stay apart. --mod-group-experts later skips the rows that are not selected.
//
//===----------------------------------------------------------------------===//

#include "Subsets.h"

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;
using mlir::Operation;
using Placeholder = mlir::UnrealizedConversionCastOp;

static constexpr llvm::StringLiteral refusal =
    "data-dependent shapes are not supported, but for an expert's rows, which "
    "NonZero picks and ScatterElements returns to their places";

static SmallVector<Placeholder> findPlaceholders(mlir::func::FuncOp model) {
  return llvm::filter_to_vector(
      model.getOps<Placeholder>(),
      [](Placeholder op) { return !isSequence(op.getResult(0)); });
}

Value importer::importNonZero(Node &n) {
  require(getRank(n.input(0)) == 2 && getDim(n.input(0), 0).isConstant(),
          refusal);
  Dim count = Dim::symbol(toText("#nonzero", findPlaceholders(n.model).size()));
  Type type = getTensorType({2, count}, n.builder.getI64Type());
  Value mask = n.cast(n.input(0), n.builder.getI1Type());
  return Placeholder::create(n.builder, n.loc, type, mask).getResult(0);
}

void importer::checkSubsetsAreGone(mlir::func::FuncOp model) {
  for (Placeholder op : findPlaceholders(model))
    fail(describe(op), " (NonZero): ", refusal);
}

namespace {
/// Rebuilds values of a subset's rows as values of all rows.
class Widener {
public:
  Widener(Node &n, Placeholder subset);
  Value get(Value value);
  /// Whether element (i, ...) of `indices` is `i * stride`.
  bool counts(Value indices, const Dim &stride) const;

  Node &n;
  Placeholder subset;
  Dim picked, all;
  /// Per token: whether it is picked, and by which choice. Of several choices
  /// the last wins, as it does in the scatter.
  Value isPicked, choice;

private:
  Shape widen(Shape shape) const;
  Value findCoordinate(Value value);
  bool keepsRowsApart(Operation *op) const;
  Value build(TakeOp take);
  Value build(Operation *op);

  llvm::DenseMap<Value, Value> built;
};
} // namespace

Widener::Widener(Node &n, Placeholder subset)
    : n(n), subset(subset), picked(getDim(subset.getResult(0), 1)),
      all(getDim(subset.getOperand(0), 1)) {
  Value mask = subset.getOperand(0);
  Value numbered = n.select(mask, n.iota(getDim(mask, 0), 1), -1);
  Value last = n.squeeze(n.reduce(Reduction::Max, numbered, 0), 0);
  isPicked = n.less(-1, last);
  choice = n.map(Fn::Max, {last, 0});
}

Shape Widener::widen(Shape shape) const {
  llvm::replace(shape, picked, all);
  return shape;
}

bool Widener::counts(Value indices, const Dim &stride) const {
  Index index = getGeneralIndex(getShape(indices));
  return !index.empty() && getDim(indices, 0) == all &&
         evaluate(indices, index) == Scalar(index[0] * stride);
}

/// The choices or the tokens, if `value` is a view of one of NonZero's rows.
Value Widener::findCoordinate(Value value) {
  Shape shape = getShape(value);
  if (product(shape) != picked)
    return {};
  Dim row = Dim::variable("#row", picked);
  Index index = llvm::map_to_vector(
      shape, [&](const Dim &extent) { return extent == picked ? row : 0; });
  for (; isView(value.getDefiningOp());
       value = value.getDefiningOp()->getOperand(0))
    index = getSourceIndex(value.getDefiningOp(), index);
  if (value != subset.getResult(0) || !index[0].isConstant() || index[1] != row)
    return {};
  return n.reshape(index[0] == 0 ? choice : n.iota(all), widen(shape));
}

bool Widener::keepsRowsApart(Operation *op) const {
  // How many elements lie ahead of the one axis that has the rows.
  auto countAhead = [&](Value value) -> std::optional<Dim> {
    Shape shape = getShape(value);
    std::optional<Dim> rest = product(shape).divideExactly(picked);
    Dim *axis = llvm::find(shape, picked);
    if (axis == shape.end() || !rest || rest->uses(picked.getSymbol()))
      return std::nullopt;
    return product(ArrayRef(shape.begin(), axis));
  };
  std::optional<Dim> ahead = countAhead(op->getResult(0));
  auto isPlain = [&](const Dim &dim) { return !dim.uses(picked.getSymbol()); };
  return ahead &&
         llvm::TypeSwitch<Operation *, bool>(op)
             .Case<MapOp, BroadcastOp>([](auto) { return true; })
             .Case([&](ReshapeOp reshape) {
               return countAhead(reshape.getInput()) == ahead;
             })
             .Case<SliceOp, TakeOp>([&](auto along) {
               return isPlain(getDim(along.getInput(), along.getAxis()));
             })
             .Case([&](MatMulOp matmul) {
               return isPlain(getDim(matmul.getLhs(), -1));
             })
             .Default([](Operation *) { return false; });
}

/// A lookup by token, or by token and choice, becomes one that routing can
/// follow.
Value Widener::build(TakeOp take) {
  Value x = get(take.getInput()), indices = get(take.getIndices());
  Shape shape = widen(getShape(take.getResult()));
  Dim extent = getDim(x, take.getAxis());
  if (getRank(indices) == 1 && extent == all && counts(indices, 1))
    return x;
  Dim choices = getDim(subset.getOperand(0), 0);
  if (MapOp sum = getMap(indices, Fn::Add); sum && getRank(indices) == 1 &&
                                            extent == all * choices &&
                                            product(getShape(x)) == extent)
    for (int side = 0; side < 2; ++side)
      if (sum.getInputs()[side] == choice &&
          counts(sum.getInputs()[1 - side], choices))
        return n.reshape(n.takeAlong(n.reshape(x, {all, choices}),
                                     n.unsqueeze(choice, 1), 1),
                         shape);
  return n.take(x, indices, take.getAxis());
}

Value Widener::build(Operation *op) {
  Value result = op->getResult(0);
  if (Value coordinate = findCoordinate(result))
    return coordinate;
  require(keepsRowsApart(op), describe(op), " mixes NonZero's rows; ", refusal);
  if (auto take = llvm::dyn_cast<TakeOp>(op))
    return build(take);
  auto operands =
      llvm::map_to_vector(op->getOperands(), [&](Value x) { return get(x); });
  Operation *copy = n.builder.clone(*op);
  copy->setOperands(operands);
  copy->getResult(0).setType(
      getTensorType(widen(getShape(result)), getElement(result)));
  return copy->getResult(0);
}

Value Widener::get(Value value) {
  if (!product(getShape(value)).uses(picked.getSymbol()))
    return value;
  if (Value known = built.lookup(value))
    return known;
  Value result = build(value.getDefiningOp());
  return built[value] = result;
}

Value importer::scatterSubset(Node &n) {
  Value base = n.input(0), updates = n.input(2);
  for (Placeholder subset : findPlaceholders(n.model)) {
    if (getRank(updates) != 2 ||
        getDim(updates, 0) != getDim(subset.getResult(0), 1))
      continue;
    n.getChoice("reduction", {"none"});
    n.expect("axis", 0);
    Widener widener(n, subset);
    updates = widener.get(updates);
    require(getShape(updates) == getShape(base) &&
                widener.counts(widener.get(n.input(1)), 1),
            refusal);
    // As a scalar, a zero is still known to be one after routing.
    if (std::optional<double> fill = getSplat(base))
      base = n.scalar(*fill, getElement(base));
    return n.select(n.unsqueeze(widener.isPicked, 1), updates, base);
  }
  return {};
}
