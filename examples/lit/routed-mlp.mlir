// A Mixture-of-Depths layer written by hand, among upstream ops.

// Only the routing ops are lowered. The layer's product has a row for each slot, and not for each token.
// RUN: %opt %s --convert-mod-to-linalg -o %t.mlir
// RUN: FileCheck %s --input-file=%t.mlir --implicit-check-not=mod.

// From there on, upstream's tools suffice.
// RUN: mlir-opt %t.mlir --convert-elementwise-to-linalg --one-shot-bufferize=bufferize-function-boundaries \
// RUN:     --convert-linalg-to-loops --expand-strided-metadata --lower-affine --convert-scf-to-cf \
// RUN:     --convert-to-llvm --reconcile-unrealized-casts \
// RUN:   | mlir-runner --entry-point-result=void --shared-libs=%runner_utils \
// RUN:   | FileCheck %s --check-prefix=RESULT

!tokens = tensor<?x?x2xf32>
!scalars = tensor<?x?xf32>
!rows = tensor<?x?xi64>

#tokens = affine_map<(b, s, o, i) -> (b, s, i)>
#weights = affine_map<(b, s, o, i) -> (i, o)>
#products = affine_map<(b, s, o, i) -> (b, s, o)>

// y = x + score * tanh(x . w) for the half of each sequence's real tokens that score highest, and y = x for the rest.
// CHECK-LABEL: func.func @routed_mlp(
// CHECK:         %[[TAKEN:.+]] = linalg.generic {{.*}} outs(%{{.+}} : tensor<?x?x2xf32>)
// CHECK:         %[[PRODUCT:.+]] = linalg.contract {{.*}} ins(%[[TAKEN]],
// CHECK:         %[[UPDATES:.+]] = math.tanh %[[PRODUCT]]
// CHECK:         tensor.extract %[[UPDATES]][
func.func @routed_mlp(%x: !tokens, %scores: !scalars, %real: tensor<?x?xi1>, %w: tensor<2x2xf32>) -> !tokens {
  %rows, %counts = mod.route topk %scores real %real {capacity = "1/2"}
      : (!scalars, tensor<?x?xi1>) -> (!rows, tensor<?xi64>)
  %taken = mod.gather %x[%rows] : (!tokens, !rows) -> !tokens
  %gates = mod.gather %scores[%rows] : (!scalars, !rows) -> !scalars

  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %batch = tensor.dim %taken, %c0 : !tokens
  %slots = tensor.dim %taken, %c1 : !tokens
  %empty = tensor.empty(%batch, %slots) : !tokens
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !tokens) -> !tokens
  %product = linalg.contract indexing_maps = [#tokens, #weights, #products]
      ins(%taken, %w : !tokens, tensor<2x2xf32>) outs(%zeros : !tokens) -> !tokens
  %updates = math.tanh %product : !tokens

  %y = mod.scatter_add %updates into %x[%rows] gated %gates : (!tokens, !tokens, !rows, !scalars) -> !tokens
  return %y : !tokens
}

// The first sequence routes tokens 1 and 3. The second has two real tokens, and routes token 0.
// tanh(1) is 0.761594, and tanh(2) is 0.964028.
// RESULT:      sizes = [2, 4, 2]
// RESULT-NEXT: [0, 0],
// RESULT-NEXT: [1, 2.28478],
// RESULT-NEXT: [0, 1],
// RESULT-NEXT: [2.52319, 2.52319]],
// RESULT-NEXT: [2, 0.964028],
// RESULT-NEXT: [0, 2],
// RESULT-NEXT: [2, 2],
// RESULT-NEXT: [3, 3]]]
// CHECK-LABEL: func.func @main(
func.func @main() {
  %x = arith.constant dense<[[[0., 0.], [1., 0.], [0., 1.], [1., 1.]],
                             [[2., 0.], [0., 2.], [2., 2.], [3., 3.]]]> : tensor<2x4x2xf32>
  %scores = arith.constant dense<[[0., 3., 1., 2.], [1., 0.5, 9., 9.]]> : tensor<2x4xf32>
  %real = arith.constant dense<[[true, true, true, true], [true, true, false, false]]> : tensor<2x4xi1>
  %swap = arith.constant dense<[[0., 1.], [1., 0.]]> : tensor<2x2xf32>

  %0 = tensor.cast %x : tensor<2x4x2xf32> to !tokens
  %1 = tensor.cast %scores : tensor<2x4xf32> to !scalars
  %2 = tensor.cast %real : tensor<2x4xi1> to tensor<?x?xi1>
  %y = call @routed_mlp(%0, %1, %2, %swap) : (!tokens, !scalars, tensor<?x?xi1>, tensor<2x2xf32>) -> !tokens
  %printed = tensor.cast %y : !tokens to tensor<*xf32>
  call @printMemrefF32(%printed) : (tensor<*xf32>) -> ()
  return
}

func.func private @printMemrefF32(tensor<*xf32>)
