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
