//===- Caches.cpp - Kernels of a cache ------------------------------------===//
//
// One query has too little work for tiles, and its time goes into reading the
// cache. So a step's attention is a kernel of another kind, which also appends.
//
//===----------------------------------------------------------------------===//

#include "KernelBuilder.h"
#include "ScalarFunctions.h"
#include "mod/Dialect/Kernel/ScoreCap.h"

using namespace mod;
using namespace mod::kernel;
using mlir::Value;
using nn::getDim;
using nn::getShape;

/// The cache whose rows are the keys and then the values of `op`, if nothing
/// else reads it.
static nn::AppendOp findOwnCache(nn::CachedAttentionOp op) {
  nn::AppendOp cache;
  Dim start;
  for (Value part : {op.getKey(), op.getValue()}) {
    auto view = part.getDefiningOp<nn::ReshapeOp>();
    auto slice = view ? view.getInput().getDefiningOp<nn::SliceOp>() : nullptr;
    auto own = slice ? slice.getInput().getDefiningOp<nn::AppendOp>() : nullptr;
    Dim width = getDim(part, 2) * getDim(part, 3);
    if (!own || (cache && own != cache) || !view->hasOneUse() ||
        !slice->hasOneUse() || slice.getStep() != 1 ||
        slice.getStart().getValue()[0] != start ||
        getShape(slice) != Shape{getDim(part, 0), getDim(part, 1), width})
      return {};
    cache = own;
    start = start + width;
  }
  bool isWhole = start == getDim(cache, 2) && cache.getResult().hasNUses(2) &&
                 getDim(cache.getRows(), 1) == getDim(op, 1);
  return isWhole ? cache : nn::AppendOp();
}

/// Whether an attention's kernel does the work of `op`.
static bool isLeftToAttention(nn::AppendOp op) {
  mlir::Operation *user = op;
  while (user && !llvm::isa<nn::CachedAttentionOp>(user))
    user = user->use_empty() ? nullptr : *user->user_begin();
  return user && findOwnCache(llvm::cast<nn::CachedAttentionOp>(user)) == op;
}

void KernelBuilder::storeInCache(nn::AppendOp op, const Index &index) {
  Val before = e.at(op.getLengths(), index[0]);
  Dim offset = e.locate(
      op, {index[0], e.name(before, getDim(op, 1)) + index[1], index[2]});
  e.store(e.at(op.getRows(), index), entry.findBuffer(op.getMemory()), offset);
}

void KernelBuilder::build(nn::AppendOp op) {
  require(bool(entry.findBuffer(op.getMemory())), "expected the memory of ",
          nn::describe(op), " to be an input");
  if (getDim(op.getRows(), 1) == 0 || (entry.isStep() && isLeftToAttention(op)))
    return;
  Shape shape = getShape(op.getRows());
  buildMap(entry, e, shape, findRoute(shape),
           [&](const Index &i) { storeInCache(op, i); });
}

void KernelBuilder::buildStep(nn::CachedAttentionOp op) {
  mlir::ImplicitLocOpBuilder &b = entry.getBuilder();
  mlir::Type f32 = b.getF32Type();
  Shape q = getShape(op.getQuery()), v = getShape(op.getValue());
  Dim batches = q[0], heads = q[2], slots = v[1], groups = v[2];
  auto fixed = [](const Dim &size) { return size.getConstant().value_or(0); };
  Dim parts = batches * ceilDiv(slots, StepLayout::shortestSpan) * heads;
  Value partials =
      entry.allocate(parts * StepLayout{fixed(v[3])}.getPartSize(), f32);
  Value counters = entry.allocateCounters(batches * groups);
  auto sizes = entry.getSizes({batches, slots});
  auto kernel = AttentionStepOp::create(b, sizes[0], sizes[1], partials,
                                        counters, fixed(heads), fixed(groups),
                                        fixed(q[3]), fixed(v[3]));

  nn::AppendOp cache = findOwnCache(op);
  e.define(kernel.getLimit(), batches, [&](Index i) -> Scalars {
    // A sequence whose token skips the block has no keys.
    Val keys = e.at(op.getLengths(), i[0]);
    if (RouteOp route = entry.findRoute(q[1]))
      keys = keys * e.at(route.getCounts(), i[0]);
    return {keys, cache ? e.at(cache.getLengths(), i[0]) : keys};
  });
  auto defineAppend = [&](mlir::Region &region, const Dim &start,
                          const Dim &width) {
    e.define(region, {batches, groups, width}, [&](Index i) {
      storeInCache(cache, {i[0], 0, start + i[1] * width + i[2]});
      return Scalars();
    });
  };
  if (cache) {
    defineAppend(kernel.getAppendKey(), 0, q[3]);
    defineAppend(kernel.getAppendValue(), groups * q[3], v[3]);
  }
  e.define(kernel.getQuery(), {batches, heads, q[3]}, [&](Index i) -> Scalars {
    return {castScalar(e.at(op.getQuery(), {i[0], 0, i[1], i[2]}), f32)};
  });
  defineLoad(kernel.getKey(), op.getKey());
  defineLoad(kernel.getValue(), op.getValue());
  e.define(kernel.getScore(), {batches, heads, slots}, [&](Index i) -> Scalars {
    Val score =
        ScoreCap(op).apply(e.addArgument(), op.getScale().convertToDouble());
    SmallVector<Value> masks = op.getMasks();
    auto [addend, isScored] = MaskElement(e, masks, {i[0], i[1], 0, i[2]}, b);
    return {select(isScored, score, 0) + addend};
  });
  if (op.getSinks())
    e.define(kernel.getSink(), {batches, heads}, [&](Index i) -> Scalars {
      return {castScalar(e.at(op.getSinks(), i[1]), f32)};
    });
  e.define(kernel.getEpilogue(), {batches, heads, v[3]}, [&](Index i) {
    finish({i[0], 0, i[1], i[2]}, e.addArgument());
    return Scalars();
  });
}
