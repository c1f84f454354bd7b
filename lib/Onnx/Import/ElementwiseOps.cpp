//===- ElementwiseOps.cpp - Arithmetic, logic and activations -------------===//

#include "Sizes.h"

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;

static void registerFunctions(Registry &ops) {
  using Entry = std::pair<StringRef, Fn>;
  for (auto [name, fn] :
       std::initializer_list<Entry>{{"Add", Fn::Add},
                                    {"Sub", Fn::Sub},
                                    {"Mul", Fn::Mul},
                                    {"Equal", Fn::Eq},
                                    {"Less", Fn::Lt},
                                    {"LessOrEqual", Fn::Le},
                                    {"And", Fn::And},
                                    {"Or", Fn::Or},
                                    {"Xor", Fn::Xor},
                                    {"Not", Fn::Not},
                                    {"Where", Fn::Select},
                                    {"Neg", Fn::Neg},
                                    {"Abs", Fn::Abs},
                                    {"IsNaN", Fn::IsNan},
                                    {"Floor", Fn::Floor},
                                    {"Ceil", Fn::Ceil},
                                    {"Round", Fn::Round},
                                    {"Sqrt", Fn::Sqrt},
                                    {"Exp", Fn::Exp},
                                    {"Log", Fn::Log},
                                    {"Sin", Fn::Sin},
                                    {"Cos", Fn::Cos},
                                    {"Tanh", Fn::Tanh},
                                    {"Erf", Fn::Erf},
                                    {"Sigmoid", Fn::Sigmoid},
                                    {"Relu", Fn::Relu},
                                    {"com.microsoft.Gelu", Fn::Gelu}})
    ops[name] = [fn](Node &n) {
      n.input(0);
      return n.combine(
          fn, llvm::map_to_vector(llvm::seq(n.inputs.size()),
                                  [&](size_t i) { return n.input(i); }));
    };
  for (auto [name, fn] : {Entry{"Greater", Fn::Lt}, {"GreaterOrEqual", Fn::Le}})
    ops[name] = [fn](Node &n) {
      return n.combine(fn, {n.input(1), n.input(0)});
    };
  for (auto [name, fn] : {Entry{"BitwiseAnd", Fn::And},
                          {"BitwiseOr", Fn::Or},
                          {"BitwiseXor", Fn::Xor}})
    ops[name] = [fn](Node &n) {
      return n.combine(fn, {n.input(0), n.input(1)});
    };
  ops["BitwiseNot"] = [](Node &n) {
    Value ones = n.cast(n.scalar(Dim(-1), n.builder.getI64Type()),
                        getElement(n.input(0)));
    return n.map(Fn::Xor, {n.input(0), ones});
  };
}

static Value fold(Node &n, Fn fn) {
  Value result = n.input(0);
  for (size_t i = 1; i < n.inputs.size(); ++i)
    result = n.combine(fn, {result, n.input(i)});
  return result;
}

/// An i64 to the power of another, by squaring. It wraps, and a negative power
/// is truncated.
static Value raiseInteger(Node &n, Value base, Value exponent) {
  // Only the powers of -1, 0 and 1 fit past 63, and those go by parity.
  Value rest = n.map(Fn::Abs, exponent);
  rest = n.map(Fn::Min, {rest, n.add(n.map(Fn::Rem, {rest, 2}), 62)});
  Value power = n.scalar(Dim(1), getElement(base)), square = base;
  for (int bit = 0; bit < 6 && getSplat(rest) != 0; ++bit) {
    Value isSet = n.equal(n.map(Fn::Rem, {rest, 2}), 1);
    power = n.combine(Fn::Select,
                      {isSet, n.combine(Fn::Mul, {power, square}), power});
    square = n.mul(square, square);
    rest = n.div(rest, 2);
  }
  Value isWhole = n.combine(
      Fn::Or, {n.less(-1, exponent), n.equal(n.map(Fn::Abs, base), 1)});
  return n.select(isWhole, power, 0);
}

