//===- SpatialOps.cpp - Convolution, pooling and resizing -----------------===//

#include "Node.h"

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;

namespace {
/// The attributes that convolution and pooling share.
struct Window {
  Window(Node &n, Value x, ArrayRef<Dim> sizes);
  Value pad(Node &n, Value x, double fill) const;

  Shape sizes, before, after;
  SmallVector<int64_t> strides, dilations;
};
} // namespace

Window::Window(Node &n, Value x, ArrayRef<Dim> sizes) : sizes(sizes) {
  size_t rank = sizes.size();
  require(rank > 0 && getRank(x) == int64_t(rank) + 2,
          "expected an input of rank ", rank + 2);
  auto getList = [&](StringRef name, size_t count, int64_t least) {
    auto list = n.find<SmallVector<int64_t>>(name).value_or(
        SmallVector<int64_t>(count, least));
    require(list.size() == count && *llvm::min_element(list) >= least,
            "expected ", count, " ", name, " of at least ", least);
    return list;
  };
  strides = getList("strides", rank, 1);
  dilations = getList("dilations", rank, 1);
  SmallVector<int64_t> pads = getList("pads", 2 * rank, 0);
  StringRef mode =
      n.getChoice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
  for (size_t i = 0; i < rank; ++i) {
    before.push_back(pads[i]);
    after.push_back(pads[i + rank]);
    if (!mode.starts_with("SAME"))
      continue;
    Dim extent = getDim(x, int64_t(i) + 2);
    Dim needed = (ceilDiv(extent, strides[i]) - 1) * strides[i] +
                 (sizes[i] - 1) * dilations[i] + 1;
    Dim total = max(needed - extent, 0);
    before[i] = mode == "SAME_UPPER" ? floorDiv(total, 2) : ceilDiv(total, 2);
    after[i] = total - before[i];
  }
}

Value Window::pad(Node &n, Value x, double fill) const {
  for (size_t i = 0; i < sizes.size(); ++i) {
    int64_t axis = int64_t(i) + 2;
    x = n.pad(x, axis, before[i], after[i], n.scalar(fill, getElement(x)));
    n.assumeAtMost((sizes[i] - 1) * dilations[i] + 1, getDim(x, axis));
  }
  return x;
}

static Value importConv(Node &n) {
  Value x = n.input(0), filter = n.input(1);
  int64_t groups = n.getInt("group", 1);
  n.find<SmallVector<int64_t>>(
      "kernel_shape"); // The filter's shape says it too.
  x = n.conform(x, 1, getDim(filter, 1) * groups);
  Window window(n, x, ArrayRef(getShape(filter)).drop_front(2));
  Value y = n.conv(window.pad(n, x, 0), filter, window.strides,
                   window.dilations, groups);
  return n.optional(2) ? n.add(y, n.reshapeAxes(n.input(2), 1, 1,
                                                Shape(getRank(x) - 2, 1)))
                       : y;
}

static Value importPool(Node &n, Reduction kind) {
  n.expect("ceil_mode", 0);
  n.expect("storage_order", 0);
  auto sizes = n.get<SmallVector<int64_t>>("kernel_shape");
  Window window(n, n.input(0), Shape(sizes.begin(), sizes.end()));
  auto pool = [&](Value x) {
    require(isFloat(x), "expected floats, got ", getElement(x));
    x = window.pad(n, x, kind == Reduction::Max ? -HUGE_VAL : 0);
    for (int64_t i = 0; i < int64_t(sizes.size()); ++i) {
      x = n.windows(x, i + 2, sizes[i], window.strides[i], window.dilations[i]);
      x = n.squeeze(n.reduce(kind, x, i + 3), i + 3);
    }
    return x;
  };
  Value y = pool(n.input(0));
  if (kind == Reduction::Max || n.getInt("count_include_pad", 0))
    return y;
  Shape plane = getShape(n.input(0));
  plane[0] = plane[1] = 1;
  return n.div(y, pool(n.fill(1, plane, getElement(y))));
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

void importer::registerSpatialOps(Registry &ops) {
  ops["Conv"] = importConv;
  ops["MaxPool"] = [](Node &n) { return importPool(n, Reduction::Max); };
  ops["AveragePool"] = [](Node &n) { return importPool(n, Reduction::Mean); };
  ops["GlobalMaxPool"] = [](Node &n) {
    return importGlobalPool(n, Reduction::Max);
  };
  ops["GlobalAveragePool"] = [](Node &n) {
    return importGlobalPool(n, Reduction::Mean);
  };
  ops["Resize"] = importResize;
}
