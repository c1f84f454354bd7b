//===- IndexingOps.cpp - Gathers, scatters and patterns of indices --------===//

#include "Subsets.h"

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;

/// The coordinate along `axis` of a tensor of `shape`, ready to broadcast.
static Value getCoordinate(Node &n, ArrayRef<Dim> shape, size_t axis) {
  return n.iota(shape[axis], int64_t(shape.size() - axis - 1));
}

/// Row-major offsets. Taking each coordinate from an iota wraps and checks it.
static Value getOffsets(Node &n, ArrayRef<Value> coordinates,
                        ArrayRef<Dim> shape) {
  if (coordinates.size() == 1)
    return coordinates[0];
  Value offsets = n.scalar(Dim(0), n.builder.getI64Type());
  for (auto [coordinate, extent] : llvm::zip(coordinates, shape)) {
    std::optional<Scalar> known =
        evaluate(coordinate, getGeneralIndex(getShape(coordinate)));
    bool inRange = known && std::get<Dim>(*known).isIndexInto(extent);
    offsets = n.add(n.mul(offsets, extent),
                    inRange ? n.toI64(coordinate)
                            : n.take(n.iota(extent), coordinate, 0));
  }
  return offsets;
}

/// Appends the coordinates that the last axis of `indices` lists.
static void unpackCoordinates(Node &n, Value indices, int64_t rank,
                              SmallVector<Value> &coordinates) {
  int64_t count = getDim(indices, -1).getConstant().value_or(0);
  require(!isFloat(indices) && count > 0 &&
              count + int64_t(coordinates.size()) <= rank,
          "cannot index ", rank, " axes with ", indices.getType());
  for (int64_t i = 0; i < count; ++i)
    coordinates.push_back(n.squeeze(n.slice(indices, -1, i, 1), -1));
}

static Value importGather(Node &n) {
  Value x = n.input(0), indices = n.input(1);
  int64_t axis = n.getInt("axis", 0);
  Value result = n.take(x, indices, axis);
  // A table that is read at every position limits the length.
  Index index = getGeneralIndex(getShape(indices));
  std::optional<Scalar> known = evaluate(indices, index);
  if (!known)
    return result;
  const Dim &read = std::get<Dim>(*known);
  for (auto [position, length] : llvm::zip(index, getShape(indices)))
    if (Dim start = read - position; start.getConstant() >= 0)
      n.assumeAtMost(start + length, getDim(x, axis));
  // So does one that is read at a size, as in the checks that we write.
  if (product(getShape(indices)) == 1 && !read.isConstant() &&
      read.isNonNegative()) {
    const Atom *atom = read.getTerms()[0].atoms[0];
    n.assumeAtMost(read == max(atom->lhs, 0) ? atom->lhs : read,
                   getDim(x, axis) - 1);
  }
  return result;
}

static Value importGatherND(Node &n) {
  Value x = n.input(0), indices = n.input(1);
  Shape shape = getShape(x), places = getShape(indices);
  int64_t batchAxes = n.getInt("batch_dims", 0);
  require(0 <= batchAxes && batchAxes < getRank(indices),
          "batch_dims is out of range");
  places.pop_back();
  SmallVector<Value> coordinates;
  for (int64_t axis = 0; axis < batchAxes; ++axis) {
    n.unify(getDim(x, axis), places[axis]);
    coordinates.push_back(getCoordinate(n, places, axis));
  }
  unpackCoordinates(n, indices, getRank(x), coordinates);
  ArrayRef<Dim> indexed = ArrayRef(shape).take_front(coordinates.size());
  return n.take(n.reshapeAxes(x, 0, int64_t(indexed.size()), product(indexed)),
                getOffsets(n, coordinates, indexed), 0);
}

