//===- Onnx.h - Reading and writing ONNX ------------------------*- C++ -*-===//
//
// Everything here throws on bad input, naming the file and the node.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_ONNX_ONNX_H
#define MOD_ONNX_ONNX_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "mod/Support/Dim.h"
#include "mod/Support/Files.h"
#include "mod/Support/HostTensor.h"

#include <map>

namespace mod {

/// Dimensions to take instead of the dynamic ones that inputs declare.
using InputShapes = std::map<std::string, Shape>;

/// Imports a model as `nn` and `mod` ops; its weights go to the context.
mlir::OwningOpRef<mlir::ModuleOp> importOnnx(llvm::StringRef path,
                                             mlir::MLIRContext *context,
                                             const InputShapes &shapes = {});

/// Writes `path`, and `path`.data too if the weights exceed Protobuf's 2 GiB.
/// Rewrites `module` as it goes.
void exportOnnx(mlir::ModuleOp module, llvm::StringRef path,
                OutputFiles &files);

/// What the inputs that have an initializer are if a caller leaves them out. A
/// pass may since have removed some of those inputs.
NamedTensors getInputDefaults(mlir::ModuleOp module);

/// The ops that `importOnnx` reads, in order, each after its domain if that is
/// not the default.
std::vector<std::string> listOnnxOps();

/// Reads a serialised TensorProto, and its name.
std::pair<std::string, HostTensor> readOnnxTensor(llvm::StringRef path);

} // namespace mod

#endif // MOD_ONNX_ONNX_H
