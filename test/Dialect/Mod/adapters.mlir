// RUN: mod-opt %S/../Inputs/block.mlir --mod-add-adapters=rank=2 | FileCheck %s
// CHECK-DAG:  %[[DOWN:.+]] = nn.weight "mod.adapter.w.down" : tensor<8x2xf32>
// CHECK-DAG:  %[[UP:.+]] = nn.weight "mod.adapter.w.up" : tensor<2x8xf32>
// CHECK-DAG:  %[[W:.+]] = nn.weight "w"
// CHECK:      %[[PRODUCT:.+]] = nn.matmul %[[X:.+]], %[[W]]
// CHECK-NEXT: %[[NARROW:.+]] = nn.matmul %[[X]], %[[DOWN]]
// CHECK-NEXT: %[[CHANGE:.+]] = nn.matmul %[[NARROW]], %[[UP]]
// CHECK-NEXT: nn.map add %[[PRODUCT]], %[[CHANGE]]

// Merging leaves no trace, after routing too. Embeddings get no adapter.
// RUN: %transformer %t.onnx --layers=1 --positions=64
// RUN: mod-opt %t.onnx --mod-add-adapters --mod-convert=blocks=0 -o %t.mlir
// RUN: grep -c 'nn.weight "mod.adapter.*up"' %t.mlir | FileCheck %s --check-prefix=COUNT
// RUN: mod-opt %t.mlir --mod-merge-adapters -o %t.merged.mlir
// RUN: not grep mod.adapter %t.merged.mlir %t.merged.mlir.weights
// COUNT: {{^}}4{{$}}

// Names play no part, and the factors that are all zero stay apart in a file.
// RUN: mod-opt %t.onnx --mod-add-adapters -o %t.adapted.onnx
// RUN: sed 's/mod\.adapter\./my.low_rank./g' %t.adapted.onnx > %t.renamed.onnx
// RUN: mod-opt %t.renamed.onnx | grep -c 'nn.weight "my.low_rank.*up"' | FileCheck %s --check-prefix=COUNT
// RUN: mod-opt %t.renamed.onnx --mod-merge-adapters | not grep 'nn.weight "my.low_rank'

// DEFINE: %{error} = 2>&1 | FileCheck %s --check-prefix=ERROR
// RUN: not mod-opt %t.mlir --mod-add-adapters %{error} -DTEXT="down' already"
// RUN: not mod-opt %t.onnx --mod-add-adapters=rank=0 %{error} -DTEXT="option 'rank': expected an integer of at least 1"
// RUN: not mod-opt %t.onnx --mod-add-adapters=rank=64 %{error} -DTEXT="no block has a weight matrix wider than the rank, 64"
// RUN: not mod-opt %t.onnx --mod-merge-adapters %{error} -DTEXT="the model has no adapters"
// RUN: not mod-opt %s --mod-merge-adapters %{error} -DTEXT="weight 'w' is also used without its adapter"
// RUN: sed 's/matmul %x, %down/matmul %w, %down/' %s | not mod-opt --mod-merge-adapters %{error} \
// RUN:   -DTEXT="the model has no adapters"
// ERROR: error: {{.*}}[[TEXT]]

!m = tensor<4x4xf32>
func.func @main(%x: !m) -> (!m, !m) {
  %w = nn.weight "w" : !m
  %down = nn.weight "down" : tensor<4x2xf32>
  %up = nn.weight "up" : tensor<2x4xf32>
  %product = nn.matmul %x, %w : (!m, !m) -> !m
  %narrow = nn.matmul %x, %down : (!m, tensor<4x2xf32>) -> tensor<4x2xf32>
  %change = nn.matmul %narrow, %up : (tensor<4x2xf32>, tensor<2x4xf32>) -> !m
  %y = nn.map add %product, %change : (!m, !m) -> !m
  return %y, %w : !m, !m
}