/// An element of `indices`, even if they come from a stored range.
static std::optional<Dim> evaluateIndex(Value indices, Index index) {
  if (std::optional<Scalar> known = evaluate(indices, index))
    return std::get<Dim>(*known);
  mlir::Operation *op = indices.getDefiningOp();
  if (isView(op))
    return evaluateIndex(op->getOperand(0), getSourceIndex(op, index));
  if (auto concat = llvm::dyn_cast_if_present<ConcatOp>(op)) {
    for (Value part : concat.getInputs()) {
      Dim &position = index[concat.getAxis()],
          size = getDim(part, concat.getAxis());
      if (position.isIndexInto(size))
        return evaluateIndex(part, index);
      position = position - size;
    }
  }
  std::optional<HostTensor> data = findData(indices);
  auto at = [&](int64_t i) {
    return Dim(loadInteger(data->getDType(), data->getElement(i)));
  };
  if (!data || !data->size() ||
      !llvm::all_of(llvm::seq(data->size()),
                    [&](int64_t i) { return at(i) == at(0) + i; }))
    return std::nullopt;
  return at(0) + linearize(index, getShape(indices));
}

/// `x[:, a:b] = y` is exported as a scatter of every element of a box. This is
/// its corner, if `coordinates` are such a box within `shape`.
static std::optional<Index> findCorner(ArrayRef<Value> coordinates,
                                       ArrayRef<Dim> places,
                                       ArrayRef<Dim> shape) {
  if (coordinates.size() != places.size())
    return std::nullopt;
  Index index = getGeneralIndex(places), corner;
  for (auto [axis, coordinate] : llvm::enumerate(coordinates)) {
    std::optional<Dim> position =
        evaluateIndex(coordinate, getBroadcastIndex(coordinate, index));
    if (!position)
      return std::nullopt;
    Dim start = corner.emplace_back(*position - index[axis]);
    if (start.getConstant() < 0 ||
        !(start + places[axis]).isAtMost(shape[axis]))
      return std::nullopt;
  }
  return corner;
}

/// `x` with `box` at `corner`, in ops that keep each token's elements apart.
static Value insertBox(Node &n, Value x, Value box, ArrayRef<Dim> corner) {
  if (corner.empty())
    return box;
  int64_t axis = std::ssize(corner) - 1;
  const Dim &start = corner.back();
  Dim size = getDim(box, axis);
  Value before = n.slice(x, axis, 0, start);
  Value middle =
      insertBox(n, n.slice(x, axis, start, size), box, corner.drop_back());
  Value after = n.slice(x, axis, start + size, getDim(x, axis) - start - size);
  return n.concat({before, middle, after}, axis);
}

/// The matrix `x`, with each row of `updates` reduced into the one that its
/// offset names. But for sums, every row looks at every update.
static Value reduceInto(Node &n, StringRef reduction, Value x, Value offsets,
                        Value updates) {
  if (reduction == "add")
    return n.put(x, offsets, updates, /*accumulate=*/true);
  Value targets = n.take(n.iota(getDim(x, 0)), offsets, 0);
  Value isOwn = n.equal(n.iota(getDim(x, 0), 2), n.unsqueeze(targets, 1));
  Value rows = n.unsqueeze(x, 1);
  Value terms = reduction == "mul" ? n.select(isOwn, updates, 1)
                                   : n.select(isOwn, updates, rows);
  Reduction kind = reduction == "mul"   ? Reduction::Product
                   : reduction == "min" ? Reduction::Min
                                        : Reduction::Max;
  return n.squeeze(n.reduce(kind, n.concat({rows, terms}, 1), 1), 1);
}

/// Updates the places of `x` that `coordinates` name on its leading axes.
static Value scatter(Node &n, Value x, ArrayRef<Value> coordinates,
                     ArrayRef<Dim> places, Value updates) {
  StringRef reduction =
      n.getChoice("reduction", {"none", "add", "mul", "min", "max"});
  bool overwrites = reduction == "none";
  require(overwrites || !isBool(x), "cannot reduce booleans");
  Shape shape = getShape(x);
  ArrayRef<Dim> indexed = ArrayRef(shape).take_front(coordinates.size());
  Value offsets = n.broadcast(getOffsets(n, coordinates, indexed), places);

  // `mask[..., :S] = y` is exported as a scatter of every element in order.
  Index index = getGeneralIndex(places);
  if (overwrites && product(places) == product(indexed) &&
      evaluate(offsets, index) == Scalar(linearize(index, places)))
    return n.reshape(updates, shape);

  Dim width = product(ArrayRef(shape).drop_front(indexed.size()));
  n.unify(product(getShape(updates)), product(places) * width);
  if (std::optional<Index> corner = findCorner(coordinates, places, indexed);
      corner && overwrites) {
    Shape box = shape;
    llvm::copy(places, box.begin());
    return insertBox(n, x, n.reshape(updates, box), *corner);
  }
  x = n.reshape(x, {product(indexed), width});
  offsets = n.reshape(offsets, product(places));
  updates = n.reshape(updates, {product(places), width});
  return n.reshape(overwrites ? n.put(x, offsets, updates)
                              : reduceInto(n, reduction, x, offsets, updates),
                   shape);
}

