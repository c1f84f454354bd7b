//===- Tile.cpp - Tiles in vector registers -------------------------------===//

#include "Cpu.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

Tile Tile::zeros(Function &f, TileShape shape) {
  return {shape, Vals(shape.rows * shape.vectors, f.e.real(0, f.isa.lanes))};
}

Tile Tile::load(Function &f, TileShape shape, Memory from, int64_t stride) {
  Vals values;
  for (int64_t row = 0; row < shape.rows; ++row)
    for (int64_t i = 0; i < shape.vectors; ++i)
      values.push_back(
          (from + (row * stride + i * f.isa.lanes)).load(f.isa.lanes));
  return {shape, values};
}

void Tile::store(Memory to, int64_t stride) const {
  for (int64_t i = 0; Val value : values) {
    (to + (i / shape.vectors * stride + i % shape.vectors * value.getLanes()))
        .store(value);
    ++i;
  }
}

void Tile::addProduct(Memory column, int64_t stride, Memory row) {
  int64_t lanes = values[0].getLanes();
  Vals right;
  for (int64_t i = 0; i < shape.vectors; ++i)
    right.push_back((row + i * lanes).load(lanes));
  addProduct(column, stride, right, multiplyAdd);
}

void Tile::addProduct(Memory column, int64_t stride, ArrayRef<Val> row,
                      function_ref<Val(Val, Val, Val)> step) {
  Val *sum = values.begin();
  for (int64_t r = 0; r < shape.rows; ++r) {
    Val left = (column + r * stride).load().broadcast(row[0].getLanes());
    for (Val vector : row) {
      *sum = step(left, vector, *sum);
      ++sum;
    }
  }
}

void Tile::scale(ArrayRef<Val> factors) {
  for (auto [i, value] : llvm::enumerate(values))
    value = value * factors[i % factors.size()];
}

/// Interleaving the two halves log2(lanes) times transposes a square.
void Tile::transpose() {
  int64_t lanes = shape.rows;
  SmallVector<int64_t> low, high;
  for (int64_t i = 0; i < lanes; ++i) {
    low.push_back(i / 2 + i % 2 * lanes);
    high.push_back(low.back() + lanes / 2);
  }
  for (int64_t round = 1; round < lanes; round *= 2) {
    Vals old = std::exchange(values, {});
    for (int64_t i = 0; i < lanes / 2; ++i)
      values.append({pickLanes(old[i], old[i + lanes / 2], low),
                     pickLanes(old[i], old[i + lanes / 2], high)});
  }
}

Val cpu::reinterpret(Val vector, mlir::Type element) {
  int64_t bits =
      vector.getLanes() * vector.getElement().getIntOrFloatBitWidth();
  auto type =
      mlir::VectorType::get(bits / element.getIntOrFloatBitWidth(), element);
  return {vector.builder, vector.builder->createOrFold<mlir::vector::BitCastOp>(
                              type, vector.value)};
}

void cpu::transpose(Function &f, Memory from, int64_t rows, int64_t columns,
                    Memory to) {
  int64_t lanes = f.isa.lanes;
  f.e.loop(0, rows, lanes, [&](Val row) {
    f.e.loop(0, columns, lanes, [&](Val column) {
      Tile square =
          Tile::load(f, {lanes, 1}, from + (row * columns + column), columns);
      square.transpose();
      square.store(to + (column * rows + row), rows);
    });
  });
}
