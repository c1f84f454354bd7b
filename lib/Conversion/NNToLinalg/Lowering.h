//===- Lowering.h - The parts of --convert-nn-to-linalg ---------*- C++ -*-===//
//
// Nothing here comes from fusion or the emitters, so that each checks the
// other.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_CONVERSION_NNTOLINALG_LOWERING_H
#define MOD_LIB_CONVERSION_NNTOLINALG_LOWERING_H

#include "../ModToLinalg/LinalgBuilder.h"
#include "mlir/Transforms/DialectConversion.h"
#include "mod/Dialect/Mod/ModOps.h"

namespace mod::nn {

/// Leaves only the ops that have patterns, and no result that depends on an
/// unused slot. Throws if it cannot.
void expandForLinalg(mlir::func::FuncOp model);

/// Drops the names of dimensions, and knows their values at run time.
class SizeConverter : public mlir::TypeConverter {
public:
  SizeConverter();

  /// Takes the symbols that are new in `named` from the sizes of `tensor`.
  void bind(LinalgBuilder &b, mlir::Type named, mlir::Value tensor);
  /// As an i64.
  mlir::Value compute(LinalgBuilder &b, const Dim &size) const;
  /// As an index, which is an attribute if it is constant.
  mlir::OpFoldResult getSize(LinalgBuilder &b, const Dim &size) const;
  LinalgBuilder::Sizes getSizes(LinalgBuilder &b, mlir::Value named) const;

private:
  mlir::Value compute(LinalgBuilder &b, const Atom *atom) const;

  llvm::DenseMap<const Atom *, mlir::Value> symbols;
};

void populateNNToLinalgPatterns(SizeConverter &converter,
                                mlir::RewritePatternSet &patterns);

// Scalars. An `element` is the type that an nn tensor gives them.

mlir::Type getSignless(mlir::Type element);
/// What arithmetic on `element` is done in: f32 for halves, and i32 for ui8.
mlir::Type getWorkingType(mlir::Type element);
/// ONNX's `Cast`.
mlir::Value castElement(LinalgBuilder &b, mlir::Value x, mlir::Type from,
                        mlir::Type to);
/// One element of the result of `op`, from those of its operands.
mlir::Value applyMap(LinalgBuilder &b, MapOp op, mlir::ValueRange operands);

} // namespace mod::nn

#endif // MOD_LIB_CONVERSION_NNTOLINALG_LOWERING_H
