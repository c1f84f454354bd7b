// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert=blocks=0 --mod-expose --mod-expose | FileCheck %s

// CHECK: @main({{.*}} {nn.name = "mod.rows.0"}, {{.*}} {nn.name = "mod.scores.0"}, {{.*}} {nn.name = "mod.output.0"}) {
// CHECK: %[[ROWS:.+]], %{{.+}} = mod.route topk %[[SCORES:[^ ]+]]
// CHECK: %[[OUTPUT:.+]] = mod.scatter_add
// CHECK: %[[SHOWN:.+]] = nn.map select %{{.+}}, %[[ROWS]],
// CHECK: return %{{[0-9]+}}, %[[SHOWN]], %[[SCORES]], %[[OUTPUT]] :
