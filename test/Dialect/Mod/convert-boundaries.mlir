// RUN: mod-opt %s --split-input-file --mod-convert="preset=paper blocks=all" | FileCheck %s

!x = tensor<2x8x4xf32>
!heads = tensor<2x8x1x4xf32>
// An embedding's scale is ahead of the fork, and a residual's is after it. The
// block is post-norm, so it ends with its norm.
// CHECK-LABEL: @scales(
// CHECK: %[[X:.+]] = nn.map mul %arg0,
// CHECK: %[[PICKED:.+]] = mod.gather %[[X]][
// CHECK: nn.map mul %[[PICKED]],
// CHECK: nn.norm
// CHECK: mod.scatter_add %{{.+}} into %[[X]][
func.func @scales(%embedding: !x) -> !x {
  %two = nn.constant dense<2.0> : tensor<f32>
  %x = nn.map mul %embedding, %two : (!x, tensor<f32>) -> !x
  %heads = nn.reshape %x : (!x) -> !heads
  %mixed = nn.attention %heads, %heads, %heads {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
  %update = nn.reshape %mixed : (!heads) -> !x
  %residual = nn.map mul %x, %two : (!x, tensor<f32>) -> !x
  %sum = nn.map add %residual, %update : (!x, !x) -> !x
  %y = nn.norm layer %sum {epsilon = 0.0 : f32} : (!x) -> !x
  return %y : !x
}

// -----

!x = tensor<8x2x4xf32>
!t = tensor<2x8x4xf32>
!heads = tensor<2x8x1x4xf32>
// CHECK-LABEL: @tokens_first(
// CHECK: mod.route {{.*}} (tensor<2x8xf32>)
// CHECK: %[[Y:.+]] = mod.scatter_add
// CHECK: nn.transpose %[[Y]] [1, 0, 2]
func.func @tokens_first(%x: !x) -> !x {
  %t = nn.transpose %x [1, 0, 2] : (!x) -> !t
  %heads = nn.reshape %t : (!t) -> !heads
  %mixed = nn.attention %heads, %heads, %heads {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
  %rows = nn.reshape %mixed : (!heads) -> !t
  %update = nn.transpose %rows [1, 0, 2] : (!t) -> !x
  %y = nn.map add %x, %update : (!x, !x) -> !x
  return %y : !x
}

// -----

!x = tensor<1x8x4xf32>
!flat = tensor<8x4xf32>
!heads = tensor<1x8x1x4xf32>
// One sequence, whose stream is flattened between the blocks.
// CHECK-LABEL: @flattened(
// CHECK-COUNT-2: mod.scatter_add {{.*}} -> tensor<1x8x4xf32>
func.func @flattened(%x: !x) -> !x {
  %0 = nn.reshape %x : (!x) -> !heads
  %1 = nn.attention %0, %0, %0 {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
  %2 = nn.reshape %1 : (!heads) -> !flat
  %3 = nn.reshape %x : (!x) -> !flat
  %4 = nn.map add %3, %2 : (!flat, !flat) -> !flat
  %y = nn.reshape %4 : (!flat) -> !x
  %5 = nn.reshape %y : (!x) -> !heads
  %6 = nn.attention %5, %5, %5 {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
  %7 = nn.reshape %6 : (!heads) -> !flat
  %8 = nn.reshape %y : (!x) -> !flat
  %9 = nn.map add %8, %7 : (!flat, !flat) -> !flat
  %z = nn.reshape %9 : (!flat) -> !x
  return %z : !x
}

// -----

!x = tensor<2x8x4xf32>
!heads = tensor<2x8x1x4xf32>
// An encoder and a decoder of one shape. The encoder's block ends ahead of the
// cross-attention, which takes routed queries and every key.
// CHECK-LABEL: @two_stacks(
// CHECK: %[[ENCODED:.+]] = mod.scatter_add %{{.+}} into %arg0[
// CHECK: %[[KEYS:.+]] = nn.reshape %[[ENCODED]]
// CHECK: nn.attention %{{.+}}, %[[KEYS]], %[[KEYS]] {{.*}} (tensor<2x?x1x4xf32, #nn.dims<2, k1, 1, 4>>,
// CHECK: %[[DECODED:.+]] = mod.scatter_add %{{.+}} into %arg1[
// CHECK: mod.scatter_add %{{.+}} into %[[DECODED]][
func.func @two_stacks(%source: !x, %target: !x) -> !x {
  %0 = nn.reshape %source : (!x) -> !heads
  %1 = nn.attention %0, %0, %0 {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
  %2 = nn.reshape %1 : (!heads) -> !x
  %encoded = nn.map add %source, %2 : (!x, !x) -> !x
  %keys = nn.reshape %encoded : (!x) -> !heads
  %3 = nn.reshape %target : (!x) -> !heads
  %4 = nn.attention %3, %3, %3 {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
  %5 = nn.reshape %4 : (!heads) -> !x
  %6 = nn.map add %target, %5 : (!x, !x) -> !x
  %7 = nn.reshape %6 : (!x) -> !heads
  %8 = nn.attention %7, %keys, %keys {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
  %9 = nn.reshape %8 : (!heads) -> !x
  %y = nn.map add %6, %9 : (!x, !x) -> !x
  %10 = nn.reshape %y : (!x) -> !heads
  %11 = nn.attention %10, %10, %10 {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
  %12 = nn.reshape %11 : (!heads) -> !x
  %z = nn.map add %y, %12 : (!x, !x) -> !x
  return %z : !x
}
