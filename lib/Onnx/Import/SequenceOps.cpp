//===- SequenceOps.cpp - Lists of tensors ---------------------------------===//
//
// PyTorch's `split`, `chunk` and `unbind` export as sequences. Their lengths
// and indices are static, so none outlives the import.
//
//===----------------------------------------------------------------------===//

#include "Node.h"

using namespace mod;
using namespace mod::importer;
using namespace mod::nn;

/// The sizes of the parts into which `split` cuts an axis of `extent`.
static Shape getPartSizes(Node &n, Value split, const Dim &extent) {
  if (split && getRank(split) > 0)
    return n.toDims(split);
  Dim size = split ? n.toDim(split) : 1;
  require(!size.isAtMost(0), "expected a positive size, got ", size);
  Dim count = extent.divideExactly(size).value_or(ceilDiv(extent, size));
  require(count.isConstant(), "expected a static number of parts, got ", count);
  Shape sizes(*count.getConstant(), size);
  if (!sizes.empty())
    sizes.back() = extent - size * (count - 1);
  return sizes;
}

static Value importSplitToSequence(Node &n) {
  Value x = n.input(0), split = n.optional(1);
  int64_t axis = n.getInt("axis", 0);
  bool keepsAxis = n.getInt("keepdims", 1) || split;
  SmallVector<Value> parts =
      n.split(x, axis, getPartSizes(n, split, getDim(x, axis)));
  for (Value &part : parts)
    part = keepsAxis ? part : n.squeeze(part, axis);
  return n.makeSequence(parts);
}

static Value importSequenceAt(Node &n) {
  mlir::ValueRange parts = n.sequence(0);
  int64_t count = int64_t(parts.size());
  int64_t position = n.toInts(n.reshape(n.input(1), Dim(1)))[0];
  require(-count <= position && position < count, "position ", position,
          " is out of range for a sequence of ", count);
  return parts[position < 0 ? position + count : position];
}

void importer::registerSequenceOps(Registry &ops) {
  ops["SplitToSequence"] = importSplitToSequence;
  ops["SequenceAt"] = importSequenceAt;
}
