//===- SpatialOps.cpp - Convolution, pooling and resizing -----------------===//

#include "Node.h"

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;

namespace {
/// The attributes that convolution and pooling share.
struct Window {
  Window(Node &n, Value x, ArrayRef<Dim> sizes);
  Dim getSpan(size_t i) const { return (sizes[i] - 1) * dilations[i] + 1; }
  /// Pads `x` with `fill`, and then with `beyond` where the output's size is
  /// rounded up.
  Value pad(Node &n, Value x, double fill, double beyond = 0) const;

  StringRef mode;
  bool roundsUp = false;
  Shape sizes, before, after;
  SmallVector<int64_t> strides, dilations;
};
} // namespace

/// An attribute of `count` numbers, which are `least` by default.
static SmallVector<int64_t> getList(Node &n, StringRef name, size_t count,
                                    int64_t least) {
  auto list = n.find<SmallVector<int64_t>>(name).value_or(
      SmallVector<int64_t>(count, least));
  require(list.size() == count && *llvm::min_element(list) >= least,
          "expected ", count, " ", name, " of at least ", least);
  return list;
}

Window::Window(Node &n, Value x, ArrayRef<Dim> sizes) : sizes(sizes) {
  size_t rank = sizes.size();
  require(rank > 0 && getRank(x) == int64_t(rank) + 2,
          "expected an input of rank ", rank + 2);
  strides = getList(n, "strides", rank, 1);
  dilations = getList(n, "dilations", rank, 1);
  SmallVector<int64_t> pads = getList(n, "pads", 2 * rank, 0);
  mode =
      n.getChoice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
  for (size_t i = 0; i < rank; ++i) {
    before.push_back(pads[i]);
    after.push_back(pads[i + rank]);
    if (!mode.starts_with("SAME"))
      continue;
    Dim extent = getDim(x, int64_t(i) + 2);
    Dim needed = (ceilDiv(extent, strides[i]) - 1) * strides[i] + getSpan(i);
    Dim total = max(needed - extent, 0);
    before[i] = mode == "SAME_UPPER" ? floorDiv(total, 2) : ceilDiv(total, 2);
    after[i] = total - before[i];
  }
}

Value Window::pad(Node &n, Value x, double fill, double beyond) const {
  for (size_t i = 0; i < sizes.size(); ++i) {
    int64_t axis = int64_t(i) + 2;
    x = n.pad(x, axis, before[i], after[i], n.scalar(fill, getElement(x)));
    if (roundsUp) // No window may begin past the input's end.
      x = n.pad(x, axis, 0,
                max(min(getSpan(i) - 1 - after[i], strides[i] - 1), 0),
                n.scalar(beyond, getElement(x)));
    n.assumeAtMost(getSpan(i), getDim(x, axis));
  }
  return x;
}

static Value addChannelBias(Node &n, Value y) {
  return n.optional(2) ? n.add(y, n.reshapeAxes(n.input(2), 1, 1,
                                                Shape(getRank(y) - 2, 1)))
                       : y;
}

static Value importConv(Node &n) {
  Value x = n.input(0), filter = n.input(1);
  int64_t groups = n.getInt("group", 1);
  n.find<SmallVector<int64_t>>(
      "kernel_shape"); // The filter's shape says it too.
  x = n.conform(x, 1, getDim(filter, 1) * groups);
  Window window(n, x, ArrayRef(getShape(filter)).drop_front(2));
  return addChannelBias(n, n.conv(window.pad(n, x, 0), filter, window.strides,
                                  window.dilations, groups));
}

