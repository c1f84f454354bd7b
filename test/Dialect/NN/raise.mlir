// RUN: mod-opt %s --split-input-file --nn-raise | FileCheck %s

!x = tensor<3x8xf32>
!s = tensor<f32>
// CHECK-LABEL: @activations(
// CHECK-NEXT: %[[GELU:.+]] = nn.map gelu %arg0
// CHECK-NEXT: nn.map silu %[[GELU]]
func.func @activations(%x: !x) -> !x {
  %half = nn.constant dense<0.5> : !s
  %one = nn.constant dense<1.0> : !s
  %root = nn.constant dense<1.41421354> : !s
  %0 = nn.map div %x, %root : (!x, !s) -> !x
  %1 = nn.map erf %0 : (!x) -> !x
  %2 = nn.map add %one, %1 : (!s, !x) -> !x
  %3 = nn.map mul %x, %2 : (!x, !x) -> !x
  %4 = nn.map mul %3, %half : (!x, !s) -> !x
  %5 = nn.map sigmoid %4 : (!x) -> !x
  %6 = nn.map mul %4, %5 : (!x, !x) -> !x
  return %6 : !x
}

// -----

!x = tensor<3x8xf32>
!s = tensor<f32>
// CHECK-LABEL: @another_constant_is_not_gelu(
// CHECK: nn.map erf
func.func @another_constant_is_not_gelu(%x: !x) -> !x {
  %half = nn.constant dense<0.5> : !s
  %one = nn.constant dense<1.0> : !s
  %root = nn.constant dense<1.41> : !s
  %0 = nn.map div %x, %root : (!x, !s) -> !x
  %1 = nn.map erf %0 : (!x) -> !x
  %2 = nn.map add %one, %1 : (!s, !x) -> !x
  %3 = nn.map mul %x, %2 : (!x, !x) -> !x
  %4 = nn.map mul %3, %half : (!x, !s) -> !x
  return %4 : !x
}

// -----

!x = tensor<3x8xf32>
!r = tensor<3x1xf32>
// CHECK-LABEL: @layer_norm(
// CHECK-NEXT: nn.norm layer %arg0 scale %arg1 bias %arg2 {epsilon = 2.5
// CHECK-NEXT: return
func.func @layer_norm(%x: !x, %scale: tensor<8xf32>, %bias: tensor<8xf32>) -> !x {
  %epsilon = nn.constant dense<0.25> : tensor<f32>
  %0 = nn.reduce mean %x axis 1 : (!x) -> !r
  %1 = nn.map sub %x, %0 : (!x, !r) -> !x
  %2 = nn.map mul %1, %1 : (!x, !x) -> !x
  %3 = nn.reduce mean %2 axis 1 : (!x) -> !r
  %4 = nn.map add %3, %epsilon : (!r, tensor<f32>) -> !r
  %5 = nn.map sqrt %4 : (!r) -> !r
  %6 = nn.map div %1, %5 : (!x, !r) -> !x
  %7 = nn.map mul %scale, %6 : (tensor<8xf32>, !x) -> !x
  %8 = nn.map add %7, %bias : (!x, tensor<8xf32>) -> !x
  return %8 : !x
}

// -----

!m = tensor<1x2x4x4xf32>
!row = tensor<1x1x4x1xf32>
!mask = tensor<1x1x4x4xf32>
// A finite fill erases the scores and adds itself. The step that un-hides wholly hidden rows stays.
// CHECK-LABEL: @masks(
// CHECK: %[[UNHIDDEN:.+]] = nn.map mul %arg2,
// CHECK: %[[KEEPS:.+]] = nn.map cast %arg3 {{.+}} -> tensor<1x1x4x4xi8>
// CHECK: %[[FILL:.+]] = nn.map select %arg3,
// CHECK: nn.attention {{.*}} masks %[[KEEPS]], %[[FILL]], %[[UNHIDDEN]] {scale = 5.0
// CHECK-NOT: nn.softmax
func.func @masks(%q: !m, %k: !m, %mask: !mask, %shown: tensor<1x1x4x4xi1>) -> !m {
  %min = nn.constant dense<-3.4e38> : tensor<f32>
  %two = nn.constant dense<2.0> : tensor<f32>
  %0 = nn.map eq %mask, %min : (!mask, tensor<f32>) -> tensor<1x1x4x4xi1>
  %1 = nn.map cast %0 : (tensor<1x1x4x4xi1>) -> !mask
  %2 = nn.reduce min %1 axis 3 : (!mask) -> !row
  %3 = nn.map cast %2 : (!row) -> tensor<1x1x4x1xi1>
  %4 = nn.map not %3 : (tensor<1x1x4x1xi1>) -> tensor<1x1x4x1xi1>
  %5 = nn.map cast %4 : (tensor<1x1x4x1xi1>) -> !row
  %6 = nn.map mul %mask, %5 : (!mask, !row) -> !mask
  %7 = nn.matmul %q, %k : (!m, !m) -> !m
  %8 = nn.map div %7, %two : (!m, tensor<f32>) -> !m
  %9 = nn.map select %shown, %8, %min : (tensor<1x1x4x4xi1>, !m, tensor<f32>) -> !m
  %10 = nn.map add %9, %6 : (!m, !mask) -> !m
  %11 = nn.softmax %10 axis 3 : (!m) -> !m
  %12 = nn.matmul %11, %k : (!m, !m) -> !m
  return %12 : !m
}

// -----

// A class token that RoPE spares is turned by an angle of 0.
// CHECK-LABEL: @spared_token(
// CHECK: %[[COS:.+]] = nn.concat {{.+}} axis 1 {{.+}} -> tensor<1x5x4xf32>
// CHECK: %[[SIN:.+]] = nn.concat {{.+}} axis 1 {{.+}} -> tensor<1x5x4xf32>
// CHECK: %[[ALL:.+]] = nn.rope %arg0, %[[COS]], %[[SIN]]
// CHECK-NEXT: return %[[ALL]]
!x = tensor<2x5x4xf32>
!first = tensor<2x1x4xf32>
!rest = tensor<2x4x4xf32>
!table = tensor<4x4xf32>
func.func @spared_token(%x: !x, %cos: !table, %sin: !table) -> !x {
  %first = nn.slice %x axis 1 from <0> : (!x) -> !first
  %rest = nn.slice %x axis 1 from <1> : (!x) -> !rest
  %turned = nn.rope %rest, %cos, %sin : (!rest, !table, !table) -> !rest
  %y = nn.concat %first, %turned axis 1 : (!first, !rest) -> !x
  return %y : !x
}
