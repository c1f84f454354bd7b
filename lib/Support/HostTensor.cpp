//===- HostTensor.cpp - Tensor data in the compiler's memory --------------===//

#include "mod/Support/HostTensor.h"

#include "mod/Support/Error.h"

using namespace mod;

int64_t HostTensor::getByteSize(DType dtype, llvm::ArrayRef<int64_t> shape) {
  int64_t size = getInfo(dtype).bytes;
  for (int64_t dim : shape)
    require(dim >= 0 && !llvm::MulOverflow(size, dim, size), "a dimension of ",
            dim, " is not valid");
  return size;
}

HostTensor::HostTensor(DType dtype, llvm::ArrayRef<int64_t> shape,
                       llvm::StringRef bytes, std::shared_ptr<const void> owner)
    : dtype(dtype), width(getInfo(dtype).bytes), shape(shape), bytes(bytes),
      owner(std::move(owner)) {
  int64_t expected = getByteSize(dtype, shape);
  require(int64_t(bytes.size()) == expected, "expected ", expected,
          " bytes of data, got ", bytes.size());
}

HostTensor::HostTensor(DType dtype, llvm::ArrayRef<int64_t> shape,
                       std::string bytes)
    : HostTensor(dtype, shape,
                 std::make_shared<std::string>(std::move(bytes))) {}

HostTensor HostTensor::ofFloats(llvm::ArrayRef<int64_t> shape,
                                llvm::ArrayRef<float> elements) {
  return {DType::F32, shape,
          std::string(reinterpret_cast<const char *>(elements.data()),
                      elements.size() * sizeof(float))};
}

bool HostTensor::operator==(const HostTensor &other) const {
  return dtype == other.dtype && shape == other.shape &&
         (bytes.data() == other.bytes.data() || bytes == other.bytes);
}

HostTensor HostTensor::convert(DType target) const {
  if (target == dtype)
    return *this;
  unsigned targetWidth = getInfo(target).bytes;
  std::string data(size() * targetWidth, 0);
  for (int64_t i = 0, count = size(); i < count; ++i)
    storeFloat(target, &data[i * targetWidth], getFloat(i));
  return {target, shape, std::move(data)};
}
