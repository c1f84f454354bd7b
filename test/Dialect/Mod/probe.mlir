// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert=blocks=0 --mod-probe | FileCheck %s
// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert=blocks=0 --mod-probe --mod-grad='wrt=mod.nudge.*' \
// RUN:   | FileCheck %s --check-prefix=GRAD --implicit-check-not=w.grad
// RUN: not mod-opt %S/../Inputs/block.mlir --mod-probe 2>&1 | FileCheck %s --check-prefix=DENSE
// RUN: not mod-opt %S/../Inputs/block.mlir --mod-convert=blocks=0 --mod-probe --mod-probe 2>&1 \
// RUN:   | FileCheck %s --check-prefix=TWICE
// RUN: not mod-opt %s --mod-probe 2>&1 | FileCheck %s --check-prefix=BARE

// CHECK:      @main(%[[X:[^:]+]]: {{.*}}, %[[NUDGE:[^:]+]]: {{[^%]*}} {nn.name = "mod.nudge.0"})
// CHECK-SAME:   {nn.name = "mod.input.0"}, {{.*}} {nn.name = "mod.update.0"}) {
// CHECK:      %[[Y:.+]] = mod.scatter_add %{{.+}} into %[[X]][
// CHECK-NEXT: %[[NUDGED:.+]] = nn.map add %[[Y]], %[[NUDGE]]
// CHECK-NEXT: %[[INPUT:.+]] = nn.map stop_gradient %[[X]]
// CHECK-NEXT: %[[CHANGE:.+]] = nn.map sub %[[Y]], %[[X]]
// CHECK-NEXT: %[[UPDATE:.+]] = nn.map stop_gradient %[[CHANGE]]
// CHECK-NEXT: %[[OUT:.+]] = nn.norm rms %[[NUDGED]]
// CHECK-NEXT: return %[[OUT]], %[[INPUT]], %[[UPDATE]] :

// GRAD:  nn.name = "mod.nudge.0.grad"
// DENSE: error: the model has no routed blocks
// TWICE: error: the model has an input 'mod.nudge.0' already
// BARE:  error: router 0 has no unit to probe

!rows = tensor<2x?xi64, #nn.dims<2, K>>
func.func @main(%scores: tensor<2x8xf32>) -> !rows {
  %rows, %counts = mod.route topk %scores {block = 0, capacity = "0.5", keep_first = 0}
      : (tensor<2x8xf32>) -> (!rows, tensor<2xi64>)
  return %rows : !rows
}
