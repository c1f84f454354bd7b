//===- DType.cpp - Element types, and what formats call them --------------===//

#include "mod/Support/DType.h"

#include "mlir/IR/Builders.h"
#include "mod/Support/Error.h"

#include <bit>

using namespace mod;

// NumPy has no bfloat16; ml_dtypes saves it as two opaque bytes.
static constexpr DTypeInfo dtypes[] = {
    {DType::F32, 4, true, "f32", "<f4", "F32"},
    {DType::F16, 2, true, "f16", "<f2", "F16"},
    {DType::BF16, 2, true, "bf16", "<V2", "BF16"},
    {DType::F64, 8, true, "f64", "<f8", "F64"},
    {DType::I64, 8, false, "i64", "<i8", "I64"},
    {DType::I32, 4, false, "i32", "<i4", "I32"},
    {DType::I16, 2, false, "i16", "<i2", "I16"},
    {DType::I8, 1, false, "i8", "|i1", "I8"},
    {DType::U8, 1, false, "ui8", "|u1", "U8"},
    {DType::Bool, 1, false, "i1", "|b1", "BOOL"},
};

llvm::ArrayRef<DTypeInfo> mod::getAllDTypes() { return dtypes; }

const DTypeInfo &mod::getInfo(DType dtype) {
  return *std::ranges::find(dtypes, dtype, &DTypeInfo::dtype);
}

DType mod::getDTypeFromOnnx(int64_t code) {
  for (const DTypeInfo &info : dtypes)
    if (int64_t(info.dtype) == code)
      return info.dtype;
  fail("ONNX element type ", code, " is not supported");
}

mlir::Type mod::getElementType(DType dtype, mlir::MLIRContext *context) {
  mlir::Builder builder(context);
  switch (dtype) {
  case DType::F32:
    return builder.getF32Type();
  case DType::F16:
    return builder.getF16Type();
  case DType::BF16:
    return builder.getBF16Type();
  case DType::F64:
    return builder.getF64Type();
  case DType::Bool:
    return builder.getI1Type();
  case DType::U8:
    return builder.getIntegerType(8, /*isSigned=*/false);
  default:
    return builder.getIntegerType(8 * getInfo(dtype).bytes);
  }
}

std::optional<DType> mod::findDType(mlir::Type element) {
  for (const DTypeInfo &info : dtypes)
    if (getElementType(info.dtype, element.getContext()) == element)
      return info.dtype;
  return std::nullopt;
}

DType mod::getDType(mlir::Type element) {
  if (std::optional<DType> dtype = findDType(element))
    return *dtype;
  fail("element type ", element, " is not supported");
}

template <typename T>
static T load(const char *data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

template <typename T>
static void store(char *data, T value) {
  std::memcpy(data, &value, sizeof value);
}

double mod::loadFloat(DType dtype, const char *data) {
  switch (dtype) {
  case DType::F32:
    return load<float>(data);
  case DType::F64:
    return load<double>(data);
  case DType::F16:
    return load<_Float16>(data);
  case DType::BF16:
    return std::bit_cast<float>(uint32_t(load<uint16_t>(data)) << 16);
  default:
    return double(loadInteger(dtype, data));
  }
}

int64_t mod::loadInteger(DType dtype, const char *data) {
  switch (dtype) {
  case DType::I64:
    return load<int64_t>(data);
  case DType::I32:
    return load<int32_t>(data);
  case DType::I16:
    return load<int16_t>(data);
  case DType::I8:
    return load<int8_t>(data);
  case DType::Bool:
    return *data != 0;
  default:
    return load<uint8_t>(data);
  }
}

void mod::storeFloat(DType dtype, char *data, double value) {
  switch (dtype) {
  case DType::F32:
    return store(data, float(value));
  case DType::F16:
    return store(data, _Float16(value));
  case DType::BF16: {
    auto bits = std::bit_cast<uint32_t>(float(value));
    uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return store(data, uint16_t(std::isnan(value) ? 0x7fc0 : rounded));
  }
  default:
    return store(data, value);
  }
}

void mod::storeInteger(DType dtype, char *data, int64_t value) {
  if (dtype == DType::Bool)
    value = value != 0;
  std::memcpy(data, &value, getInfo(dtype).bytes); // Little-endian.
}
