// RUN: mod-opt %s --split-input-file --nn-raise | FileCheck %s

!rows = tensor<2x?x4xf32, #nn.dims<2, S, 4>>
!columns = tensor<2x4x?xf32, #nn.dims<2, 4, S>>

// CHECK-LABEL: @residual(
// CHECK-SAME: %[[X:[^:]+]]:
// CHECK: %[[PRODUCT:.+]] = nn.matmul %[[X]],
// CHECK-NEXT: %[[SUM:.+]] = nn.map add %[[PRODUCT]], %[[X]]
// CHECK-NEXT: return %[[SUM]]
func.func @residual(%x: !rows, %filter: tensor<4x4x1xf32>) -> !rows {
  %turned = nn.transpose %x [0, 2, 1] : (!rows) -> !columns
  %projected = nn.conv %turned, %filter {dilations = array<i64: 1>, groups = 1, strides = array<i64: 1>}
      : (!columns, tensor<4x4x1xf32>) -> !columns
  %sum = nn.map add %projected, %turned : (!columns, !columns) -> !columns
  %y = nn.transpose %sum [0, 2, 1] : (!columns) -> !rows
  return %y : !rows
}

// -----

// CHECK-LABEL: @strided(
// CHECK-NEXT: nn.conv
func.func @strided(%x: tensor<2x4x6xf32>, %filter: tensor<4x4x1xf32>) -> tensor<2x4x3xf32> {
  %y = nn.conv %x, %filter {dilations = array<i64: 1>, groups = 1, strides = array<i64: 2>}
      : (tensor<2x4x6xf32>, tensor<4x4x1xf32>) -> tensor<2x4x3xf32>
  return %y : tensor<2x4x3xf32>
}
