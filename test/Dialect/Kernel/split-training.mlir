// DEFINE: %{entries} = mod-opt %s --mod-grad=train --kernel-build-entries=train
// RUN: %{entries} --kernel-fuse --kernel-split-training=stage-bytes=1 | FileCheck %s
// RUN: not %{entries} --kernel-split-training 2>&1 | FileCheck %s --check-prefix=UNFUSED

// UNFUSED: error: expected the kernels of a backward pass; run --kernel-fuse first

// CHECK-LABEL: func @run(
// CHECK-NOT: mod.saved
// CHECK-LABEL: func @forward(
// CHECK-SAME: kernel.output, kernel.tensor = tensor<?xf32, #nn.dims<8*N>>, nn.name = "mod.saved.0"
// CHECK-SAME: nn.entry = #nn.entry<forward>
// CHECK-COUNT-2: kernel.matmul{{.+}} {shared}
// CHECK-LABEL: func @backward(
// CHECK-SAME: "y.grad"{{.+}}"mod.saved.0"{{.+}}"first.grad"{{.+}}"last.grad"
// CHECK: kernel.outer
// CHECK: kernel.matmul{{.+}} {shared, transposed}
// CHECK: kernel.outer
// CHECK-LABEL: func @backward.0(
// CHECK-SAME: "mod.saved.0"{{.+}}"last.grad"
// CHECK-LABEL: func @backward.1(
// CHECK-NOT: mod.saved
// CHECK-SAME: "first.grad"
// CHECK-NOT: func @

!x = tensor<?x8xf32, #nn.dims<N, 8>>
func.func @main(%x: !x) -> (!x {nn.name = "y"}) {
  %first = nn.weight "first" : tensor<8x8xf32>
  %last = nn.weight "last" : tensor<8x8xf32>
  %h = nn.matmul %x, %first : (!x, tensor<8x8xf32>) -> !x
  %y = nn.matmul %h, %last : (!x, tensor<8x8xf32>) -> !x
  return %y : !x
}