static Value importPow(Node &n) {
  Value base = n.input(0), exponent = n.input(1);
  if (isFloat(base))
    return n.combine(Fn::Pow, {base, n.cast(exponent, getElement(base))});
  Value power = raiseInteger(n, n.toI64(base), n.toI64(exponent));
  if (isFloat(exponent)) {
    Type f64 = n.builder.getF64Type();
    Value real = n.combine(Fn::Pow, {n.cast(base, f64), n.cast(exponent, f64)});
    power = n.select(n.equal(exponent, n.map(Fn::Floor, exponent)), power,
                     n.toI64(real));
  }
  return n.cast(power, getElement(base));
}

/// A size that may be negative truncates, which takes a shortcut to undo.
static Value divide(Node &n, Fn fn) {
  Value result = n.combine(fn, {n.input(0), n.input(1)});
  if (isFloat(result) || !evaluateAll(result))
    return result;
  for (const Dim &dividend : evaluateSizes(n, n.input(0)).value_or(Shape()))
    n.takesShortcut(dividend);
  Shape sizes = n.toDims(result);
  return n.constant(SmallVector<Scalar>(sizes.begin(), sizes.end()),
                    getShape(result), getElement(result));
}

static Value importMod(Node &n) {
  if (n.getInt("fmod", 0))
    return divide(n, Fn::Rem);
  // The result takes the divisor's sign.
  Value divisor = n.input(1);
  Value rest = n.combine(Fn::Rem, {n.input(0), divisor});
  if (!isFloat(rest) && evaluateAll(rest)) {
    Shape shape = getShape(rest);
    Shape a = n.toDims(n.broadcast(n.input(0), shape));
    Shape b = n.toDims(n.broadcast(divisor, shape));
    SmallVector<Scalar> sizes;
    for (auto [x, y] : llvm::zip(a, b))
      if (y != 0 && y.isNonNegative())
        sizes.push_back(floorMod(x, y));
    if (sizes.size() == a.size())
      return n.constant(sizes, shape, getElement(rest));
  }
  Value differs = n.map(Fn::Xor, {n.less(rest, 0), n.less(divisor, 0)});
  Value wraps = n.map(Fn::And, {differs, n.map(Fn::Not, n.equal(rest, 0))});
  return n.select(wraps, n.add(rest, divisor), rest);
}

static Value importClip(Node &n) {
  Value x = n.input(0);
  if (Value low = n.optional(1))
    x = n.map(Fn::Max, {x, low});
  return n.optional(2) ? n.map(Fn::Min, {x, n.input(2)}) : x;
}

static Value importIsInf(Node &n) {
  bool negative = n.getInt("detect_negative", 1),
       positive = n.getInt("detect_positive", 1);
  Value below = n.equal(n.input(0), negative ? -HUGE_VAL : std::nan(""));
  return n.map(
      Fn::Or, {below, n.equal(n.input(0), positive ? HUGE_VAL : std::nan(""))});
}

/// Whether the node trains is left to training itself, which then finds the
/// ratio in a model that was saved for inference too.
static Results importDropout(Node &n) {
  bool isSeeded = n.find<int64_t>("seed").has_value();
  Value x = n.input(0), kept = n.scalar(Dim(1), n.builder.getI1Type());
  std::optional<double> ratio =
      n.optional(1) ? getSplat(n.input(1)) : n.getFloat("ratio", 0.5);
  bool isUsable = ratio && 0 <= *ratio && *ratio < 1;
  require(isUsable || !n.optional(2) || getSplat(n.input(2)) == 0,
          "expected a constant ratio in [0, 1) in training mode");
  require(!isSeeded || ratio == 0 || !n.optional(2) ||
              getSplat(n.input(2)) == 0,
          "a seed in training mode is not supported");
  if (isUsable && *ratio > 0)
    x = n.map(Fn::Dropout, {x, *ratio});
  return {x, n.broadcast(kept, getShape(x))};
}

/// log(1 + x), corrected for what the sum loses of a small x.
static Value logOfOnePlus(Node &n, Value x) {
  Value sum = n.add(x, 1.0);
  return n.add(n.map(Fn::Log, sum), n.div(n.sub(x, n.sub(sum, 1.0)), sum));
}

