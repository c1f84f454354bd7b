//===- LayoutOps.cpp - Constants, shapes and rearrangement ----------------===//

#include "Sizes.h"

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;

template <typename T>
static Value buildVector(Node &n, ArrayRef<T> values, Type element) {
  return n.constant(SmallVector<Scalar>(values.begin(), values.end()),
                    Dim(int64_t(values.size())), element);
}

static Value importConstant(Node &n) {
  Type i64 = n.builder.getI64Type(), f32 = n.builder.getF32Type();
  if (auto value = n.find<int64_t>("value_int"))
    return n.scalar(Dim(*value), i64);
  if (auto value = n.find<double>("value_float"))
    return n.scalar(*value, f32);
  if (auto values = n.find<SmallVector<int64_t>>("value_ints"))
    return n.sizes(Shape(values->begin(), values->end()));
  if (auto values = n.find<SmallVector<double>>("value_floats"))
    return buildVector<double>(n, *values, f32);
  return n.get<Value>("value");
}

static Value importShape(Node &n) {
  Shape shape = getShape(n.input(0));
  int64_t rank = int64_t(shape.size());
  auto bound = [&](int64_t i) {
    return std::clamp<int64_t>(i < 0 ? i + rank : i, 0, rank);
  };
  int64_t start = bound(n.getInt("start", 0)),
          end = bound(n.getInt("end", rank));
  return n.sizes(
      ArrayRef(shape).slice(start, std::max<int64_t>(end - start, 0)));
}

/// `dim`, if no input is empty.
static Dim grow(const Dim &dim) {
  return dim.substitute([](const Atom *symbol) { return Dim(symbol) + 1; });
}

/// Assumes those of `slacks` that only an empty input would break. Routing and
/// decoding need `x[:, -1:]` to have one token, and not min(S, 1).
static void assumeNotEmpty(Node &n, ArrayRef<Dim> slacks) {
  for (const Dim &slack : slacks)
    if (grow(slack).isNonNegative())
      n.assumeAtMost(0, slack);
}

static Dim clampCount(Node &n, const Dim &count) {
  if (count.isAtMost(0))
    return 0;
  assumeNotEmpty(n, count);
  return n.takesShortcut(count) ? count : max(count, 0);
}

static Value importRange(Node &n) {
  Value start = n.input(0), limit = n.input(1), step = n.input(2);
  Dim count;
  if (getSplat(start) && getSplat(limit) && getSplat(step).value_or(0) != 0) {
    double steps =
        std::ceil((*getSplat(limit) - *getSplat(start)) / *getSplat(step));
    require(steps < 0x1p62, "its length is not finite");
    count = int64_t(std::max(steps, 0.0));
  } else if (isFloat(start)) {
    Type f64 = n.builder.getF64Type();
    Value span = n.cast(n.sub(limit, start), f64);
    count = n.toDim(n.map(Fn::Ceil, n.div(span, n.cast(step, f64))));
  } else {
    Dim span = n.toDim(limit) - n.toDim(start), delta = n.toDim(step);
    Dim sign = delta.isAtMost(0) ? -1 : 1;
    n.assumeAtMost(1, delta * sign);
    count = ceilDiv(span * sign, delta * sign);
  }
  Value steps = n.cast(n.iota(clampCount(n, count)), getElement(start));
  return n.add(n.mul(steps, step), start);
}

