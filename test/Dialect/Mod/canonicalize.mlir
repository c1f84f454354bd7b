// RUN: mod-opt %s --canonicalize | FileCheck %s

!scores = tensor<2x8xf32>
!rows = tensor<2x?xi64, #nn.dims<2, k>>
!gates = tensor<2x?xf32, #nn.dims<2, k>>
!tokens = tensor<2x8x4xf32>
!picked = tensor<2x?x4xf32, #nn.dims<2, k, 4>>

// CHECK-LABEL: @trivial_operands_go(
// CHECK-SAME: %[[SCORES:[^:]+]]: {{[^,]+}}, %[[X:[^:]+]]:
// CHECK: mod.route topk %[[SCORES]] {block
// CHECK: return %[[X]],
func.func @trivial_operands_go(%scores: !scores, %x: !tokens) -> (!tokens, !rows) {
  %all = nn.constant dense<true> : tensor<2x8xi1>
  %rows, %counts = mod.route topk %scores real %all {block = 0, capacity = "0.5", keep_first = 0}
      : (!scores, tensor<2x8xi1>) -> (!rows, tensor<2xi64>)
  %zero = nn.constant dense<0.0> : tensor<f32>
  %one = nn.constant dense<1.0> : tensor<f32>
  %zeros = nn.broadcast %zero : (tensor<f32>) -> !picked
  %ones = nn.broadcast %one : (tensor<f32>) -> !gates
  %y = mod.scatter_add %zeros into %x[%rows] gated %ones : (!picked, !tokens, !rows, !gates) -> !tokens
  return %y, %rows : !tokens, !rows
}

// CHECK-LABEL: @reads_back_only_ungated_updates(
// CHECK-SAME: %[[X:[^:]+]]: tensor<2x8x4xf32>, %[[U:[^:]+]]:
// CHECK: %[[GATED:.+]] = mod.scatter_add {{.*}} gated
// CHECK: %[[OLD:.+]] = mod.gather %[[X]][
// CHECK: nn.map add %[[OLD]], %[[U]]
// CHECK: mod.gather %[[GATED]][
func.func @reads_back_only_ungated_updates(%x: !tokens, %u: !picked, %g: !gates, %scores: !scores) -> (!picked, !picked) {
  %rows, %counts = mod.route threshold %scores {block = 0, capacity = "0.5", keep_first = 0}
      : (!scores) -> (!rows, tensor<2xi64>)
  %plain = mod.scatter_add %u into %x[%rows] : (!picked, !tokens, !rows) -> !tokens
  %gated = mod.scatter_add %u into %x[%rows] gated %g : (!picked, !tokens, !rows, !gates) -> !tokens
  %a = mod.gather %plain[%rows] : (!tokens, !rows) -> !picked
  %b = mod.gather %gated[%rows] : (!tokens, !rows) -> !picked
  return %a, %b : !picked, !picked
}

// CHECK-LABEL: @builtin_constants_go(
// CHECK-SAME: %[[SCORES:[^:]+]]: {{[^,]+}}, %[[X:[^:]+]]:
// CHECK-NEXT: mod.route topk %[[SCORES]] {block
// CHECK-NEXT: return %[[X]],
func.func @builtin_constants_go(%scores: !scores, %x: !tokens) -> (!tokens, tensor<2x4xi64>) {
  %all = arith.constant dense<true> : tensor<2x8xi1>
  %none = arith.constant dense<0> : tensor<2xi64>
  %rows, %counts = mod.route topk %scores real %all earlier %none {capacity = "0.5"}
      : (!scores, tensor<2x8xi1>, tensor<2xi64>) -> (tensor<2x4xi64>, tensor<2xi64>)
  %zeros = arith.constant dense<0.0> : tensor<2x4x4xf32>
  %ones = arith.constant dense<1.0> : tensor<2x4xf32>
  %y = mod.scatter_add %zeros into %x[%rows] gated %ones
      : (tensor<2x4x4xf32>, !tokens, tensor<2x4xi64>, tensor<2x4xf32>) -> !tokens
  return %y, %rows : !tokens, tensor<2x4xi64>
}

// An unused slot gathers zeros, and not its update.
// CHECK-LABEL: @builtin_updates_are_not_read_back(
// CHECK-NEXT: %[[Y:.+]] = mod.scatter_add
// CHECK-NEXT: mod.gather %[[Y]][
func.func @builtin_updates_are_not_read_back(%x: !tokens, %u: tensor<2x?x4xf32>, %rows: tensor<2x?xi64>) -> tensor<2x?x4xf32> {
  %y = mod.scatter_add %u into %x[%rows] : (tensor<2x?x4xf32>, !tokens, tensor<2x?xi64>) -> !tokens
  %z = mod.gather %y[%rows] : (!tokens, tensor<2x?xi64>) -> tensor<2x?x4xf32>
  return %z : tensor<2x?x4xf32>
}
