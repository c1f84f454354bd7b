// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="blocks=0 select=predictor" -o %t.mlir
// RUN: mod-opt %t.mlir --mod-router-loss=select=topk | FileCheck %s
// RUN: mod-opt %t.mlir --mod-router-loss --mod-set=capacity=0.25 | FileCheck %s --check-prefix=CAUSAL

// CHECK: @main({{.*}} tensor<f32> {nn.name = "mod.router_loss"}, tensor<4xi64> {nn.name = "mod.confusion.0"})
// CHECK: %[[ROWS:.+]], %{{.+}} = mod.route topk {{.*}} logits %[[LOGITS:[^ ]+]]
// CHECK-NOT: mod.route {{[a-z]}}
// CHECK: mod.scatter_add
// CHECK: %[[TARGETS:.+]] = mod.scatter_add {{.*}}[%[[ROWS]]] : {{.*}} -> tensor<?x?xf32, #nn.dims<B, S>>
// CHECK: nn.map mul %[[TARGETS]], %[[LOGITS]]

// While a predictor selects, a route of their own gives the targets.
// CAUSAL: mod.route predictor %[[SCORES:[^ ]+]] {{.*}} capacity = "0.25"
// CAUSAL: %[[ROWS:.+]], %{{.+}} = mod.route topk %[[SCORES]]
// CAUSAL: mod.scatter_add {{.*}}[%[[ROWS]]]

// RUN: not mod-opt %t.mlir --mod-router-loss --mod-router-loss 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ERROR -DTEXT="the model has the output 'mod.router_loss' already"
// RUN: not mod-opt %t.mlir --mod-router-loss=select=best 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ERROR -DTEXT="option 'select': expected topk or threshold or predictor"
// RUN: not mod-opt %S/../Inputs/block.mlir --mod-router-loss 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ERROR -DTEXT="the model has no routed blocks"
// ERROR: error: [[TEXT]]
