//===- Onnx.h - Reading and writing ONNX ------------------------*- C++ -*-===//
//
// Everything here throws on bad input, naming the file and the node.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_ONNX_ONNX_H
#define MOD_ONNX_ONNX_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "mod/Support/Files.h"
#include "mod/Support/HostTensor.h"

namespace mod {

/// Imports a model as `nn` and `mod` ops; its weights go to the context.
mlir::OwningOpRef<mlir::ModuleOp> importOnnx(llvm::StringRef path,
                                             mlir::MLIRContext *context);

/// Writes `path`, and `path`.data too if the weights exceed Protobuf's 2 GiB.
/// Rewrites `module` as it goes.
void exportOnnx(mlir::ModuleOp module, llvm::StringRef path,
                OutputFiles &files);

/// The ops that `importOnnx` reads, in order, each after its domain if that is
/// not the default.
std::vector<std::string> listOnnxOps();

/// Reads a serialised TensorProto, and its name.
std::pair<std::string, HostTensor> readOnnxTensor(llvm::StringRef path);

} // namespace mod

#endif // MOD_ONNX_ONNX_H
