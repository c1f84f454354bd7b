//===- Order.h - Nodes in the order of their dataflow -----------*- C++ -*-===//

#ifndef MOD_LIB_ONNX_IMPORT_ORDER_H
#define MOD_LIB_ONNX_IMPORT_ORDER_H

#include "Schema.h"

namespace mod::importer {

/// `nodes` in their own order, but with each after those whose outputs it or
/// its subgraphs read. In a cycle, one still comes too early.
std::vector<const onnx::NodeProto *> sortNodes(const Nodes &nodes);

} // namespace mod::importer

#endif // MOD_LIB_ONNX_IMPORT_ORDER_H