/// A transposed convolution with nothing cropped. Each of the outputs within a
/// stride meets only its own share of the filter, so it is a channel of a plain
/// convolution, and those channels are then interleaved.
static Value convolveByPhase(Node &n, Value x, Value filter,
                             const Window &window, int64_t groups) {
  int64_t rank = std::ssize(window.sizes);
  Value zero = n.scalar(0.0, getElement(x));
  Dim width = getDim(filter, 1) * groups, depth = getDim(filter, 0);
  for (int64_t i = rank; i-- > 0;) {
    int64_t axis = i + 2, stride = window.strides[i];
    Dim span = window.getSpan(i), taps = ceilDiv(span, stride);
    filter = n.pad(n.unsqueeze(filter, axis + 1), axis + 1, 0,
                   window.dilations[i] - 1, zero);
    filter = n.reshapeAxes(filter, axis, axis + 2,
                           window.sizes[i] * window.dilations[i]);
    filter = n.pad(n.slice(filter, axis, 0, span), axis, 0,
                   taps * stride - span, zero);
    filter = n.reshapeAxes(filter, axis, axis + 1, {taps, stride});
    filter = n.slice(filter, axis, taps - 1, taps, taps == 1 ? 1 : -1);
    x = n.pad(x, axis, taps - 1, taps - 1, zero);
  }
  // G x C/G x F/G x (taps, phase)... becomes (G, F/G, phases...) x C/G x
  // taps...
  filter = n.reshapeAxes(filter, 0, 1, {groups, floorDiv(depth, groups)});
  SmallVector<int64_t> order = {0, 2}, taps = {1}, interleaved = {0, 1};
  Shape channels = {width};
  for (int64_t i = 0; i < rank; ++i) {
    order.push_back(4 + 2 * i);
    taps.push_back(3 + 2 * i);
    interleaved.append({2 + rank + i, 2 + i});
    channels.push_back(window.strides[i]);
  }
  order.append(taps);
  filter =
      n.reshapeAxes(n.transpose(filter, order), 0, rank + 2, product(channels));
  SmallVector<int64_t> ones(rank, 1);
  Value y =
      n.reshapeAxes(n.conv(x, filter, ones, ones, groups), 1, 2, channels);
  y = n.transpose(y, interleaved);
  for (int64_t axis = 2; axis < rank + 2; ++axis)
    y = n.reshapeAxes(y, axis, axis + 2, getDim(y, axis) * getDim(y, axis + 1));
  return y;
}

static Value importConvTranspose(Node &n) {
  Value filter = n.input(1), x = n.conform(n.input(0), 1, getDim(filter, 0));
  int64_t groups = n.getInt("group", 1);
  n.find<SmallVector<int64_t>>("kernel_shape");
  require(getRank(filter) > 2 && groups > 0,
          "expected a filter with a window, and a positive group");
  Window window(n, x, ArrayRef(getShape(filter)).drop_front(2));
  size_t rank = window.sizes.size();
  SmallVector<int64_t> extra = getList(n, "output_padding", rank, 0);
  auto wanted = n.find<SmallVector<int64_t>>("output_shape");
  require(!wanted || wanted->size() >= rank, "expected an output_shape of ",
          rank, " sizes");
  Value y = convolveByPhase(n, x, filter, window, groups);
  for (size_t i = 0; i < rank; ++i) {
    int64_t axis = int64_t(i) + 2;
    Dim extent = getDim(x, axis), start = window.before[i];
    Dim full = (extent - 1) * window.strides[i] + window.getSpan(i) + extra[i];
    Dim size = full - start - window.after[i];
    if (wanted || window.mode.starts_with("SAME")) {
      size = wanted ? Dim(ArrayRef(*wanted).take_back(rank)[i])
                    : min(extent * window.strides[i], full);
      Dim cut = max(full - size, 0);
      start = window.mode == "SAME_UPPER" ? floorDiv(cut, 2) : ceilDiv(cut, 2);
    }
    n.assumeAtMost(0, size);
    y = n.pad(y, axis, 0, max(start + size - getDim(y, axis), 0),
              n.scalar(0.0, getElement(y)));
    y = n.slice(y, axis, start, size);
  }
  return addChannelBias(n, y);
}

