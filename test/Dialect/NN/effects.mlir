// RUN: mod-opt %s --cse --canonicalize | FileCheck %s

// An append writes its cache, so it is neither merged nor dropped.
// CHECK-COUNT-2: nn.append
!x = tensor<2x3x4xf32>
func.func @main(%x: !x, %memory: tensor<0xf32>, %i: tensor<2xi64>) {
  %a = nn.append %x, %memory, %i, %i : (!x, tensor<0xf32>, tensor<2xi64>, tensor<2xi64>) -> !x
  %b = nn.append %x, %memory, %i, %i : (!x, tensor<0xf32>, tensor<2xi64>, tensor<2xi64>) -> !x
  return
}