static Value importScatterND(Node &n) {
  SmallVector<Value> coordinates;
  unpackCoordinates(n, n.input(1), getRank(n.input(0)), coordinates);
  return scatter(n, n.input(0), coordinates, getShape(coordinates[0]),
                 n.input(2));
}

static Value importScatterElements(Node &n) {
  if (Value merged = scatterSubset(n))
    return merged;
  Shape places = getShape(n.input(1));
  require(!isFloat(n.input(1)) && getRank(n.input(0)) == getRank(n.input(1)),
          "expected integer indices of the data's rank");
  size_t along = normalizeAxis(n.getInt("axis", 0), int64_t(places.size()));
  SmallVector<Value> coordinates;
  for (size_t axis = 0; axis < places.size(); ++axis)
    coordinates.push_back(axis == along ? n.input(1)
                                        : getCoordinate(n, places, axis));
  return scatter(n, n.input(0), coordinates, places, n.input(2));
}

static Value importGatherElements(Node &n) {
  Value x = n.input(0), indices = n.input(1);
  int64_t along = normalizeAxis(n.getInt("axis", 0), getRank(x));
  for (int64_t axis = 0; axis < getRank(x); ++axis) {
    if (axis == along)
      continue;
    n.assumeAtMost(getDim(indices, axis), getDim(x, axis));
    x = n.slice(x, axis, 0, getDim(indices, axis));
  }
  return n.takeAlong(x, indices, along);
}

static Value importOneHot(Node &n) {
  Value indices = n.toI64(n.input(0)), values = n.input(2);
  Dim depth = n.toDim(n.input(1));
  n.assumeAtMost(0, depth);
  int64_t axis = normalizeAxis(n.getInt("axis", -1), getRank(indices) + 1);
  Value wrapped = n.select(n.less(indices, 0), n.add(indices, depth), indices);
  Value classes = n.iota(depth, getRank(indices) - axis);
  Value hot = n.equal(n.unsqueeze(wrapped, axis), classes);
  Value on = n.slice(values, 0, 1, 1);
  return n.select(hot, on, n.slice(values, 0, 0, 1));
}

static Value importTrilu(Node &n) {
  Value x = n.input(0), row = n.iota(getDim(x, -2), 1),
        column = n.iota(getDim(x, -1));
  if (n.optional(1))
    row = n.add(row, n.reshape(n.input(1), {}));
  Value kept = n.getInt("upper", 1) ? n.map(Fn::Le, {row, column})
                                    : n.map(Fn::Le, {column, row});
  return n.select(kept, x, 0);
}

static Value importEyeLike(Node &n) {
  Value x = n.input(0), row = n.add(n.iota(getDim(x, 0), 1), n.getInt("k", 0));
  return n.cast(
      n.equal(row, n.iota(getDim(x, 1))),
      n.toElementType(n.getInt("dtype", int(getDType(getElement(x))))));
}

void importer::registerIndexingOps(Registry &ops) {
  ops["Gather"] = importGather;
  ops["GatherElements"] = importGatherElements;
  ops["GatherND"] = importGatherND;
  ops["ScatterND"] = importScatterND;
  ops["ScatterElements"] = importScatterElements;
  ops["NonZero"] = importNonZero;
  ops["OneHot"] = importOneHot;
  ops["Trilu"] = importTrilu;
  ops["EyeLike"] = importEyeLike;
}
