//===- Export.h - The steps of exporting a model ----------------*- C++ -*-===//

#ifndef MOD_LIB_ONNX_EXPORT_EXPORT_H
#define MOD_LIB_ONNX_EXPORT_EXPORT_H

#include "NodeWriter.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mod::exporter {

using Initializers = std::vector<std::pair<Name, HostTensor>>;

/// Spells the ops that ONNX lacks as --nn-raise and runtimes recognise them.
void expandComposites(mlir::func::FuncOp model);

/// Leaves no `nn.dequantize`. A product that ONNX Runtime can run on codes
/// becomes a placeholder of its left operand and new weights, which
/// `writeCodedProduct` writes.
void expandQuantized(mlir::func::FuncOp model);
Name writeCodedProduct(NodeWriter &w, mlir::Operation *placeholder,
                       ArrayRef<Name> inputs, onnx::ModelProto &proto);

/// Writes `graph`, adds its functions to `proto`, and returns its initializers.
Initializers writeGraph(mlir::func::FuncOp model, onnx::ModelProto &proto,
                        onnx::GraphProto &graph);

/// The same for a merged decoder, as an `If` between its two `branches`.
Initializers writeMergedGraph(ArrayRef<mlir::func::FuncOp> branches,
                              onnx::ModelProto &proto);

} // namespace mod::exporter

#endif // MOD_LIB_ONNX_EXPORT_EXPORT_H
