//===- Export.h - The steps of exporting a model ----------------*- C++ -*-===//

#ifndef MOD_LIB_ONNX_EXPORT_EXPORT_H
#define MOD_LIB_ONNX_EXPORT_EXPORT_H

#include "NodeWriter.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mod::exporter {

using Initializers = std::vector<std::pair<Name, HostTensor>>;

/// Spells the ops that ONNX lacks as --nn-raise and runtimes recognise them.
void expandComposites(mlir::func::FuncOp model);

/// Writes `graph`, adds its functions to `proto`, and returns its initializers.
Initializers writeGraph(mlir::func::FuncOp model, onnx::ModelProto &proto,
                        onnx::GraphProto &graph);

/// The same for a merged decoder, as an `If` between its two `branches`.
Initializers writeMergedGraph(ArrayRef<mlir::func::FuncOp> branches,
                              onnx::ModelProto &proto);

} // namespace mod::exporter

#endif // MOD_LIB_ONNX_EXPORT_EXPORT_H
