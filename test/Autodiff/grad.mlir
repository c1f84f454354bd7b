// RUN: mod-opt %s --mod-grad=wrt=last | FileCheck %s --check-prefix=LAST
// RUN: mod-opt %s --mod-grad=wrt=fi* | FileCheck %s --check-prefix=FIRST
// RUN: mod-opt %s --mod-grad=train | FileCheck %s --check-prefix=TRAIN
// RUN: mod-opt %S/../Dialect/Inputs/block.mlir --mod-convert="preset=paper blocks=0" -o %t.mlir
// RUN: mod-opt %t.mlir --mod-grad | FileCheck %s --check-prefix=ROUTED
// RUN: mod-opt %t.mlir --mod-grad=recompute=0 | FileCheck %s --check-prefix=AGAIN

// Nothing is computed below the first trained parameter.
// LAST: %[[SEED:[^ ]+]]: {{.+}} {nn.gradient, nn.name = "y.grad"}) -> ({{.+}} {nn.name = "y"}, tensor<8x8xf32> {nn.gradient, nn.name = "last.grad"})
// LAST-COUNT-3: nn.matmul
// LAST-NOT: nn.matmul

// A frozen one passes the gradient on, and gets none.
// FIRST: nn.name = "first.grad"
// FIRST-NOT: last.grad
// FIRST-COUNT-4: nn.matmul
// FIRST-NOT: nn.matmul

// TRAIN: nn.name = "mod.seed"
// TRAIN-SAME: tensor<8x8xf32> {nn.name = "first"}
// TRAIN-SAME: tensor<8x8xf32> {nn.name = "last"}
// TRAIN-NOT: nn.weight
// TRAIN: nn.map dropout_factor

// The block's backward pass has k0 rows throughout, the router's part too.
// ROUTED: mod.scatter_add
// ROUTED: nn.norm_backward rms
// ROUTED: mod.gather {{.+}} -> tensor<?x?x8xf32, #nn.dims<B, k0, 8>>
// ROUTED-NOT: dims<B, S, 8>
// ROUTED: nn.matmul {{.+}} (tensor<8x?xf32, #nn.dims<8, B*k0>>,
// ROUTED-NOT: dims<B, S, 8>
// ROUTED: nn.reduce sum {{.+}} axis 0 : (tensor<?x8xf32, #nn.dims<B*k0, 8>>)
// ROUTED-NOT: dims<B, S, 8>
// ROUTED: return

// AGAIN: nn.attention
// AGAIN: nn.norm_backward rms
// AGAIN: nn.map stop_gradient {{.+}} -> tensor<?x?x8xf32, #nn.dims<B, k0, 8>>
// AGAIN-NOT: mod.route
// AGAIN: nn.attention

!x = tensor<?x8xf32, #nn.dims<N, 8>>
func.func @main(%x: !x) -> (!x {nn.name = "y"}) {
  %first = nn.weight "first" : tensor<8x8xf32>
  %last = nn.weight "last" : tensor<8x8xf32>
  %ratio = nn.constant dense<0.25> : tensor<f32>
  %a = nn.matmul %x, %first : (!x, tensor<8x8xf32>) -> !x
  %b = nn.map dropout %a, %ratio : (!x, tensor<f32>) -> !x
  %y = nn.matmul %b, %last : (!x, tensor<8x8xf32>) -> !x
  return %y : !x
}
