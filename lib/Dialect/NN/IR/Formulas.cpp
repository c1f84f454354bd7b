//===- Formulas.cpp - Ops as simpler ones ---------------------------------===//

#include "mod/Dialect/NN/Formulas.h"

using namespace mod;
using namespace mod::nn;
using mlir::Value;

Value nn::expandCodes(Builder &b, Value codes, Value scales, Value zeros,
                      int64_t bits, int64_t block) {
  int64_t last = getRank(codes) - 1;
  if (bits == 4) {
    Value bytes = b.unsqueeze(b.toI64(codes), last + 1);
    Value halves = b.div(bytes, b.add(b.mul(b.iota(2), 15), 1));
    codes = b.reshapeAxes(b.map(Fn::Rem, {halves, 16}), last, last + 2,
                          2 * getDim(codes, last));
  }
  auto spread = [&](Value x) {
    return getDim(x, last) == 1
               ? x
               : b.take(x, b.div(b.iota(getDim(codes, last)), block), last);
  };
  Value steps = b.cast(codes, getElement(scales));
  steps = b.sub(steps, b.cast(spread(zeros), getElement(scales)));
  return b.mul(steps, spread(scales));
}

Value nn::expandRope(Builder &b, RopeOp op) {
  Value x = op.getInput(), straight = b.mul(x, op.getCos());
  Dim half = floorDiv(getDim(x, -1), 2);
  Value high = b.map(Fn::Neg, b.slice(x, -1, half, half));
  Value turned = b.concat({high, b.slice(x, -1, 0, half)}, -1);
  return b.add(straight, b.mul(turned, op.getSin()));
}

Value nn::repeatGroups(Builder &b, Value x, const Dim &heads) {
  Shape shape = getShape(x);
  if (shape[1] == 1 || shape[1] == heads)
    return x;
  shape.insert(shape.begin() + 2, floorDiv(heads, shape[1]));
  return b.reshapeAxes(b.broadcast(b.unsqueeze(x, 2), shape), 1, 3, heads);
}

static Value expandConv(Builder &b, ConvOp op) {
  Shape filter = getShape(op.getFilter()), result = getShape(op.getResult());
  int64_t spatial = int64_t(op.getStrides().size());
  Dim groups = op.getGroups(), features = floorDiv(filter[0], groups);
  Dim depth = product(ArrayRef(filter).drop_front());

  // N, G, C/G, then a pair of axes (which window, where in it) per spatial one.
  Value x = b.reshapeAxes(op.getInput(), 1, 2, {groups, filter[1]});
  SmallVector<int64_t> rows = {1, 0}, columns = {2};
  for (int64_t i = 0; i < spatial; ++i) {
    x = b.windows(x, 3 + 2 * i, filter[i + 2], op.getStrides()[i],
                  op.getDilations()[i]);
    rows.push_back(3 + 2 * i);
    columns.push_back(4 + 2 * i);
  }
  Dim places = product(ArrayRef(result).drop_front(2));
  x = b.transpose(x, llvm::to_vector(llvm::concat<int64_t>(rows, columns)));
  x = b.reshape(x, {groups, result[0] * places, depth});

  Value w = b.reshape(op.getFilter(), {groups, features, depth});
  w = b.swapAxes(groups == 1 ? b.squeeze(w, 0) : w, -1, -2);
  Value y = b.reshape(b.matmul(x, w), {groups, result[0], places, features});
  return b.reshape(b.transpose(y, {1, 0, 3, 2}), result);
}

void nn::decompose(mlir::func::FuncOp model) {
  rewriteEach<RopeOp>(model, expandRope);
  rewriteEach<ConvOp>(model, expandConv);
}
