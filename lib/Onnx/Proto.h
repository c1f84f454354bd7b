//===- Proto.h - ONNX's messages, and our names within them -----*- C++ -*-===//

#ifndef MOD_LIB_ONNX_PROTO_H
#define MOD_LIB_ONNX_PROTO_H

#include "mod/Support/HostTensor.h"
#include "onnx.pb.h"

namespace mod {

/// The domain of the routing functions, and the version of their format.
inline constexpr llvm::StringLiteral routingDomain = "mod";
inline constexpr int64_t routingVersion = 1;

/// Module attributes that carry a model's metadata from import to export.
inline constexpr llvm::StringLiteral metadataAttr = "onnx.metadata";
inline constexpr llvm::StringLiteral headerAttr = "onnx.header";

/// Parses the file at `path`. `kind` names what it should be, for errors.
void readMessage(llvm::StringRef path, google::protobuf::Message &message,
                 llvm::StringRef kind);

/// Whether it has ONNX's UINT4 or INT4, which are read as a byte each.
inline bool hasNibbles(const onnx::TensorProto &tensor) {
  return tensor.data_type() == 21 || tensor.data_type() == 22;
}

/// Whether it has ONNX's UINT16, which is read as i32.
inline bool hasWords(const onnx::TensorProto &tensor) {
  return tensor.data_type() == onnx::TensorProto::UINT16;
}

/// The data of the TensorProtos of one model.
class TensorReader {
public:
  /// Tensors share the messages' bytes, so they keep `owner` alive. External
  /// data lies beside `modelPath`.
  TensorReader(std::shared_ptr<const void> owner, llvm::StringRef modelPath);
  HostTensor read(const onnx::TensorProto &tensor);

private:
  HostTensor read(const onnx::TensorProto &tensor, DType dtype,
                  llvm::ArrayRef<int64_t> shape);
  HostTensor readExternal(const onnx::TensorProto &tensor, DType dtype,
                          llvm::ArrayRef<int64_t> shape);

  std::shared_ptr<const void> owner;
  std::string modelPath;
  std::map<std::string, std::shared_ptr<llvm::MemoryBuffer>> files;
};

} // namespace mod

#endif // MOD_LIB_ONNX_PROTO_H
