//===- Quantized.h - What quantised values stand for ------------*- C++ -*-===//
//
// A file quantises activations so that its runtime can multiply integers. Ours
// does that inside the product, with scales for each token. So the nodes that
// lead into such a product and out of it are read as the product of the floats.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_ONNX_IMPORT_QUANTIZED_H
#define MOD_LIB_ONNX_IMPORT_QUANTIZED_H

#include "Node.h"

namespace mod::importer {

class QuantizedValues {
public:
  /// Codes that a node made of `real`, which is clamped as they are.
  struct Activation {
    Value real, scale, zero;
  };
  /// Integers that are `real` once `scales` have multiplied them.
  struct Product {
    Value integers, real;
    SmallVector<Value, 2> scales;
  };

  /// Replaces each product that is scaled back by its real form, and warns if
  /// any activation is no longer rounded as the file says.
  void finish(mlir::func::FuncOp model);

  llvm::DenseMap<Value, Activation> activations;
  SmallVector<Product> products;
  /// The initializers whose bytes were 4 bits.
  llvm::DenseSet<Value> nibbles;
  /// The i32s that stand for unsigned codes of 16 bits.
  llvm::DenseSet<Value> words;
  /// The clamps that are left of dropped pairs.
  llvm::DenseSet<Value> clamps;
  /// The matrices of DequantizeLinear nodes.
  SmallVector<Value> matrices;
  bool dropsRounding = false;
};

/// `nn.dequantize` of a matrix of codes, or null unless all three have data.
/// `zeros` may be null; it and `scales` have an element for each `block`, or
/// one for all.
Value buildMatrix(nn::Builder &b, Value codes, Value scales, Value zeros,
                  int64_t bits, ArrayRef<int64_t> block);
/// Has products with such a `matrix` leave their other operand unrounded.
void markWeightOnly(Value matrix);
/// What fractional `zeros` add to each block of a matrix whose zero points are
/// taken to be `middle`, as a matrix of `shape`.
Value buildBlockOffsets(nn::Builder &b, Value scales, Value zeros,
                        int64_t middle, ArrayRef<int64_t> shape);
/// A weight that holds bytes of 4 bits each, two to a byte, with 8 added if
/// they are signed.
Value packNibbles(nn::Builder &b, Value bytes);
/// The first `count` codes of each row of such a tensor, as a byte each.
Value unpackNibbles(nn::Builder &b, Value pairs, const Dim &count);

} // namespace mod::importer

#endif // MOD_LIB_ONNX_IMPORT_QUANTIZED_H
