//===- Matrix.h - A matrix within a weight, of floats or codes --*- C++ -*-===//

#ifndef MOD_SUPPORT_MATRIX_H
#define MOD_SUPPORT_MATRIX_H

#include "mod/Support/HostTensor.h"

#include <optional>

namespace mod {

/// What turns a tensor of codes into floats, as in `nn.dequantize`.
struct Quantization {
  HostTensor scales, zeros;
  int64_t bits, blockRows, blockColumns;
};

/// Some rows of one column. Each is (code - zero) * scale.
struct Codes {
  llvm::SmallVector<uint8_t, 256> codes;
  uint8_t zero;
  float scale;
};

/// Element (k, n) is number `offset + k * rowStride + n * columnStride` of
/// `data`.
struct Matrix {
  float getFloat(int64_t k, int64_t n) const;
  /// The weight's own codes, made unsigned, if those rows share a scale. Else
  /// new ones of `bits`, which lie evenly about 0.
  Codes getCodes(int64_t begin, int64_t end, int64_t n, int64_t bits) const;

  HostTensor data;
  std::optional<Quantization> quantization;
  int64_t offset, rowStride, columnStride;
};

} // namespace mod

#endif // MOD_SUPPORT_MATRIX_H
