// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="preset=paper blocks=0" 2>&1 | FileCheck %s
// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="blocks=0" | mod-opt | FileCheck %s --check-prefix=DEFAULT

// CHECK: remark: routed 1 of 1 blocks; the new routers are untrained
// CHECK: @main(%[[X:[^:]+]]:
// CHECK: nn.weight "mod.router.0.weight" : tensor<8xf32>
// CHECK: nn.weight "mod.router.0.bias" : tensor<1xf32>
// CHECK: %[[ROWS:.+]], %[[COUNTS:.+]] = mod.route topk %[[SCORES:.+]] real {{.*}} capacity = "0.125", keep_first = 0
// CHECK: %[[GATES:.+]] = mod.gather %[[SCORES]][%[[ROWS]]]
// CHECK: %[[PICKED:.+]] = mod.gather %[[X]][%[[ROWS]]]
// CHECK: nn.norm layer %[[PICKED]]
// Masks keep the original positions, and the merged rows are split again.
// CHECK: nn.attention {{.*}} #nn.dims<B, 1, k0, k0>>, {{.*}} #nn.dims<B, 1, 1, k0>>
// CHECK: nn.matmul {{.*}} -> tensor<?x?x8xf32, #nn.dims<B, k0, 8>>
// CHECK: %[[OUT:.+]] = nn.map add %[[PICKED]]
// CHECK: %[[UPDATE:.+]] = nn.map sub %[[OUT]], %[[PICKED]]
// CHECK: %[[Y:.+]] = mod.scatter_add %[[UPDATE]] into %[[X]][%[[ROWS]]] gated %[[GATES]]
// CHECK: nn.norm rms %[[Y]]

// DEFAULT: nn.norm layer {{.*}} #nn.dims<B, S, 8>>
// DEFAULT: nn.reduce mean
// DEFAULT: mod.route topk {{.*}} capacity = "0.5", keep_first = 1
// DEFAULT: nn.map stop_gradient
// DEFAULT-NOT: nn.norm layer
// DEFAULT: nn.attention {{.*}} #nn.dims<B, 1, k0, S>>
