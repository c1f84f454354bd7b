//===- Opsets.cpp - The forms that ops have in other opsets ---------------===//
//
// A node of opset 9 or 10 is brought into the form that its importer reads:
// mostly, attributes become inputs.
//
//===----------------------------------------------------------------------===//

#include "Node.h"

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;

/// Null if the attribute is absent.
static Value getListAsInput(Node &n, StringRef name) {
  auto list = n.find<SmallVector<int64_t>>(name);
  return list ? n.sizes(Shape(list->begin(), list->end())) : Value();
}

static Value getFloatAsInput(Node &n, StringRef name, double fallback) {
  return n.scalar(n.getFloat(name, fallback), getElement(n.input(0)));
}

/// The first Resize takes the lower neighbour, but the upper one where it
/// shrinks. So it reads one axis at a time.
static Value resizeAsymmetrically(Node &n,
                                  const Registry::mapped_type &resize) {
  Value x = n.input(0);
  SmallVector<double> scales = n.toFloats(n.input(1));
  require(std::ssize(scales) == getRank(x), "expected one scale per axis");
  bool isNearest = n.getChoice("mode", {"nearest", "linear"}) == "nearest";
  n.attributes["coordinate_transformation_mode"] = "asymmetric";
  for (bool shrinks : {true, false}) {
    auto some = llvm::map_to_vector(scales, [&](double scale) {
      return Scalar((isNearest && scale < 1) == shrinks ? scale : 1.0);
    });
    n.attributes["nearest_mode"] = shrinks ? "ceil" : "floor";
    n.inputs = {x, Value(),
                n.constant(some, Dim(getRank(x)), n.builder.getF32Type())};
    x = resize(n)[0];
  }
  return x;
}

static void adaptToOlder(Registry &ops) {
  auto before = [&](int64_t opset, StringRef name, auto upgrade) {
    ops[name] = [=, import = ops[name]](Node &n) {
      if (n.opset < opset)
        upgrade(n);
      return import(n);
    };
  };
  before(10, "Slice", [](Node &n) {
    n.inputs = {n.input(0), getListAsInput(n, "starts"),
                getListAsInput(n, "ends"), getListAsInput(n, "axes")};
  });
  before(10, "TopK", [](Node &n) {
    n.inputs = {n.input(0), n.sizes(Dim(n.get<int64_t>("k")))};
  });
  before(11, "Clip", [](Node &n) {
    constexpr double largest = std::numeric_limits<float>::max();
    n.inputs = {n.input(0), getFloatAsInput(n, "min", -largest),
                getFloatAsInput(n, "max", largest)};
  });
  before(11, "Pad", [](Node &n) {
    n.inputs = {n.input(0), getListAsInput(n, "pads"),
                getFloatAsInput(n, "value", 0)};
  });
  ops["Dropout"] = [import = ops["Dropout"]](Node &n) {
    Results results = import(n);
    if (n.opset < 10)
      results[1] = n.cast(results[1], getElement(results[0]));
    return results;
  };
  ops["Scatter"] = [import = ops["ScatterElements"]](Node &n) {
    return import(n);
  };
  ops["Upsample"] = [import = ops["Resize"]](Node &n) {
    return resizeAsymmetrically(n, import);
  };
  ops["Resize"] = [import = ops["Resize"]](Node &n) {
    return n.opset < 11 ? Results(resizeAsymmetrically(n, import)) : import(n);
  };
}

static void adaptToNewer(Registry &ops) {
  for (StringRef name : {"Cast", "CastLike"})
    ops[name] = [import = ops[name]](Node &n) {
      n.find<std::string>("round_mode"); // For float8e8m0, which is refused.
      return import(n);
    };
  ops["Range"] = [import = ops["Range"]](Node &n) -> Results {
    Type element = getElement(n.input(0));
    n.find<int64_t>("stash_type"); // Half floats always count in f32.
    if (!element.isF16() && !element.isBF16())
      return import(n);
    n.inputs = {n.toF32(n.input(0)), n.toF32(n.input(1)), n.toF32(n.input(2))};
    return n.cast(import(n)[0], element);
  };
}

void importer::adaptToOpsets(Registry &ops) {
  adaptToOlder(ops);
  adaptToNewer(ops);
}
