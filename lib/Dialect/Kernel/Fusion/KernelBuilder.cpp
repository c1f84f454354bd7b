//===- KernelBuilder.cpp - The kernel of one group ------------------------===//

#include "KernelBuilder.h"

#include "Functions.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mod/Dialect/NN/Evaluate.h"

using namespace mod;
using namespace mod::kernel;
using mlir::Operation;
using mlir::Value;
using nn::getDim;
using nn::getShape;
using nn::Reduction;
using Scalars = Elements::Scalars;
namespace math = mlir::math;

//===----------------------------------------------------------------------===//
// Rows
//===----------------------------------------------------------------------===//

RowSpace::RowSpace(ArrayRef<Dim> shape, RouteOp route)
    : RowSpace(shape, route, route ? 1 : 0) {}

RowSpace::RowSpace(ArrayRef<Dim> shape, RouteOp route, size_t batchAxes)
    : shape(shape), route(route), batchAxes(batchAxes),
      batches(product(shape.take_front(batchAxes))),
      rows(product(shape.drop_front(batchAxes))) {}

Index RowSpace::getIndex(const Dim &batch, const Dim &row) const {
  Index index = delinearize(batch, ArrayRef(shape).take_front(batchAxes));
  index.append(delinearize(row, ArrayRef(shape).drop_front(batchAxes)));
  return index;
}

void RowSpace::defineLimit(Elements &elements, mlir::Region &region) const {
  elements.define(region, batches, [&](Index batch) -> Scalars {
    if (!route)
      return {elements.compute(rows)};
    Index first = getIndex(batch[0], 0);
    Val count = elements.at(route->getResult(1), first[0]);
    if (batchAxes == 1)
      return {count * elements.compute(floorDiv(rows, shape[1]))};
    Val isUsed = elements.compute(first[1]) < count;
    return {select(isUsed, elements.compute(rows), 0)};
  });
}

RowsOp RowSpace::build(Host &host, Elements &elements,
                       function_ref<void(Index)> body) const {
  Value batchCount = host.getSize(batches);
  auto op = RowsOp::create(host.getBuilder(), batchCount, host.getSize(rows));
  defineLimit(elements, op.getLimit());
  elements.define(op.getBody(), {batches, rows}, [&](Index i) {
    body(getIndex(i[0], i[1]));
    return Scalars();
  });
  return op;
}

static Index withAxis(Index index, int64_t axis, const Dim &position) {
  index[axis] = position;
  return index;
}

/// Appends a kernel that runs `body` on every index of `shape`.
static RowsOp buildMap(Host &host, Elements &elements, Shape shape,
                       RouteOp route, function_ref<void(Index)> body) {
  int64_t axis = int64_t(shape.size()) - 1;
  while (axis >= 0 && shape[axis] == 1)
    --axis;
  if (axis < (route ? 2 : 0))
    return RowSpace(shape, route).build(host, elements, body);
  return RowSpace(withAxis(shape, axis, 1), route)
      .build(host, elements, [&](Index row) {
        elements.sweep(shape[axis],
                       [&](const Dim &i) { body(withAxis(row, axis, i)); });
      });
}

