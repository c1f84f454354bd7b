//===- Narrower.h - Computing only part of a tensor -------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_PRUNING_NARROWER_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_PRUNING_NARROWER_H

#include "mod/Dialect/NN/Builder.h"
#include "llvm/ADT/StringMap.h"

#include <map>

namespace mod {

using Indices = std::vector<int64_t>;

/// Each index becomes a run of `length`.
Indices expandRuns(const Indices &indices, int64_t length);
/// The rows or columns of a view of a weight, which has one axis or two.
HostTensor takeData(nn::Builder &b, mlir::Value view, int64_t axis,
                    const Indices &indices);

/// Builds `nn.take` by moving it up through the ops that compute its input,
/// until it reaches their weights. It stays where it cannot pass, so any op is
/// right, and those that it knows are cheaper too.
class Narrower {
public:
  /// New weights are named `prefix`, and then as their originals.
  Narrower(nn::Builder &b, std::string prefix)
      : b(b), prefix(std::move(prefix)) {}

  mlir::Value take(mlir::Value x, int64_t axis, const Indices &indices);

private:
  /// These give null where the op stands in the way.
  mlir::Value pass(mlir::Value x, int64_t axis, const Indices &indices);
  mlir::Value passReshape(nn::ReshapeOp op, int64_t axis,
                          const Indices &indices);
  mlir::Value passAttention(nn::AttentionOp op, const Indices &heads);
  /// For an op that works alike all along the axis.
  mlir::Value passAlong(mlir::Operation *op, int64_t axis,
                        const Indices &indices);
  /// `take`, unless `x` broadcasts along the axis.
  mlir::Value takeIfVarying(mlir::Value x, int64_t axis,
                            const Indices &indices);

  nn::Builder &b;
  std::string prefix;
  std::map<std::tuple<void *, int64_t, Indices>, mlir::Value> taken;
  llvm::StringMap<int> copies;
};

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_PRUNING_NARROWER_H
