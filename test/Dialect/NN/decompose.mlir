// RUN: mod-opt %s --split-input-file --nn-decompose | FileCheck %s

// Patches do not overlap, so they are a view of the image.
// CHECK-LABEL: @patches(
// CHECK-NOT: nn.take
// CHECK: nn.matmul {{.*}} (tensor<1x8x48xf32>, tensor<48x5xf32>)
func.func @patches(%x: tensor<2x3x8x8xf32>, %w: tensor<5x3x4x4xf32>) -> tensor<2x5x2x2xf32> {
  %y = nn.conv %x, %w {strides = array<i64: 4, 4>, dilations = array<i64: 1, 1>, groups = 1}
      : (tensor<2x3x8x8xf32>, tensor<5x3x4x4xf32>) -> tensor<2x5x2x2xf32>
  return %y : tensor<2x5x2x2xf32>
}

// -----

!x = tensor<3x8xf32>
// CHECK-LABEL: @rope(
// CHECK: %[[HIGH:.+]] = nn.slice %arg0 axis 1 from <4>
// CHECK: %[[NEGATED:.+]] = nn.map neg %[[HIGH]]
// CHECK: nn.concat %[[NEGATED]],
func.func @rope(%x: !x, %cos: !x, %sin: !x) -> !x {
  %y = nn.rope %x, %cos, %sin : (!x, !x, !x) -> !x
  return %y : !x
}