static Value importReshape(Node &n) {
  Value x = n.input(0);
  Shape shape = n.toDims(n.input(1));
  bool allowZero = n.getInt("allowzero", 0);
  for (auto [axis, dim] : llvm::enumerate(shape))
    if (dim == 0 && !allowZero)
      dim = getDim(x, int64_t(axis));
  Dim count = product(getShape(x));
  require(llvm::count(shape, -1) <= 1, "expected at most one -1 in ",
          toString(shape));
  Dim *free = llvm::find(shape, -1);
  if (free != shape.end()) {
    // A size that turns out to be 0 would copy the input's too.
    for (auto [axis, dim] : llvm::enumerate(shape))
      if (!allowZero && !dim.isConstant() &&
          (int64_t(axis) >= getRank(x) || dim != getDim(x, int64_t(axis))))
        n.assumeAtMost(1, dim);
    *free = 1;
    *free = floorDiv(count, product(shape));
  }
  for (const Dim &dim : shape)
    if (!llvm::is_contained(getShape(x), dim))
      n.assumeAtMost(0, dim);
  // A tracing exporter can write its example's sizes into the target.
  auto isProductOfSymbols = [](const Dim &size) {
    return size.getTerms().size() == 1 &&
           llvm::all_of(size.getTerms()[0].atoms,
                        [](const Atom *a) { return a->kind == Atom::Symbol; });
  };
  bool isBaked = free == shape.end() && isProductOfSymbols(count) &&
                 isProductOfSymbols(product(shape)) &&
                 count.getDegree() != product(shape).getDegree();
  // That is no mistake in a merged decoder's step, which takes one token.
  bool isStep = n.followsCache &&
                count.divideExactly(product(shape)).value_or(0).getSymbol();
  if (isBaked && !isStep && count.getDegree() > 1)
    mlir::emitWarning(n.loc)
        << "the export seems to have fixed a size that its inputs call "
           "dynamic: it reshapes "
        << toString(getShape(x)) << " to " << toString(shape);
  Dim from = count, to = product(shape);
  for (const Dim &dim : shape) {
    if (std::optional<Dim> rest = from.divideExactly(dim);
        rest && dim != 0 && from != 0) {
      from = *rest;
      to = floorDiv(to, dim);
    }
  }
  n.unify(from, to);
  return n.reshape(x, shape);
}

static Value importFlatten(Node &n) {
  Shape shape = getShape(n.input(0));
  int64_t rank = int64_t(shape.size()), axis = n.getInt("axis", 1);
  axis = axis == rank ? axis : normalizeAxis(axis, rank);
  return n.reshape(n.input(0), {product(ArrayRef(shape).take_front(axis)),
                                product(ArrayRef(shape).drop_front(axis))});
}

static Value importSqueeze(Node &n) {
  Value x = n.input(0);
  std::optional<SmallVector<int64_t>> axes = n.findList("axes", 1);
  Shape shape;
  for (int64_t axis = 0, rank = getRank(x); axis < rank; ++axis) {
    bool drops = axes ? llvm::any_of(*axes,
                                     [&](int64_t a) {
                                       return normalizeAxis(a, rank) == axis;
                                     })
                      : getDim(x, axis) == 1;
    if (drops)
      n.unify(getDim(x, axis), 1);
    else
      shape.push_back(getDim(x, axis));
    // A size of 1 would give another rank.
    if (!axes && !drops)
      n.assumeAtMost(1, isNonZero(getDim(x, axis) - 1));
  }
  return n.reshape(x, shape);
}

static Value importUnsqueeze(Node &n) {
  Value x = n.input(0);
  std::optional<SmallVector<int64_t>> axes = n.findList("axes", 1);
  require(axes.has_value(), "its axes are missing");
  for (int64_t &axis : *axes)
    axis = normalizeAxis(axis, getRank(x) + int64_t(axes->size()));
  llvm::sort(*axes);
  for (int64_t axis : *axes)
    x = n.unsqueeze(x, axis);
  return x;
}

static Value importTile(Node &n) {
  Shape repeats = n.toShape(n.input(1)), spread, copies, result;
  require(int64_t(repeats.size()) == getRank(n.input(0)),
          "expected one repeat per axis");
  for (auto [count, dim] : llvm::zip(repeats, getShape(n.input(0)))) {
    spread.append({1, dim});
    copies.append({count, dim});
    result.push_back(count * dim);
  }
  return n.reshape(n.broadcast(n.reshape(n.input(0), spread), copies), result);
}

