//===- Sizes.h - ONNX's arithmetic on sizes ---------------------*- C++ -*-===//
//
// Sizes are exact: a slice clamps, and a division truncates. That can hide from
// the algebra that two sizes are equal, as in min(S, 1024) and S. So each such
// size comes with a shortcut: the assumptions that would make it simple. The
// model takes those only if it turns out to need them.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_ONNX_IMPORT_SIZES_H
#define MOD_LIB_ONNX_IMPORT_SIZES_H

#include "Node.h"

namespace mod::importer {

/// These are 1 where true, and else 0.
inline Dim isLess(const Dim &a, const Dim &b) { return min(max(b - a, 0), 1); }
inline Dim isNonZero(const Dim &a) { return min(max(a, -a), 1); }

/// Whether `slack` is not negative, given that none of `assumptions` is.
bool follows(const Dim &slack, ArrayRef<Dim> assumptions);
/// Drops each min and max that `assumptions` decide.
Dim simplify(const Dim &dim, ArrayRef<Dim> assumptions);

/// Every element of a small tensor of integers or booleans, if the inputs'
/// shapes decide them. Unlike `nn::evaluate`, this follows comparisons and
/// floats, for which it may assume that sizes are small enough to be exact.
std::optional<Shape> evaluateSizes(Node &n, Value tensor);

/// Sizes do not wrap, so this assumes that a constant's fit its 32 bits.
void assumeNoWrap(Node &n, Value tensor);

/// `a` if `condition` is 1, and `b` if it is 0. They may differ in size.
Value choose(Node &n, const Dim &condition, Value a, Value b);

} // namespace mod::importer

#endif // MOD_LIB_ONNX_IMPORT_SIZES_H