static Value importPool(Node &n, Reduction kind) {
  n.find<int64_t>("storage_order"); // For the indices, which are refused.
  auto sizes = n.get<SmallVector<int64_t>>("kernel_shape");
  Window window(n, n.input(0), Shape(sizes.begin(), sizes.end()));
  window.roundsUp =
      n.getInt("ceil_mode", 0) && !window.mode.starts_with("SAME");
  double nothing = kind == Reduction::Max ? -HUGE_VAL : 0;
  auto pool = [&](Value x, double fill) {
    require(isFloat(x), "expected floats, got ", getElement(x));
    x = window.pad(n, x, fill, nothing);
    for (int64_t i = 0; i < int64_t(sizes.size()); ++i) {
      x = n.windows(x, i + 2, sizes[i], window.strides[i], window.dilations[i]);
      x = n.squeeze(n.reduce(kind, x, i + 3), i + 3);
    }
    return x;
  };
  Value y = pool(n.input(0), nothing);
  if (kind == Reduction::Max)
    return y;
  bool countsPadding = n.getInt("count_include_pad", 0);
  if (countsPadding && !window.roundsUp)
    return y;
  Shape plane = getShape(n.input(0));
  plane[0] = plane[1] = 1;
  return n.div(y, pool(n.fill(1, plane, getElement(y)), countsPadding));
}

static Value importGlobalPool(Node &n, Reduction kind) {
  Value x = n.input(0);
  for (int64_t axis = getRank(x); axis-- > 2;)
    x = n.reduce(kind, x, axis);
  return x;
}

