// RUN: %python -c 'import numpy as np; from safetensors.numpy import save_file; \
// RUN:   save_file({"scale": np.float32([1, 1, 1, 1, 1, 99, 1, 1]), "w": np.ones((8, 4), "f4")}, "%t.mlir.weights")'
// RUN: cp %s %t.mlir
// RUN: mod-opt %t.mlir --kernel-attach-target=precision=int8 --kernel-separate-outliers | FileCheck %s
// RUN: mod-opt %t.mlir --kernel-attach-target --kernel-separate-outliers | FileCheck %s --check-prefix=FLOATS

// Feature 5 is 0 in the product of bytes, and meets its row of the weight in f32.
// CHECK: %[[NORMED:.+]] = nn.norm
// CHECK: %[[REST:.+]] = nn.map select %{{.+}}, %{{.+}}, %[[NORMED]]
// CHECK: %[[SUM:.+]] = nn.matmul %[[REST]]
// CHECK: %[[ROW:.+]] = nn.weight {{.+}} : tensor<4xf32>
// CHECK: %[[OUTLIER:.+]] = nn.slice %[[NORMED]] axis 1 from <5>
// CHECK: %[[PART:.+]] = nn.map mul %[[OUTLIER]], %[[ROW]]
// CHECK: nn.map add %[[SUM]], %[[PART]]

// FLOATS-NOT: nn.slice
func.func @main(%x: tensor<3x8xf32>) -> tensor<3x4xf32> {
  %scale = nn.weight "scale" : tensor<8xf32>
  %w = nn.weight "w" : tensor<8x4xf32>
  %normed = nn.norm rms %x scale %scale {epsilon = 1.0e-5 : f32} : (tensor<3x8xf32>, tensor<8xf32>) -> tensor<3x8xf32>
  %y = nn.matmul %normed, %w : (tensor<3x8xf32>, tensor<8x4xf32>) -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}
