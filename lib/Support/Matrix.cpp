//===- Matrix.cpp - A matrix within a weight, of floats or codes ----------===//

#include "mod/Support/Matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

using namespace mod;

static uint8_t getUnsigned(const HostTensor &bytes, int64_t i) {
  return *bytes.getElement(i) ^ (bytes.getDType() == DType::I8 ? 0x80 : 0);
}

/// The code of an element, and the number of its block.
static std::pair<uint8_t, int64_t>
locate(const Matrix &matrix, const Quantization &q, int64_t k, int64_t n) {
  int64_t i = matrix.offset + k * matrix.rowStride + n * matrix.columnStride;
  int64_t width = matrix.data.getShape()[1] * 8 / q.bits;
  uint8_t code = q.bits == 8
                     ? getUnsigned(matrix.data, i)
                     : getUnsigned(matrix.data, i / 2) >> i % 2 * 4 & 15;
  return {code, i / width / q.blockRows * q.scales.getShape()[1] +
                    i % width / q.blockColumns};
}

float Matrix::getFloat(int64_t k, int64_t n) const {
  if (quantization) {
    auto [code, block] = locate(*this, *quantization, k, n);
    return float(code - getUnsigned(quantization->zeros, block)) *
           float(quantization->scales.getFloat(block));
  }
  int64_t i = offset + k * rowStride + n * columnStride;
  if (data.getDType() != DType::F32)
    return float(data.getFloat(i));
  float value = 0;
  std::memcpy(&value, data.getElement(i), sizeof value);
  return value;
}

Codes Matrix::getCodes(int64_t begin, int64_t end, int64_t n,
                       int64_t bits) const {
  Codes own{};
  if (quantization && quantization->bits <= bits) {
    int64_t first = locate(*this, *quantization, begin, n).second;
    for (int64_t k = begin; k < end; ++k)
      if (auto [code, block] = locate(*this, *quantization, k, n);
          block == first)
        own.codes.push_back(code);
    own.zero = getUnsigned(quantization->zeros, first);
    own.scale = float(quantization->scales.getFloat(first));
    if (std::ssize(own.codes) == end - begin)
      return own;
  }
  llvm::SmallVector<float, 256> values;
  float largest = 0;
  for (int64_t k = begin; k < end; ++k) {
    float size = std::abs(values.emplace_back(getFloat(k, n)));
    largest = std::isnan(size) || size > largest ? size : largest;
  }
  own = {{}, uint8_t(1 << (bits - 1)), largest / float((1 << (bits - 1)) - 1)};
  for (float value : values)
    own.codes.push_back(own.zero + (std::isnormal(own.scale)
                                        ? std::lrint(value / own.scale)
                                        : 0));
  return own;
}
