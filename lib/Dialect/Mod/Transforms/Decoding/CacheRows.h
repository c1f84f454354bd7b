//===- CacheRows.h - Keys and values, as a cache holds them -----*- C++ -*-===//
//
// A row of a cache is a token's keys and then its values.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_DECODING_CACHEROWS_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_DECODING_CACHEROWS_H

#include "mod/Dialect/NN/Builder.h"

namespace mod {

inline Dim getHeadsWidth(mlir::Value x) {
  return nn::getDim(x, 2) * nn::getDim(x, 3);
}

inline mlir::Value joinRows(nn::Builder &b, mlir::Value key,
                            mlir::Value value) {
  mlir::Value left = b.reshapeAxes(key, 2, 4, getHeadsWidth(key));
  return b.concat({left, b.reshapeAxes(value, 2, 4, getHeadsWidth(value))}, 2);
}

/// The keys and the values in `rows`, with the heads of `key` and `value`.
inline std::pair<mlir::Value, mlir::Value> splitRows(nn::Builder &b,
                                                     mlir::Value rows,
                                                     mlir::Value key,
                                                     mlir::Value value) {
  auto view = [&](mlir::Value x, const Dim &start) {
    return b.reshape(b.slice(rows, 2, start, getHeadsWidth(x)),
                     withAxis(nn::getShape(x), 1, nn::getDim(rows, 1)));
  };
  return {view(key, 0), view(value, getHeadsWidth(key))};
}

/// Adds `rows` to the cache with that `number` in `places`, which then holds at
/// most `bound`.
inline nn::AppendOp appendRows(nn::Builder &b, mlir::Value rows,
                               const Dim &bound, mlir::Value memory,
                               mlir::Value places, int64_t number) {
  Dim batch = nn::getDim(rows, 0);
  mlir::Value place = b.slice(places, 1, nn::getOpaque(number), 1);
  mlir::Value bases = b.reshape(b.slice(place, 2, 0, 1), batch);
  mlir::Value before = b.reshape(b.slice(place, 2, 1, 1), batch);
  return nn::AppendOp::create(
      b.builder, b.loc,
      nn::getTensorType({batch, bound, nn::getDim(rows, 2)},
                        nn::getElement(rows)),
      rows, memory, bases, before);
}

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_DECODING_CACHEROWS_H
