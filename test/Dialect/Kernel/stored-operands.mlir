// RUN: mod-opt %s --split-input-file --kernel-fuse | FileCheck %s

// A product reads two inputs where they lie, and more from a buffer.
// CHECK-LABEL: @two(
// CHECK-NOT:   kernel.rows
// CHECK:       kernel.matmul
!x = tensor<?x8xf32, #nn.dims<S, 8>>
!joined = tensor<?x16xf32, #nn.dims<S, 16>>
func.func @two(%a: !x, %b: !x) -> !x {
  %w = nn.weight "w" : tensor<16x8xf32>
  %joined = nn.concat %a, %b axis 1 : (!x, !x) -> !joined
  %y = nn.matmul %joined, %w : (!joined, tensor<16x8xf32>) -> !x
  return %y : !x
}

// -----

// CHECK-LABEL: @three(
// CHECK:       %[[JOINED:.+]] = kernel.alloc factor <24*S>
// CHECK:       kernel.rows
// CHECK:       kernel.matmul
// CHECK:       kernel.load %[[JOINED]][
!x = tensor<?x8xf32, #nn.dims<S, 8>>
!joined = tensor<?x24xf32, #nn.dims<S, 24>>
func.func @three(%a: !x, %b: !x, %c: !x) -> !x {
  %w = nn.weight "w" : tensor<24x8xf32>
  %joined = nn.concat %a, %b, %c axis 1 : (!x, !x, !x) -> !joined
  %y = nn.matmul %joined, %w : (!joined, tensor<24x8xf32>) -> !x
  return %y : !x
}

// -----

// A finite addend that is never chosen needs no buffer of each query's best.
// CHECK-LABEL: @unchosen(
// CHECK-NOT:   kernel.reduce max
// CHECK:       } mask {
// CHECK:       kernel.yield %{{[a-z_0-9]+}} : f32
!x = tensor<1x5x2x8xf32>
func.func @unchosen(%x: !x) -> !x {
  %shown = nn.constant dense<true> : tensor<1x1x5x5xi1>
  %zero = nn.constant dense<0.0> : tensor<f32>
  %low = nn.constant dense<-1.0e38> : tensor<f32>
  %mask = nn.map select %shown, %zero, %low : (tensor<1x1x5x5xi1>, tensor<f32>, tensor<f32>) -> tensor<1x1x5x5xf32>
  %y = nn.attention %x, %x, %x masks %mask {scale = 1.0 : f32} : (!x, !x, !x, tensor<1x1x5x5xf32>) -> !x
  return %y : !x
}
