//===- Router.cpp - Scores, gates and real tokens -------------------------===//

#include "Router.h"

#include "RoutedClone.h"

#include <numbers>
#include <random>

using namespace mod;
using namespace mod::nn;
using mlir::Value;

static constexpr double twoPi = 2 * std::numbers::pi;
static constexpr double rmsEpsilon = 1e-6;

/// N(0, 1/width), by Box and Muller: the standard's distributions differ from
/// one library to the next, though its engines do not.
static HostTensor drawWeights(std::mt19937_64 &engine, int64_t width) {
  auto uniform = [&] { return (double(engine() >> 11) + 0.5) * 0x1p-53; };
  std::string bytes(width * sizeof(float), 0);
  for (int64_t i = 0; i < width; ++i) {
    double radius = std::sqrt(-2 * std::log(uniform()) / double(width));
    storeFloat(DType::F32, &bytes[i * sizeof(float)],
               radius * std::cos(twoPi * uniform()));
  }
  return {DType::F32, width, std::move(bytes)};
}

/// Gaussian scores from a hash of the sequence and the position. It is made of
/// plain arithmetic, so that ONNX Runtime draws the same ones.
static Value buildRandomScores(Builder &b, Value x, std::mt19937_64 &engine) {
  constexpr int64_t prime = INT32_MAX;
  auto draw = [&] { return int64_t(engine() % prime); };
  auto mix = [&](Value state) {
    return b.map(Fn::Rem, {b.add(b.mul(state, state), draw()), prime});
  };
  Value sequence = b.mul(b.iota(getDim(x, 0), 1), draw());
  Value position = b.mul(b.iota(getDim(x, 1)), draw());
  Value state = b.map(Fn::Rem, {b.add(sequence, position), prime});
  auto uniform = [&] {
    state = mix(mix(state));
    Value bits = b.toF32(b.map(Fn::Rem, {state, 1 << 20}));
    return b.mul(b.add(bits, 0.5), 0x1p-20);
  };
  Value radius = b.map(Fn::Sqrt, b.mul(b.map(Fn::Log, uniform()), -2.0));
  return b.mul(radius, b.map(Fn::Cos, b.mul(uniform(), twoPi)));
}

Value mod::buildScores(Builder &b, Value x, Router router, int64_t block,
                       int64_t seed) {
  std::seed_seq seeds{seed, block};
  std::mt19937_64 engine(seeds);
  if (router == Router::Random)
    return buildRandomScores(b, x, engine);

  std::optional<int64_t> width = getDim(x, 2).getConstant();
  require(width.has_value(), "expected a static width, got ", getDim(x, 2));
  std::string name = toText(routerPrefix, block);
  Value weight = b.weight(name + ".weight", drawWeights(engine, *width));
  Value bias =
      b.weight(name + ".bias", {DType::F32, 1, std::string(sizeof(float), 0)});
  x = b.toF32(x);
  Value scores = b.matmul(x, b.unsqueeze(weight, 1));
  if (router == Router::Normed) {
    Value power = b.reduce(Reduction::Mean, b.mul(x, x), 2);
    scores = b.div(scores, b.map(Fn::Sqrt, b.add(power, rmsEpsilon)));
  }
  return b.add(b.squeeze(scores, 2), bias);
}

Value mod::buildGates(Builder &b, RouteOp route, Gate gate) {
  Value scores =
      GatherOp::create(b.builder, b.loc, route.getScores(), route.getRows());
  if (gate == Gate::Raw)
    return scores;
  Value soft = b.map(Fn::Sigmoid, scores);
  if (gate == Gate::Sigmoid)
    return soft;
  return b.add(b.sub(soft, b.map(Fn::StopGradient, soft)), 1.0);
}

static bool dependsOnInput(Value value) {
  auto isInput = llvm::IsaPred<mlir::BlockArgument>;
  return isInput(value) ||
         llvm::any_of(getAncestors(value), [&](mlir::Operation *op) {
           return llvm::any_of(op->getOperands(), isInput);
         });
}

/// What the first head's `mask` says of each query's own key. With a cache, the
/// queries are the last keys.
static Value getDiagonal(Builder &b, Value mask, const Dim &queries) {
  mask = b.squeeze(b.slice(mask, 1, 0, 1), 1);
  Dim batch = getDim(mask, 0), keys = getDim(mask, 2);
  if (keys == 1)
    return b.squeeze(mask, 2);
  if (getDim(mask, 1) == 1)
    return b.squeeze(b.slice(mask, 2, keys - queries, queries), 1);
  Value own = b.add(b.iota(queries, 1), keys - queries);
  return b.squeeze(b.takeAlong(mask, b.broadcast(own, {batch, queries, 1}), 2),
                   2);
}

Value mod::buildRealTokens(Builder &b, AttentionOp attention,
                           const Dim &batch) {
  Dim length = getDim(attention, 1);
  Value real;
  for (Value mask : attention.getMasks()) {
    if (!dependsOnInput(mask))
      continue;
    Value visible =
        getDiagonal(b, splitMaskBatch(b, attention, mask, batch), length);
    if (isFloat(visible))
      visible = b.less(hidingAddend, visible);
    real = real ? b.map(Fn::And, {real, visible}) : visible;
  }
  return real ? b.broadcast(real, {batch, length}) : real;
}
