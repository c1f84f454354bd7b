// RUN: mod-opt %s --mod-convert="preset=paper blocks=0" | FileCheck %s
// RUN: sed 's/norm rms %own .* :/cumsum %own axis 2 :/' %s \
// RUN:   | not mod-opt --mod-convert="preset=paper blocks=0" 2>&1 | FileCheck %s --check-prefix=MIXED

// A bias of the query and the key is computed for all tokens, and gathered twice.
// CHECK: %[[BIAS:.+]] = nn.map add {{.+}} -> tensor<2x1x8x8xf32>
// CHECK: %[[SWAPPED:.+]] = nn.reshape %[[BIAS]] {{.+}} -> tensor<2x8x1x8xf32>
// CHECK-NEXT: mod.gather %[[SWAPPED]][
// CHECK: mod.gather
// CHECK: nn.attention {{.+}} masks

// One that sums the tokens in between would let skipped ones be seen.
// MIXED: cannot route block 0: node 'attention' mixes tokens
!x = tensor<2x8x1x4xf32>
!rows = tensor<2x8x4xf32>
!queries = tensor<2x1x8x1xf32>
!keys = tensor<2x1x1x8xf32>
!bias = tensor<2x1x8x8xf32>
func.func @main(%rows: !rows) -> !rows {
  %sums = nn.reduce sum %rows axis 2 : (!rows) -> tensor<2x8x1xf32>
  %own = nn.reshape %sums : (tensor<2x8x1xf32>) -> !queries
  %queries = nn.norm rms %own {epsilon = 1.0 : f32} : (!queries) -> !queries
  %keys = nn.reshape %sums : (tensor<2x8x1xf32>) -> !keys
  %bias = nn.map add %queries, %keys : (!queries, !keys) -> !bias
  %x = nn.reshape %rows : (!rows) -> !x
  %mixed = nn.attention %x, %x, %x masks %bias {scale = 1.0 : f32} : (!x, !x, !x, !bias) -> !x loc("attention")
  %update = nn.reshape %mixed : (!x) -> !rows
  %y = nn.map add %rows, %update : (!rows, !rows) -> !rows
  return %y : !rows
}
