// RUN: mod-opt %s --kernel-fuse | FileCheck %s

// A product with its slots on a later axis computes the unused ones too. So it
// must not take the scatter, which gets a kernel that stops at the counts.
// CHECK: kernel.select {{.+}} into %[[ROWS:.+]], %[[COUNTS:[^ ]+]] :
// CHECK: kernel.matmul
// CHECK: } epilogue {
// CHECK-NOT: %[[ROWS]]
// CHECK: kernel.rows{{.+}} {copy}
// CHECK: kernel.rows
// CHECK: kernel.load %[[COUNTS]][
// CHECK: } body {
// CHECK: kernel.load %[[ROWS]][
!x = tensor<2x8x3x4xf32>
!rows = tensor<2x?xi64, #nn.dims<2, k>>
!bySlot = tensor<2x?x3x4xf32, #nn.dims<2, k, 3, 4>>
!byHead = tensor<2x3x?x4xf32, #nn.dims<2, 3, k, 4>>
func.func @main(%x: !x, %scores: tensor<2x8xf32>, %w: tensor<2x3x4x4xf32>) -> !x {
  %rows, %counts = mod.route threshold %scores {block = 0, capacity = "0.5", keep_first = 0}
      : (tensor<2x8xf32>) -> (!rows, tensor<2xi64>)
  %own = mod.gather %x[%rows] : (!x, !rows) -> !bySlot
  %heads = nn.transpose %own [0, 2, 1, 3] : (!bySlot) -> !byHead
  %product = nn.matmul %heads, %w : (!byHead, tensor<2x3x4x4xf32>) -> !byHead
  %updates = nn.transpose %product [0, 2, 1, 3] : (!byHead) -> !bySlot
  %y = mod.scatter_add %updates into %x[%rows] : (!bySlot, !x, !rows) -> !x
  return %y : !x
}