static Value softplus(Node &n, Value x) {
  Value tail = n.map(Fn::Exp, n.map(Fn::Neg, n.map(Fn::Abs, x)));
  return n.add(n.map(Fn::Relu, x), logOfOnePlus(n, tail));
}

static Value hardSigmoid(Node &n, double alpha, double beta) {
  return n.clamp(n.add(n.mul(n.input(0), alpha), beta), 0.0, 1.0);
}

static void registerActivations(Registry &ops) {
  auto below = [](Node &n, Value negative) {
    return n.select(n.less(n.input(0), 0), negative, n.input(0));
  };
  ops["Gelu"] = [](Node &n) {
    bool exact = n.getChoice("approximate", {"none", "tanh"}) == "none";
    return n.map(exact ? Fn::Gelu : Fn::GeluTanh, n.input(0));
  };
  ops["LeakyRelu"] = [=](Node &n) {
    return below(n, n.mul(n.input(0), n.getFloat("alpha", 0.01)));
  };
  ops["PRelu"] = [=](Node &n) {
    return below(n, n.mul(n.input(0), n.input(1)));
  };
  ops["Elu"] = [=](Node &n) {
    Value decay = n.sub(n.map(Fn::Exp, n.input(0)), 1.0);
    return below(n, n.mul(decay, n.getFloat("alpha", 1)));
  };
  ops["Softplus"] = [](Node &n) { return softplus(n, n.input(0)); };
  ops["Mish"] = [](Node &n) {
    return n.mul(n.input(0), n.map(Fn::Tanh, softplus(n, n.input(0))));
  };
  ops["HardSigmoid"] = [](Node &n) {
    return hardSigmoid(n, n.getFloat("alpha", 0.2), n.getFloat("beta", 0.5));
  };
  ops["HardSwish"] = [](Node &n) {
    return n.mul(n.input(0), hardSigmoid(n, 1.0 / 6, 0.5));
  };
  ops["com.microsoft.BiasGelu"] = [](Node &n) {
    return n.map(Fn::Gelu, n.add(n.input(0), n.input(1)));
  };
  ops["com.microsoft.FastGelu"] = [](Node &n) {
    return n.map(Fn::GeluTanh, n.addOptional(n.input(0), n.optional(1)));
  };
  for (auto [name, alpha] :
       {std::pair("Swish", 1.0), {"com.microsoft.QuickGelu", 1.702}})
    ops[name] = [alpha](Node &n) {
      Value scaled = n.mul(n.input(0), n.getFloat("alpha", alpha));
      return n.mul(n.input(0), n.map(Fn::Sigmoid, scaled));
    };
}

void importer::registerElementwiseOps(Registry &ops) {
  registerFunctions(ops);
  registerActivations(ops);
  ops["Min"] = [](Node &n) { return fold(n, Fn::Min); };
  ops["Max"] = [](Node &n) { return fold(n, Fn::Max); };
  ops["Sum"] = [](Node &n) { return fold(n, Fn::Add); };
  ops["Mean"] = [](Node &n) {
    return n.div(fold(n, Fn::Add), n.inputs.size());
  };
  ops["Pow"] = importPow;
  ops["Div"] = [](Node &n) { return divide(n, Fn::Div); };
  ops["Mod"] = importMod;
  ops["Clip"] = importClip;
  ops["IsInf"] = importIsInf;
  ops["Reciprocal"] = [](Node &n) { return n.div(1.0, n.input(0)); };
  ops["Sign"] = [](Node &n) {
    Value x = n.input(0), atMostZero = n.select(n.less(x, 0), -1, x);
    return n.select(n.less(0, x), 1, atMostZero);
  };
  ops["Identity"] = [](Node &n) { return n.input(0); };
  ops["Dropout"] = importDropout;
  // `saturate` matters only for 8-bit floats, which are refused.
  ops["Cast"] = [](Node &n) {
    n.find<int64_t>("saturate");
    return n.cast(n.input(0), n.toElementType(n.get<int64_t>("to")));
  };
  ops["CastLike"] = [](Node &n) {
    n.find<int64_t>("saturate");
    return n.cast(n.input(0), getElement(n.input(1)));
  };
}
