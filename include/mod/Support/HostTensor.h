//===- HostTensor.h - Tensor data in the compiler's memory ------*- C++ -*-===//

#ifndef MOD_SUPPORT_HOSTTENSOR_H
#define MOD_SUPPORT_HOSTTENSOR_H

#include "mod/Support/DType.h"

#include <map>
#include <memory>

namespace mod {

/// Immutable row-major data. Copies share it.
class HostTensor {
public:
  /// `bytes` must live as long as `owner`. Throws if their size is wrong.
  HostTensor(DType dtype, llvm::ArrayRef<int64_t> shape, llvm::StringRef bytes,
             std::shared_ptr<const void> owner);
  HostTensor(DType dtype, llvm::ArrayRef<int64_t> shape, std::string bytes);

  static HostTensor ofFloats(llvm::ArrayRef<int64_t> shape,
                             llvm::ArrayRef<float> elements);

  /// Throws if a dimension is negative or the size overflows.
  static int64_t getByteSize(DType dtype, llvm::ArrayRef<int64_t> shape);

  DType getDType() const { return dtype; }
  llvm::ArrayRef<int64_t> getShape() const { return shape; }
  llvm::StringRef getBytes() const { return bytes; }
  int64_t size() const { return int64_t(bytes.size() / width); }
  const char *getElement(int64_t i) const { return bytes.data() + i * width; }
  double getFloat(int64_t i) const { return loadFloat(dtype, getElement(i)); }

  HostTensor reshape(llvm::ArrayRef<int64_t> newShape) const {
    return {dtype, newShape, bytes, owner};
  }
  /// Converts floats to another float type.
  HostTensor convert(DType target) const;
  bool operator==(const HostTensor &other) const;

private:
  HostTensor(DType dtype, llvm::ArrayRef<int64_t> shape,
             const std::shared_ptr<std::string> &bytes)
      : HostTensor(dtype, shape, *bytes, bytes) {}

  DType dtype;
  unsigned width;
  llvm::SmallVector<int64_t> shape;
  llvm::StringRef bytes;
  std::shared_ptr<const void> owner;
};

using NamedTensors = std::map<std::string, HostTensor, std::less<>>;

/// Safetensors files, mapped from disk. Those that we write carry a version.
NamedTensors readSafetensors(llvm::StringRef path);
void writeSafetensors(const NamedTensors &tensors, llvm::raw_ostream &os);

/// NumPy's .npy files, in either order and endianness.
HostTensor readNpy(llvm::StringRef path);
void writeNpy(const HostTensor &tensor, llvm::raw_ostream &os);

} // namespace mod

#endif // MOD_SUPPORT_HOSTTENSOR_H