static Value importConcat(Node &n) {
  int64_t axis = normalizeAxis(n.get<int64_t>("axis"), getRank(n.input(0)));
  auto isEmpty = [](Value x) { return x && product(getShape(x)) == 0; };
  bool hasElements = !llvm::all_of(n.inputs, isEmpty);
  SmallVector<Value> parts;
  for (size_t i = 0; i < n.inputs.size(); ++i) {
    Value part = n.input(i);
    // Exporters join an empty tensor of any shape to others.
    if (isEmpty(part) && (hasElements || getRank(part) != getRank(n.input(0))))
      continue;
    for (int64_t other = 0; !parts.empty() && other < getRank(part); ++other)
      if (other != axis)
        part = n.conform(part, other, getDim(parts[0], other));
    parts.push_back(part);
  }
  return n.concat(parts, axis);
}

namespace {
/// Where a slice starts or ends on an axis.
struct Bound {
  /// Clamps to [`low`, `high`].
  Bound(Node &n, Dim given, const Dim &extent, const Dim &low, const Dim &high);

  /// They are equal unless `sign` or one of `slacks` is negative.
  Dim exact, simple, sign;
  Shape slacks;
};
} // namespace

Bound::Bound(Node &n, Dim given, const Dim &extent, const Dim &low,
             const Dim &high) {
  // max(1 - S, 0) is 0 for any length but 0, and must be known to be.
  if (Dim usual = grow(given); usual != given && usual.isConstant()) {
    n.assumeAtMost(given, usual);
    n.assumeAtMost(usual, given);
    given = usual;
  }
  std::optional<int64_t> constant = given.getConstant();
  if (constant && (*constant >= INT32_MAX || *constant <= -INT32_MAX)) {
    exact = simple = *constant > 0 ? high : low;
    return;
  }
  bool fromEnd = constant ? *constant < 0 : given.isAtMost(1);
  simple = fromEnd ? given + extent : given;
  // Minus 0 counts from the start.
  Dim position =
      simple == 0 && given.isAtMost(0) ? 0 : given + extent * isLess(given, 0);
  exact = simplify(min(max(position, low), high), getAssumptions(n.model));
  if (constant && (extent.isConstant() || std::abs(*constant) > 1))
    simple = exact;
  if (simple != exact)
    slacks = {fromEnd ? simple - low : simple, high - simple};
  if (simple != exact && fromEnd)
    sign = -given - 1;
}

static Value importSlice(Node &n) {
  Value x = n.input(0);
  Shape starts = n.toDims(n.input(1)), ends = n.toDims(n.input(2));
  size_t count = starts.size();
  auto axes = n.optional(3) ? n.toInts(n.input(3))
                            : llvm::to_vector(llvm::seq<int64_t>(count));
  auto steps =
      n.optional(4) ? n.toInts(n.input(4)) : SmallVector<int64_t>(count, 1);
  require(ends.size() == count && axes.size() == count && steps.size() == count,
          "expected as many ends, axes and steps as starts");
  for (auto [start, end, axis, step] : llvm::zip(starts, ends, axes, steps)) {
    require(step != 0 && step > -INT32_MAX, "a step of ", step,
            " is not valid");
    Dim extent = getDim(x, axis);
    Dim high = step < 0 ? extent - 1 : extent;
    Bound first(n, start, extent, 0, high);
    Bound last(n, end, extent, step < 0 ? -1 : 0, high);
    Shape slacks = first.slacks;
    slacks.append(last.slacks);
    assumeNotEmpty(n, slacks);
    slacks.append({first.sign, last.sign});
    bool fits = n.takesShortcut(slacks);
    Dim from = fits ? first.simple : first.exact;
    Dim span = (fits ? last.simple : last.exact) - from;
    Dim size = ceilDiv(step < 0 ? -span : span,
                       std::min<int64_t>(std::abs(step), INT32_MAX));
    size = fits ? clampCount(n, size)
                : simplify(max(size, 0), getAssumptions(n.model));
    for (const Dim &place : {from, from + (size - 1) * step})
      if (place.isAtMost(-1) || extent.isAtMost(place))
        size = 0;
    x = n.slice(x, axis, from, size, step);
  }
  return x;
}

