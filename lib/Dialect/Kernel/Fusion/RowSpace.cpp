//===- RowSpace.cpp - The rows that a kernel covers -----------------------===//

#include "RowSpace.h"

using namespace mod;
using namespace mod::kernel;
using mlir::Value;
using nn::getShape;
using Scalars = Elements::Scalars;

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

RowSpace RowSpace::along(const Host &host, mlir::Operation *op,
                         const Dim &extent) {
  RouteOp route = host.findRouteIn(extent);
  if (!route)
    return {extent, route};
  Shape shape = getShape(route.getRows());
  std::optional<Dim> others = extent.divideExactly(product(shape));
  require(others && !host.findRouteIn(*others), nn::describe(op),
          " sums over the slots of a route, but not sequence by sequence");
  shape.push_back(*others);
  return {shape, route};
}

Val RowSpace::getLimit(Elements &elements, const Dim &batch) const {
  if (!route)
    return elements.compute(rows);
  Index first = getIndex(batch, 0);
  Val count = elements.at(route->getResult(1), first[0]) +
              elements.compute(shape[1] - nn::getDim(route->getResult(0), 1));
  if (batchAxes == 1)
    return count * elements.compute(floorDiv(rows, shape[1]));
  Val isUsed = elements.compute(first[1]) < count;
  return select(isUsed, elements.compute(rows), 0);
}

void RowSpace::defineLimit(Elements &elements, mlir::Region &region) const {
  elements.define(region, batches, [&](Index batch) -> Scalars {
    return {getLimit(elements, batch[0])};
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

RowsOp kernel::buildMap(Host &host, Elements &elements, Shape shape,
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

RowsOp kernel::buildCopy(Host &host, Value tensor, Value buffer,
                         RouteOp route) {
  Elements elements(host);
  Shape shape = getShape(tensor);
  return buildMap(host, elements, shape, route, [&](Index index) {
    elements.store(elements.at(tensor, index), buffer, linearize(index, shape));
  });
}
