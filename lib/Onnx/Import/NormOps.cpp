//===- NormOps.cpp - Normalisations, plain and fused ----------------------===//

#include "Node.h"

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;

/// Normalises the axes from `axis` on. `scale` and `bias` broadcast, or are
/// null.
static Value normalize(Node &n, Norm kind, Value x, int64_t axis, Value scale,
                       Value bias, double epsilon) {
  Shape shape = getShape(x);
  axis = normalizeAxis(axis, getRank(x));
  Value rows = n.reshapeAxes(x, axis, getRank(x),
                             product(ArrayRef(shape).drop_front(axis)));
  // --nn-raise moves the scale and the bias into the norm where they fit.
  Value y = n.reshape(n.norm(kind, rows, {}, {}, epsilon), shape);
  if (scale)
    y = n.combine(Fn::Mul, {n.cast(y, getElement(scale)), scale});
  return n.addOptional(y, bias);
}

static Value importNorm(Node &n, Norm kind) {
  n.find<int64_t>("stash_type"); // Statistics are always f32.
  return normalize(n, kind, n.input(0), n.getInt("axis", -1), n.input(1),
                   n.optional(2), n.getFloat("epsilon", 1e-5));
}

static Results importLayerNorm(Node &n) {
  Results results = importNorm(n, Norm::Layer);
  if (n.outputCount == 1)
    return results;
  Value x = n.toF32(n.input(0));
  int64_t rank = getRank(x), axis = normalizeAxis(n.getInt("axis", -1), rank);
  auto average = [&](Value value) {
    for (int64_t along = rank; along-- > axis;)
      value = n.reduce(Reduction::Mean, value, along);
    return value;
  };
  Value mean = average(x), centred = n.sub(x, mean);
  Value variance =
      n.add(average(n.mul(centred, centred)), n.getFloat("epsilon", 1e-5));
  results.append({mean, n.div(1.0, n.map(Fn::Sqrt, variance))});
  return results;
}

/// Views a vector so that it runs along the channels of `x`.
static Value alongChannels(Node &n, Value vector, Value x) {
  require(getRank(x) >= 2, "expected an input with channels");
  return n.reshapeAxes(vector, 1, 1, Shape(getRank(x) - 2, 1));
}

static Value importGroupNorm(Node &n, const Dim &groups) {
  Value x = n.input(0);
  Value grouped =
      n.reshapeAxes(x, 1, 2, {groups, floorDiv(getDim(x, 1), groups)});
  Value y = normalize(n, Norm::Layer, grouped, 2, {}, {},
                      n.getFloat("epsilon", 1e-5));
  // Opset 18 has a scale per group; later ones have one per channel.
  if (getDim(n.input(1), 0) != groups)
    y = n.reshape(y, getShape(x));
  y = n.mul(y, alongChannels(n, n.input(1), y));
  return n.reshape(n.add(y, alongChannels(n, n.input(2), y)), getShape(x));
}

static Value importBatchNorm(Node &n) {
  n.expect("training_mode", 0);
  require(n.outputCount == 1, "more outputs than one mean training mode, which "
                              "is not supported");
  n.find<double>("momentum"); // For training only.
  Value x = n.input(0);
  Value deviation =
      n.map(Fn::Sqrt, n.add(n.input(4), n.getFloat("epsilon", 1e-5)));
  Value centred = n.sub(x, alongChannels(n, n.input(3), x));
  Value scaled =
      n.mul(centred, alongChannels(n, n.div(n.input(1), deviation), x));
  return n.add(scaled, alongChannels(n, n.input(2), x));
}

/// These straddle two blocks: they end one's residual, and begin the next.
static Results importSkipNorm(Node &n, Norm kind) {
  bool centred = kind == Norm::Layer;
  Value update = n.input(0), skip = n.input(1),
        bias = n.optional(centred ? 4 : 3);
  // The bias belongs to the projection, which may be either input.
  if (skip.getDefiningOp<MatMulOp>())
    std::swap(update, skip);
  Value sum = n.combine(Fn::Add, {n.addOptional(update, bias), skip});
  Value y =
      normalize(n, kind, sum, -1, n.input(2), centred ? n.optional(3) : Value(),
                n.getFloat("epsilon", 1e-12));
  return {y, Value(), Value(), sum};
}

static Results importEmbedNorm(Node &n) {
  n.find<int64_t>(
      "mask_index_type"); // Whether there is a mask: the inputs say.
  Value ids = n.input(0), positions = n.optional(8);
  Value sum = n.take(n.input(2), ids, 0);
  if (!positions)
    positions = n.iota(getDim(ids, 1));
  sum = n.combine(Fn::Add, {sum, n.take(n.input(3), positions, 0)});
  if (n.optional(1))
    sum = n.combine(Fn::Add, {sum, n.take(n.input(4), n.input(1), 0)});
  Value y = normalize(n, Norm::Layer, sum, -1, n.input(5), n.input(6),
                      n.getFloat("epsilon", 1e-12));
  Value mask = n.optional(7);
  if (!mask)
    mask = n.zerosLike(ids);
  return {y, n.squeeze(n.reduce(Reduction::Sum, mask, 1), 1), sum};
}

void importer::registerNormOps(Registry &ops) {
  ops["LayerNormalization"] = importLayerNorm;
  for (StringRef name : {"RMSNormalization", "SimplifiedLayerNormalization"})
    ops[name] = [](Node &n) { return importNorm(n, Norm::Rms); };
  ops["InstanceNormalization"] = [](Node &n) {
    return importGroupNorm(n, getDim(n.input(0), 1));
  };
  ops["GroupNormalization"] = [](Node &n) {
    n.find<int64_t>("stash_type");
    return importGroupNorm(n, n.get<int64_t>("num_groups"));
  };
  ops["BatchNormalization"] = importBatchNorm;
  ops["com.microsoft.SkipLayerNormalization"] = [](Node &n) {
    return importSkipNorm(n, Norm::Layer);
  };
  ops["com.microsoft.SkipSimplifiedLayerNormalization"] = [](Node &n) {
    return importSkipNorm(n, Norm::Rms);
  };
  ops["com.microsoft.EmbedLayerNormalization"] = importEmbedNorm;
}
