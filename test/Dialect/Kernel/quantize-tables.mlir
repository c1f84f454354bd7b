// RUN: %python -c 'import numpy as np; from safetensors.numpy import save_file; \
// RUN:   save_file({"words": np.ones((20, 8), "f4"), "places": np.ones((30, 8), "f4")}, "%t.mlir.weights")'
// RUN: cp %s %t.mlir
// DEFINE: %{quantize} = --kernel-build-entries --kernel-quantize-tables | FileCheck %s
// RUN: mod-opt %t.mlir --kernel-attach-target=precision=int8 %{quantize}
// RUN: mod-opt %t.mlir --kernel-attach-target %{quantize} --check-prefix=FLOATS

// CHECK-DAG: %[[PLACES:.+]] = nn.weight "places"
// CHECK-DAG: %[[CODES:.+]] = nn.weight {{.+}} : tensor<20x8xui8>
// CHECK:     %[[WORDS:.+]] = nn.dequantize %[[CODES]]
// CHECK:     nn.take %[[WORDS]]
// CHECK:     nn.take %[[PLACES]]

// FLOATS-NOT: nn.dequantize
func.func @main(%ids: tensor<1x3xi64>, %positions: tensor<1x3xi64>) -> tensor<1x3x8xf32> {
  %words = nn.weight "words" : tensor<20x8xf32>
  %places = nn.weight "places" : tensor<30x8xf32>
  %0 = nn.take %words[%ids] axis 0 : (tensor<20x8xf32>, tensor<1x3xi64>) -> tensor<1x3x8xf32>
  %1 = nn.take %places[%positions] axis 0 : (tensor<30x8xf32>, tensor<1x3xi64>) -> tensor<1x3x8xf32>
  %2 = nn.map add %0, %1 : (tensor<1x3x8xf32>, tensor<1x3x8xf32>) -> tensor<1x3x8xf32>
  %3 = nn.norm rms %2 {epsilon = 1.0e-5 : f32} : (tensor<1x3x8xf32>) -> tensor<1x3x8xf32>
  return %3 : tensor<1x3x8xf32>
}
