// RUN: mod-opt %s --convert-nn-to-linalg --cse | FileCheck %s --implicit-check-not=nn.

// A whole model needs only upstream's dialects, and leaves no file of weights.
// RUN: rm -f %t.mlir.weights
// RUN: mod-opt %S/../Tools/Inputs/v1/routed.onnx --mod-to-linalg -o %t.mlir
// RUN: not test -e %t.mlir.weights
// RUN: mlir-opt %t.mlir | FileCheck %s --check-prefix=MODEL --implicit-check-not='{{(nn|mod)\.[a-z]}}'
// MODEL: func.func @main(%{{.+}}: tensor<?x?xi64> {ml_program.identifier = "input_ids"}
// MODEL: arith.constant dense_resource<
// MODEL: dialect_resources

!tokens = tensor<?x?x8xf32, #nn.dims<B, S, 8>>
!ids = tensor<?x?xi64, #nn.dims<B, S>>
!scores = tensor<?x?xf32, #nn.dims<B, S>>
!rows = tensor<?x?xi64, #nn.dims<B, K>>
!taken = tensor<?x?x8xf32, #nn.dims<B, K, 8>>

// CHECK-LABEL: func.func @main(
// CHECK-SAME:    tensor<?x?xi64> {ml_program.identifier = "ids"}
// CHECK-SAME:    tensor<5x8xi8> {ml_program.identifier = "input_2"}
// CHECK:       cf.assert %{{.+}}, "expected input 'input_1' of shape [B, S]"
// CHECK:       cf.assert %{{.+}}, "expected sizes with {{.*}}S{{.*}} >= 0"
// CHECK:       arith.uitofp
// CHECK:       cf.assert %{{.+}}, "an index is out of range: {{.*}} among 5 entries"

// The product has a row for each slot.
// CHECK:       %[[ROWS:.+]], %{{.+}} = mod.route threshold {{.*}} -> (tensor<?x?xi64>, tensor<?xi64>)
// CHECK:       %[[K:.+]] = tensor.dim %[[ROWS]], %c1
// CHECK:       %[[TAKEN:.+]] = mod.gather %{{.+}}[%[[ROWS]]]
// CHECK:       %[[EMPTY:.+]] = tensor.empty(%{{.+}}, %[[K]]) : tensor<?x?x8xf32>
// CHECK:       %[[ZEROS:.+]] = linalg.fill {{.*}} outs(%[[EMPTY]]
// CHECK:       %[[PRODUCT:.+]] = linalg.generic {{.*}}"reduction"]} ins(%[[TAKEN]], {{.*}} outs(%[[ZEROS]]
// CHECK:       mod.scatter_add %[[PRODUCT]]
func.func @main(%ids: !ids {nn.name = "ids"}, %scores: !scores, %codes: tensor<5x8xui8>, %w: tensor<8x8xf32>) -> !tokens
    attributes {nn.assume = #nn.dims<64 - S>} {
  %table = nn.map cast %codes : (tensor<5x8xui8>) -> tensor<5x8xf32>
  %x = nn.take %table[%ids] axis 0 : (tensor<5x8xf32>, !ids) -> !tokens
  %rows, %counts = mod.route threshold %scores : (!scores) -> (!rows, tensor<?xi64, #nn.dims<B>>)
  %taken = mod.gather %x[%rows] : (!tokens, !rows) -> !taken
  %product = nn.matmul %taken, %w : (!taken, tensor<8x8xf32>) -> !taken
  %y = mod.scatter_add %product into %x[%rows] : (!taken, !tokens, !rows) -> !tokens
  return %y : !tokens
}
