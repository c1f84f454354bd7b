//===- QuantizeTables.cpp - Tokens' embeddings in bytes -------------------===//

#include "mod/Dialect/Kernel/Passes.h"
#include "mod/Dialect/Mod/InputRoles.h"
#include "mod/Dialect/NN/Builder.h"
#include "mod/Support/Matrix.h"
#include "llvm/Support/xxhash.h"

namespace mod::kernel {
#define GEN_PASS_DEF_QUANTIZETABLESPASS
#include "mod/Dialect/Kernel/Passes.h.inc"
} // namespace mod::kernel

using namespace mod;
using namespace mod::nn;
using mlir::Value;

/// Whether `indices` are an input of tokens, or some of them.
static bool areTokens(Value indices) {
  while (mlir::Operation *op = indices.getDefiningOp()) {
    if (!isView(op) && !llvm::isa<GatherOp, TakeRowsOp>(op) &&
        !getMap(indices, Fn::Cast))
      return false;
    indices = op->getOperand(0);
  }
  auto input = llvm::cast<mlir::BlockArgument>(indices);
  auto entry = llvm::cast<mlir::func::FuncOp>(input.getOwner()->getParentOp());
  auto roles =
      entry->getParentOp()->getAttrOfType<mlir::DictionaryAttr>(rolesAttr);
  auto role = roles ? roles.getAs<mlir::StringAttr>(
                          getInputName(entry, input.getArgNumber()))
                    : nullptr;
  return role && role == getName(InputRole::Tokens);
}

/// With a scale for each row.
static Value quantize(Builder &b, const HostTensor &table) {
  int64_t rows = table.getShape()[0], width = table.getShape()[1];
  Matrix transposed{table, {}, /*offset=*/0, /*rowStride=*/1, width};
  std::string codes, zeros;
  std::vector<float> scales;
  for (int64_t row = 0; row < rows; ++row) {
    Codes own = transposed.getCodes(0, width, row, /*bits=*/8);
    codes.append(own.codes.begin(), own.codes.end());
    zeros.push_back(char(own.zero));
    scales.push_back(own.scale);
  }
  auto add = [&](const HostTensor &data) {
    return b.weight(toText("mod.table.",
                           llvm::utohexstr(llvm::xxh3_64bits(data.getBytes())),
                           ".", rows),
                    data);
  };
  Value parts[] = {add({DType::U8, {rows, width}, std::move(codes)}),
                   add(HostTensor::ofFloats({rows, 1}, scales)),
                   add({DType::U8, {rows, 1}, std::move(zeros)})};
  return b.dequantize(parts[0], parts[1], parts[2], /*bits=*/8, {1, width});
}

static Value lookUpCodes(Builder &b, TakeOp op) {
  auto table = op.getInput().getDefiningOp<WeightOp>();
  if (!table || !isFloat(table) || getRank(table) != 2 || op.getAxis() != 0 ||
      product(getShape(table.getResult())) == 0 ||
      !areTokens(op.getIndices()) ||
      !getWeights(op.getContext()).contains(table.getName()))
    return {};
  return b.take(quantize(b, getData(table)), op.getIndices(), 0);
}

namespace {
struct QuantizeTables final
    : kernel::ModulePass<kernel::impl::QuantizeTablesPassBase<QuantizeTables>> {
  void run(mlir::ModuleOp module) override {
    auto entries = getUnfusedEntries(module);
    if (entries.empty() ||
        kernel::getTarget(module).getPrecision() != kernel::Precision::Int8)
      return markAllAnalysesPreserved();
    for (mlir::func::FuncOp entry : entries)
      rewriteEach(entry, lookUpCodes);
  }
};
} // namespace