static Results importSplit(Node &n) {
  Value x = n.input(0);
  int64_t axis = n.getInt("axis", 0), count = int64_t(n.outputCount);
  n.expect("num_outputs", count);
  Dim extent = getDim(x, axis);
  Shape sizes(count, ceilDiv(extent, count));
  sizes.back() = extent - sizes[0] * (count - 1);
  if (n.optional(1))
    sizes = n.toDims(n.input(1));
  else if (auto listed = n.find<SmallVector<int64_t>>("split"))
    sizes.assign(listed->begin(), listed->end());
  return n.split(x, axis, sizes);
}

/// Folds `index` into [0, `last`], as often as it takes.
static Value reflect(Node &n, Value index, const Dim &last) {
  Value phase = n.map(Fn::Rem, {n.map(Fn::Abs, index), max(last * 2, 1)});
  return n.sub(last, n.map(Fn::Abs, n.sub(last, phase)));
}

static Value importPad(Node &n) {
  Value x = n.input(0);
  StringRef mode = n.getChoice("mode", {"constant", "reflect", "edge", "wrap"});
  Shape pads = n.toDims(n.input(1));
  auto axes = n.optional(3) ? n.toInts(n.input(3))
                            : llvm::to_vector(llvm::seq(getRank(x)));
  require(pads.size() == 2 * axes.size(), "expected two pads per axis");
  Value fill = n.optional(2) ? n.reshape(n.input(2), {})
                             : n.scalar(Dim(0), getElement(x));
  for (auto [i, axis] : llvm::enumerate(axes)) {
    Dim before = pads[i], after = pads[i + axes.size()];
    n.takesShortcut({before, after});
    auto getExcess = [&](const Dim &pad) {
      return simplify(max(pad, 0), getAssumptions(n.model));
    };
    Dim head = getExcess(-before), tail = getExcess(-after);
    before = getExcess(before);
    after = getExcess(after);
    Dim kept = getDim(x, axis) - head - tail;
    n.assumeAtMost(0, kept);
    x = n.slice(x, axis, head, kept);
    Dim extent = getDim(x, axis);
    if (mode == "constant" || before + after == 0) {
      x = n.pad(x, axis, before, after, fill);
      continue;
    }
    Value index = n.sub(n.iota(before + extent + after), before);
    if (mode == "edge")
      index = n.clamp(index, 0, extent - 1);
    else if (mode == "wrap")
      index = n.map(Fn::Rem, {n.add(index, extent * before), extent});
    else
      index = reflect(n, index, extent - 1);
    x = n.take(x, index, axis);
  }
  return x;
}

void importer::registerLayoutOps(Registry &ops) {
  ops["Constant"] = importConstant;
  ops["ConstantOfShape"] = [](Node &n) {
    Value fill =
        n.find<Value>("value").value_or(n.scalar(0.0, n.builder.getF32Type()));
    return n.broadcast(n.reshape(fill, {}), n.toShape(n.input(0)));
  };
  ops["Shape"] = importShape;
  ops["Size"] = [](Node &n) {
    return n.scalar(product(getShape(n.input(0))), n.builder.getI64Type());
  };
  ops["Range"] = importRange;
  ops["Reshape"] = importReshape;
  ops["Flatten"] = importFlatten;
  ops["Squeeze"] = importSqueeze;
  ops["Unsqueeze"] = importUnsqueeze;
  ops["Transpose"] = [](Node &n) {
    auto reversed =
        llvm::to_vector(llvm::reverse(llvm::seq(getRank(n.input(0)))));
    return n.transpose(n.input(0),
                       n.find<SmallVector<int64_t>>("perm").value_or(reversed));
  };
  ops["Expand"] = [](Node &n) {
    Shape shape = n.unifyShapes(getShape(n.input(0)), n.toShape(n.input(1)));
    return n.broadcast(n.conform(n.input(0), shape), shape);
  };
  ops["Tile"] = importTile;
  ops["Concat"] = importConcat;
  ops["Slice"] = importSlice;
  ops["Split"] = importSplit;
  ops["Pad"] = importPad;
}
