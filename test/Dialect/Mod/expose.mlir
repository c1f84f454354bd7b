// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert=blocks=0 --mod-expose --mod-expose | FileCheck %s

// CHECK: @main({{.*}} {nn.name = "mod.rows.0"}, {{.*}} {nn.name = "mod.scores.0"}, {{.*}} {nn.name = "mod.output.0"}) {
// CHECK: %[[ROWS:.+]], %{{.+}} = mod.route topk %[[SCORES:[^ ]+]]
// CHECK: %[[OUTPUT:.+]] = mod.scatter_add
// CHECK: %[[SHOWN:.+]] = nn.map select %{{.+}}, %[[ROWS]],
// CHECK: return %{{[0-9]+}}, %[[SHOWN]], %[[SCORES]], %[[OUTPUT]] :

// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert=blocks=0 --mod-expose=what=scores \
// RUN:   | FileCheck %s --check-prefix=SOME --implicit-check-not=mod.rows --implicit-check-not=mod.output
// RUN: not mod-opt %S/../Inputs/block.mlir --mod-convert=blocks=0 --mod-expose=what=rows,gates 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ERROR
// SOME: nn.name = "mod.scores.0"
// ERROR: error: option 'what': expected rows or scores or logits or output or blocks or input or projected, got 'gates'

// RUN: mod-opt %S/../Inputs/block.mlir --mod-expose=what=blocks | FileCheck %s --check-prefix=BLOCKS
// BLOCKS: nn.name = "mod.block.0"
// BLOCKS: %[[Y:.+]] = nn.map add
// BLOCKS: return %{{.+}}, %[[Y]]

// An MLP's rows leave the model from inside the last block, which still ends after it.
// RUN: %transformer %t.onnx --layers=1
// RUN: mod-opt %t.onnx --mod-convert="blocks=all unit=both" --mod-expose=what=rows --mod-expose=what=blocks \
// RUN:   | FileCheck %s --check-prefix=LAST
// LAST: mod.scatter_add
// LAST: %[[END:.+]] = mod.scatter_add
// LAST: return {{.+}}, %[[END]] :
