// RUN: mod-opt %s | mod-opt | FileCheck %s
// RUN: mod-opt %s --emit-bytecode | mod-opt --canonicalize | FileCheck %s --check-prefix=FOLD

// CHECK-LABEL: @dimensions(
// CHECK-SAME: #nn.dims<2*batch*sequence - past + 1, floordiv(height, 8) - 1, "past + 1">
// CHECK: nn.constant sizes<batch, 4> : tensor<2xi64>
func.func @dimensions(%x: tensor<?x?x?xf32, #nn.dims<1 + sequence * 2 * batch - past, floordiv(height - 8, 8), "past + 1">>) -> tensor<2xi64> {
  %sizes = nn.constant sizes<batch, 4> : tensor<2xi64>
  return %sizes : tensor<2xi64>
}

// FOLD-LABEL: @views_cancel(
// FOLD-SAME: %[[X:.+]]: tensor
// FOLD-NEXT: return %[[X]]
func.func @views_cancel(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = nn.transpose %x [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %1 = nn.transpose %0 [1, 0] : (tensor<3x2xf32>) -> tensor<2x3xf32>
  %2 = nn.reshape %1 : (tensor<2x3xf32>) -> tensor<6xf32>
  %3 = nn.reshape %2 : (tensor<6xf32>) -> tensor<2x3xf32>
  %4 = nn.slice %3 axis 1 from <0> : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %5 = nn.concat %4 axis 0 : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %6 = nn.broadcast %5 : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %7 = nn.map cast %6 : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %7 : tensor<2x3xf32>
}
