//===- DType.h - Element types, and what formats call them ------*- C++ -*-===//

#ifndef MOD_SUPPORT_DTYPE_H
#define MOD_SUPPORT_DTYPE_H

#include "mlir/IR/Types.h"

namespace mod {

/// The values are ONNX's, and the C API's.
enum class DType : uint8_t {
  F32 = 1,
  U8 = 2,
  I8 = 3,
  I16 = 5,
  I32 = 6,
  I64 = 7,
  Bool = 9,
  F16 = 10,
  F64 = 11,
  BF16 = 16,
};

struct DTypeInfo {
  DType dtype;
  unsigned bytes;
  bool isFloat;
  llvm::StringLiteral mlirName, numpyName, safetensorsName;
};

llvm::ArrayRef<DTypeInfo> getAllDTypes();
const DTypeInfo &getInfo(DType dtype);
/// Throws for a type that is not supported.
DType getDTypeFromOnnx(int64_t code);

mlir::Type getElementType(DType dtype, mlir::MLIRContext *context);
std::optional<DType> findDType(mlir::Type element);
/// Throws for a type that is not supported.
DType getDType(mlir::Type element);

/// Single elements in memory. Floats are rounded to nearest.
double loadFloat(DType dtype, const char *data);
int64_t loadInteger(DType dtype, const char *data);
void storeFloat(DType dtype, char *data, double value);
void storeInteger(DType dtype, char *data, int64_t value);

} // namespace mod

#endif // MOD_SUPPORT_DTYPE_H