RowsOp kernel::buildCopy(Host &host, Value tensor, Value buffer) {
  Elements elements(host);
  Shape shape = getShape(tensor);
  return buildMap(host, elements, shape, {}, [&](Index index) {
    elements.store(elements.at(tensor, index), buffer, linearize(index, shape));
  });
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

namespace {
class KernelBuilder {
public:
  KernelBuilder(Host &host, const Group &group, TileMaps &tileMaps)
      : host(host), group(group), tileMaps(tileMaps), e(host) {}
  void build();

private:
  void build(nn::MatMulOp op);
  void build(nn::AttentionOp op);
  void build(nn::NormOp op);
  void build(nn::SoftmaxOp op);
  void build(nn::ArgSortOp op);
  void build(nn::PutOp op);
  void build(RouteOp op);
  void buildElementwise(Operation *op);

  /// The route whose unused slots a kernel over `shape` may skip, or null.
  RouteOp findRoute(ArrayRef<Dim> shape) const;
  /// The rows of `tensor` along `axis`.
  RowSpace getRowsAlong(Value tensor, int64_t axis) const;
  /// Runs the epilogue on an element of the dominant op, and stores it.
  void finish(Index index, Val element);
  void store(Index index);

  Host &host;
  const Group &group;
  TileMaps &tileMaps;
  Elements e;
  SmallVector<Value> buffers;
};
} // namespace

RouteOp KernelBuilder::findRoute(ArrayRef<Dim> shape) const {
  bool fillsOutput =
      group.isReturned && !llvm::isa<ScatterAddOp>(group.getRoot());
  RouteOp route =
      shape.size() > 1 && !fillsOutput ? host.findRoute(shape[1]) : RouteOp();
  return route && getDim(route.getRows(), 0) == shape[0] ? route : RouteOp();
}

RowSpace KernelBuilder::getRowsAlong(Value tensor, int64_t axis) const {
  Shape shape = withAxis(getShape(tensor), axis, 1);
  return {shape, findRoute(shape)};
}

void KernelBuilder::store(Index index) {
  Value root = group.getRoot()->getResult(0);
  auto scatter = root.getDefiningOp<ScatterAddOp>();
  if (!scatter)
    return e.store(e.at(root, index), buffers[0],
                   linearize(index, getShape(root)));
  Val update = e.at(scatter.getUpdates(), index);
  if (scatter.getGates())
    update = update * e.at(scatter.getGates(), ArrayRef(index).take_front(2));
  index[1] = e.getRow(scatter.getRoute(), index[0], index[1]);
  e.store(e.at(scatter.getBase(), index) + update, buffers[0],
          linearize(index, getShape(root)));
}

void KernelBuilder::finish(Index index, Val element) {
  e.bind(group.getDominant()->getResult(0), index, element);
  for (Operation *view : llvm::make_filter_range(group.ops, nn::isView)) {
    Value input = view->getOperand(0), result = view->getResult(0);
    element = e.at(input, index);
    auto transpose = llvm::dyn_cast<nn::TransposeOp>(view);
    index = transpose
                ? mlir::applyPermutation(index, transpose.getPermutation())
                : nn::reshapeIndex(index, getShape(input), getShape(result));
    e.bind(result, index, element);
  }
  store(index);
}

void KernelBuilder::build(nn::MatMulOp op) {
  Shape shape = getShape(op.getResult());
  Dim columns = shape.pop_back_val(), depth = getDim(op.getLhs(), -1);
  Value packed = host.findPacked(op.getRhs());
  RowSpace space = packed ? RowSpace(shape, findRoute(shape))
                          : RowSpace(shape, findRoute(shape), shape.size() - 1);
  auto sizes =
      llvm::map_to_vector(Shape{space.batches, space.rows, columns, depth},
                          [&](const Dim &size) { return host.getSize(size); });
  auto kernel = MatMulOp::create(host.getBuilder(), sizes[0], sizes[1],
                                 sizes[2], sizes[3], packed);
  auto getIndex = [&](ArrayRef<Dim> i) {
    Index index = space.getIndex(i[0], i[1]);
    index.push_back(i[2]);
    return index;
  };
  space.defineLimit(e, kernel.getLimit());
  e.define(kernel.getLhs(), {space.batches, space.rows, depth},
           [&](Index i) -> Scalars {
             return {e.atBroadcast(op.getLhs(), getIndex(i))};
           });
  if (!packed)
    e.define(kernel.getRhs(), {space.batches, depth, columns},
             [&](Index i) -> Scalars {
               Index index = getIndex({i[0], 0, i[2]});
               index.end()[-2] = i[1];
               return {e.atBroadcast(op.getRhs(), index)};
             });
  e.define(kernel.getEpilogue(), {space.batches, space.rows, columns},
           [&](Index i) {
             finish(getIndex(i), e.addArgument());
             return Scalars();
           });
}

void KernelBuilder::build(nn::AttentionOp op) {
  Shape q = getShape(op.getQuery()), v = getShape(op.getValue());
  auto sizes =
      llvm::map_to_vector(Shape{q[0], q[1], v[1]},
                          [&](const Dim &size) { return host.getSize(size); });
  auto fixed = [](const Dim &size) { return size.getConstant().value_or(0); };
  auto kernel = AttentionOp::create(
      host.getBuilder(), sizes[0], sizes[1], sizes[2], fixed(q[2]), fixed(v[2]),
      fixed(q[3]), fixed(v[3]), op.getScale(), op.getSoftcapAttr());
  defineMasking(host, e, op, kernel, tileMaps);
  mlir::Region *regions[] = {&kernel.getQuery(), &kernel.getKey(),
                             &kernel.getValue()};
  for (auto [region, operand] : llvm::zip(regions, op.getOperands()))
    e.define(*region, getShape(operand),
             [&](Index i) -> Scalars { return {e.at(operand, i)}; });
  e.define(kernel.getEpilogue(), getShape(op.getResult()), [&](Index i) {
    finish(i, e.addArgument());
    return Scalars();
  });
}

void KernelBuilder::build(nn::NormOp op) {
  int64_t axis = nn::getRank(op) - 1;
  Dim width = getDim(op, axis);
  getRowsAlong(op, axis).build(host, e, [&](Index row) {
    auto input = [&](const Dim &i) {
      return e.at(op.getInput(), withAxis(row, axis, i));
    };
    Val mean = op.getKind() == nn::Norm::Layer
                   ? e.reduce(Reduction::Mean, width, input)
                   : Val();
    auto centred = [&](const Dim &i) {
      return mean ? input(i) - mean : input(i);
    };
    Val variance = e.reduce(Reduction::Mean, width, [&](const Dim &i) {
      Val x = centred(i);
      return x * x;
    });
    Val factor =
        1.0 /
        (variance + op.getEpsilon().convertToDouble()).apply<math::SqrtOp>();
    e.sweep(width, [&](const Dim &i) {
      Val y = centred(i) * factor;
      y = op.getScale() ? y * e.at(op.getScale(), i) : y;
      finish(withAxis(row, axis, i),
             op.getBias() ? y + e.at(op.getBias(), i) : y);
    });
  });
}

void KernelBuilder::build(nn::SoftmaxOp op) {
  int64_t axis = op.getAxis();
  Dim width = getDim(op, axis);
  getRowsAlong(op, axis).build(host, e, [&](Index row) {
    auto input = [&](const Dim &i) {
      return e.at(op.getInput(), withAxis(row, axis, i));
    };
    Val largest = e.reduce(Reduction::Max, width, input);
    auto weight = [&](const Dim &i) {
      return (input(i) - largest).apply<math::ExpOp>();
    };
    Val factor = 1.0 / e.reduce(Reduction::Sum, width, weight);
    e.sweep(width, [&](const Dim &i) {
      finish(withAxis(row, axis, i), weight(i) * factor);
    });
  });
}

/// Counts the elements ahead of each one: quadratic, but sorts here are short.
void KernelBuilder::build(nn::ArgSortOp op) {
  Shape shape = getShape(op.getResult());
  int64_t axis = op.getAxis();
  RowSpace(shape, findRoute(withAxis(shape, axis, 1)))
      .build(host, e, [&](Index index) {
        auto key = [&](const Dim &i) {
          Val x = e.at(op.getInput(), withAxis(index, axis, i));
          return x.isFloat() ? select(equal(x, x), x, -HUGE_VAL) : x;
        };
        Val own = key(index[axis]), position = e.compute(index[axis]);
        Val rank = e.reduce(Reduction::Sum, shape[axis], [&](const Dim &i) {
          Val other = key(i), isEarlier = e.compute(i) < position;
          Val isAhead = other > own;
          return select(isAhead | (equal(other, own) & isEarlier), 1, 0);
        });
        e.store(
            position, buffers[0],
            linearize(withAxis(index, axis, e.name(rank, shape[axis])), shape));
      });
}

void KernelBuilder::build(nn::PutOp op) {
  buildCopy(host, op.getInput(), buffers[0]);
  Shape shape = getShape(op.getResult());
  buildMap(host, e, getShape(op.getUpdates()), {}, [&](Index i) {
    Dim row = e.getIndex(op, i[0], shape[0]);
    e.store(e.at(op.getUpdates(), i), buffers[0],
            linearize({row, i[1]}, shape));
  });
}

void KernelBuilder::build(RouteOp op) {
  Shape shape = getShape(op.getScores());
  auto sizes =
      llvm::map_to_vector(Shape{shape[0], shape[1], op.getSlots()},
                          [&](const Dim &size) { return host.getSize(size); });
  Capacity capacity = Capacity::parse(op.getCapacity());
  auto kernel =
      SelectOp::create(host.getBuilder(), op.getSelect(), sizes[0], sizes[1],
                       sizes[2], buffers[0], buffers[1], capacity.numerator,
                       capacity.denominator, op.getKeepFirst());
  e.define(kernel.getToken(), shape, [&](Index i) -> Scalars {
    return {e.at(op.getScores(), i),
            op.getReal() ? e.at(op.getReal(), i)
                         : e.constant(host.getBuilder().getI1Type(), 1)};
  });
}

void KernelBuilder::buildElementwise(Operation *op) {
  Shape shape = getShape(llvm::isa<ScatterAddOp>(op) ? op->getOperand(0)
                                                     : op->getResult(0));
  auto body = [&](Index index) { store(std::move(index)); };
  if (group.reduces || llvm::isa<nn::CumSumOp>(op))
    RowSpace(shape, findRoute(shape)).build(host, e, body);
  else
    buildMap(host, e, shape, findRoute(shape), body);
}

void KernelBuilder::build() {
  Operation *root = group.getRoot(), *dominant = group.getDominant();
  host.getBuilder().setLoc(dominant->getLoc());
  for (Value result : root->getResults()) {
    mlir::Type element = nn::getElement(result);
    if (element.isFloat() && !group.isReturned)
      element = group.feedsOnlyProducts ? host.getOperandType()
                                        : getScalarType(element);
    buffers.push_back(host.allocate(product(getShape(result)), element));
  }
  if (auto scatter = llvm::dyn_cast<ScatterAddOp>(root))
    buildCopy(host, scatter.getBase(), buffers[0])
        .setCopy(bool(host.findBuffer(skipReshapes(scatter.getBase()))));

  if (isDotProduct(dominant))
    buildElementwise(dominant);
  else
    llvm::TypeSwitch<Operation *>(dominant)
        .Case<nn::MatMulOp, nn::AttentionOp, nn::NormOp, nn::SoftmaxOp,
              nn::ArgSortOp, nn::PutOp, RouteOp>([&](auto op) { build(op); })
        .Default([&](Operation *op) { buildElementwise(op); });
  for (auto [result, buffer] : llvm::zip(root->getResults(), buffers))
    host.setBuffer(result, buffer);
}

void kernel::buildKernel(Host &host, const Group &group, TileMaps &tileMaps) {
  KernelBuilder(host, group, tileMaps).build();
}