namespace {
/// Resizes one axis at a time, as a weighted sum of a few `take`s.
struct Resizer {
  explicit Resizer(Node &n)
      : n(n), mode(n.getChoice("mode", {"nearest", "linear", "cubic"})),
        coordinates(n.getChoice("coordinate_transformation_mode",
                                {"half_pixel", "pytorch_half_pixel",
                                 "align_corners", "asymmetric"})),
        rounding(n.getChoice(
            "nearest_mode",
            {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
        cubic(n.getFloat("cubic_coeff_a", -0.75)) {}

  Value getSource(const Dim &from, const Dim &to, Value scale,
                  int64_t trailing);
  Value getWeight(Value distance);
  Value resize(Value x, int64_t axis, const Dim &to, Value scale);
  Value toFloat(const Dim &size) {
    return n.scalar(size, n.builder.getF32Type());
  }

  Node &n;
  StringRef mode, coordinates, rounding;
  double cubic;
};
} // namespace

/// Where on the input's axis each output lies.
Value Resizer::getSource(const Dim &from, const Dim &to, Value scale,
                         int64_t trailing) {
  Value i = n.toF32(n.iota(to, trailing));
  if (coordinates == "asymmetric")
    return n.div(i, scale);
  if (coordinates == "align_corners")
    return n.div(n.mul(i, from - 1), max(to - 1, 1));
  Value source = n.sub(n.div(n.add(i, 0.5), scale), 0.5);
  return coordinates == "half_pixel"
             ? source
             : n.select(n.less(1.0, toFloat(to)), source, 0.0);
}

Value Resizer::getWeight(Value distance) {
  if (mode == "linear")
    return n.sub(1.0, distance);
  auto horner = [&](ArrayRef<double> coefficients) {
    Value sum = n.scalar(coefficients[0], getElement(distance));
    for (double coefficient : coefficients.drop_front())
      sum = n.add(n.mul(sum, distance), coefficient);
    return sum;
  };
  Value near = horner({cubic + 2, -cubic - 3, 0, 1});
  Value far = horner({cubic, -5 * cubic, 8 * cubic, -4 * cubic});
  return n.select(n.less(distance, 1.0), near, far);
}

Value Resizer::resize(Value x, int64_t axis, const Dim &to, Value scale) {
  Dim from = getDim(x, axis);
  Value source = getSource(from, to, scale, getRank(x) - axis - 1);
  auto takeAt = [&](Value position) {
    return n.take(x, n.clamp(n.reshape(n.toI64(position), to), 0, from - 1),
                  axis);
  };
  if (mode == "nearest") {
    bool up = rounding == "ceil" || rounding == "round_prefer_floor";
    double shift = rounding.starts_with("round") ? (up ? -0.5 : 0.5) : 0;
    return takeAt(n.map(up ? Fn::Ceil : Fn::Floor, n.add(source, shift)));
  }
  Value sum;
  int reach = mode == "cubic" ? 2 : 1;
  for (int offset = 1 - reach; offset <= reach; ++offset) {
    Value position = n.add(n.map(Fn::Floor, source), offset);
    Value weight = getWeight(n.map(Fn::Abs, n.sub(source, position)));
    Value tap = takeAt(position);
    sum = n.addOptional(n.mul(tap, n.cast(weight, getElement(x))), sum);
  }
  return sum;
}

static Value importResize(Node &n) {
  n.expect("antialias", 0);
  n.expect("exclude_outside", 0);
  n.getChoice("keep_aspect_ratio_policy", {"stretch"});
  n.find<double>("extrapolation_value"); // For cropping, which is refused.
  Resizer resizer(n);
  Value x = n.input(0);
  auto axes = n.find<SmallVector<int64_t>>("axes").value_or(
      llvm::to_vector(llvm::seq(getRank(x))));
  Shape sizes = n.optional(3) ? n.toShape(n.input(3)) : Shape();
  SmallVector<double> scales =
      sizes.empty() ? n.toFloats(n.input(2)) : SmallVector<double>();
  require(sizes.size() + scales.size() == axes.size(),
          "expected one size or scale per axis");
  for (auto [i, axis] : llvm::enumerate(axes)) {
    Dim from = getDim(x, axis), to;
    Value scale;
    if (scales.empty()) {
      to = sizes[i];
      scale = n.div(resizer.toFloat(to), from);
    } else {
      require(scales[i] > 0 && scales[i] < 0x1p16, "a scale of ", scales[i],
              " is not valid");
      scale = n.scalar(scales[i], n.builder.getF32Type());
      // The product is rounded to f32 first, so 14 * (15 / 14) is 15.
      to = scales[i] == 1 ? from : n.toDim(n.mul(resizer.toFloat(from), scale));
    }
    if (to != from || (!scales.empty() && scales[i] != 1))
      x = resizer.resize(x, normalizeAxis(axis, getRank(x)), to, scale);
  }
  return x;
}

/// Integers are interpolated as floats, then saturated and truncated.
static Value importAnyResize(Node &n) {
  auto integer = llvm::dyn_cast<mlir::IntegerType>(getElement(n.input(0)));
  if (!integer || n.find<std::string>("mode").value_or("nearest") == "nearest")
    return importResize(n);
  require(!isBool(n.input(0)), "cannot interpolate booleans");
  n.inputs[0] = n.toF32(n.input(0));
  Value y = importResize(n);
  if (integer.getWidth() < 32) {
    double count = 1 << integer.getWidth();
    double low = integer.isUnsigned() ? 0 : -count / 2;
    y = n.clamp(y, low, low + count - 1);
  }
  return n.cast(y, integer);
}

void importer::registerSpatialOps(Registry &ops) {
  ops["Conv"] = importConv;
  ops["ConvTranspose"] = importConvTranspose;
  ops["MaxPool"] = [](Node &n) { return importPool(n, Reduction::Max); };
  ops["AveragePool"] = [](Node &n) { return importPool(n, Reduction::Mean); };
  ops["GlobalMaxPool"] = [](Node &n) {
    return importGlobalPool(n, Reduction::Max);
  };
  ops["GlobalAveragePool"] = [](Node &n) {
    return importGlobalPool(n, Reduction::Mean);
  };
  ops["Resize"] = importAnyResize;
}
