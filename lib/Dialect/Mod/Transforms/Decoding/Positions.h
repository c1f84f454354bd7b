//===- Positions.h - Functions of position, while decoding ------*- C++ -*-===//
//
// When decoding, activations exist only for the new tokens. Masks, RoPE tables
// and embeddings stay defined over all tokens so far, and are read at
// positions. Fusion then evaluates them there and nowhere else.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_DECODING_POSITIONS_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_DECODING_POSITIONS_H

#include "mod/Dialect/Mod/ModOps.h"
#include "mod/Dialect/NN/Builder.h"

namespace mod {

class Positions {
public:
  /// Finds the activations of `model`, whose inputs are `batch` x `length`, and
  /// gives every other value `total` tokens in place of `length`.
  Positions(mlir::func::FuncOp model, const Dim &batch, const Dim &length,
            const Dim &total);

  bool isActivation(mlir::Value value) const {
    return activations.contains(value);
  }
  /// Whether a value at some position changes as tokens follow it.
  bool readsLength() const { return isLengthRead; }
  /// An attention's mask, for every query and key, as if none were routed. If
  /// the keys are two runs of tokens, it is that of the one numbered `run`.
  mlir::Value getWholeMask(nn::Builder &b, mlir::Value mask,
                           unsigned run) const;
  /// What `use` took of a function of position, for the tokens at `positions`.
  mlir::Value read(nn::Builder &b, mlir::OpOperand &use,
                   mlir::Value positions) const;

private:
  void findActivations(mlir::func::FuncOp model);
  mlir::Value unroute(nn::Builder &b, mlir::Value value, Index index,
                      unsigned run) const;

  Dim batch, length, total;
  llvm::DenseSet<mlir::Value> activations;
  bool isLengthRead = false;
};

/// Whether an element of `op` may change as zeros are added to an axis of
/// `size`.
bool readsSize(mlir::Operation &op, const Dim &size);

/// Reads `axis` of `x` at `positions`. Axis 0 is the sequences.
mlir::Value takeRowsAlong(nn::Builder &b, mlir::Value x, int64_t axis,
                          mlir::Value positions);

inline bool usesSymbol(mlir::Value value, const Dim &symbol) {
  return product(nn::getShape(value)).uses(symbol.getSymbol());
}

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_DECODING_POSITIONS_H
