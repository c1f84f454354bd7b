// What only builtin tensors can say. test/Models/test_linalg.py has the rules of selection.

// RUN: mod-opt %s --convert-mod-to-linalg \
// RUN:   | mlir-opt --one-shot-bufferize=bufferize-function-boundaries --convert-linalg-to-loops --convert-scf-to-cf \
// RUN:       --expand-strided-metadata --lower-affine --convert-to-llvm --reconcile-unrealized-casts \
// RUN:   | mlir-runner --entry-point-result=void --shared-libs=%llvm_lib/libmlir_runner_utils.so \
// RUN:   | FileCheck %s

!matrix = tensor<?x?xf32>

func.func private @printMemrefF32(tensor<*xf32>)

func.func @print(%x: !matrix) {
  %0 = tensor.cast %x : !matrix to tensor<*xf32>
  call @printMemrefF32(%0) : (tensor<*xf32>) -> ()
  return
}

func.func @main() {
  %x = arith.constant dense<[[1., 2., 3., 4.], [5., 6., 7., 8.]]> : tensor<2x4xf32>

  // A static K may have room to spare.
  // CHECK:      [3, 4, 0],
  // CHECK-NEXT: [7, 8, 0]
  %top:2 = mod.route topk %x {capacity = "0.5"} : (tensor<2x4xf32>) -> (tensor<2x3xi64>, tensor<2xi64>)
  %0 = mod.gather %x[%top#0] : (tensor<2x4xf32>, tensor<2x3xi64>) -> !matrix
  call @print(%0) : (!matrix) -> ()

  // A source serves every sequence even if it has one only at run time. Rows out of range gather zeros.
  // CHECK:      [40, 0, 10],
  // CHECK-NEXT: [20, 20, 0]
  %rows = arith.constant dense<[[3, -1, 0], [1, 1, 4]]> : tensor<2x3xi64>
  %table = arith.constant dense<[[10., 20., 30., 40.]]> : tensor<1x4xf32>
  %1 = tensor.cast %table : tensor<1x4xf32> to !matrix
  %taken = mod.gather %1[%rows] : (!matrix, tensor<2x3xi64>) -> !matrix
  call @print(%taken) : (!matrix) -> ()

  // They scatter nothing, whatever their gates. Of two slots with one row, the last counts.
  // CHECK:      [31, 2, 3, 44],
  // CHECK-NEXT: [5, 106, 7, 8]
  %gates = arith.constant dense<[[1., 0x7FC00000, 3.], [4., 5., 0x7FC00000]]> : tensor<2x3xf32>
  %2 = mod.scatter_add %taken into %x[%rows] gated %gates
      : (!matrix, tensor<2x4xf32>, tensor<2x3xi64>, tensor<2x3xf32>) -> tensor<2x4xf32>
  %3 = tensor.cast %2 : tensor<2x4xf32> to !matrix
  call @print(%3) : (!matrix) -> ()

  // A predictor reads its logits, and may select no token at all.
  // CHECK:      sizes = [2, 0]
  // CHECK:      [1, 2, 3, 4],
  // CHECK-NEXT: [5, 6, 7, 8]
  %logits = arith.constant dense<-1.> : tensor<2x4xf32>
  %none:2 = mod.route predictor %x logits %logits : (tensor<2x4xf32>, tensor<2x4xf32>) -> (tensor<2x?xi64>, tensor<2xi64>)
  %4 = mod.gather %x[%none#0] : (tensor<2x4xf32>, tensor<2x?xi64>) -> !matrix
  call @print(%4) : (!matrix) -> ()
  %5 = mod.scatter_add %4 into %x[%none#0] : (!matrix, tensor<2x4xf32>, tensor<2x?xi64>) -> tensor<2x4xf32>
  %6 = tensor.cast %5 : tensor<2x4xf32> to !matrix
  call @print(%6) : (!matrix) -> ()
  return
}
