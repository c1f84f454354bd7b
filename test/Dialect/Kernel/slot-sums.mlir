// RUN: mod-opt %s --split-input-file --kernel-fuse --verify-diagnostics | FileCheck %s

!x = tensor<2x8xf32>
!rows = tensor<2x?xi64, #nn.dims<2, k>>
!picked = tensor<2x?xf32, #nn.dims<2, k>>
// CHECK-LABEL: @stops_at_the_count(
// CHECK: kernel.select {{.+}} into %{{.+}}, %[[COUNTS:[0-9]+]]
// CHECK: %[[COUNT:.+]] = kernel.load %[[COUNTS]]
// CHECK: kernel.reduce sum %[[COUNT]]
func.func @stops_at_the_count(%x: !x) -> tensor<2x1xf32> {
  %rows, %counts = mod.route threshold %x {block = 0, capacity = "0.5", keep_first = 0} : (!x) -> (!rows, tensor<2xi64>)
  %u = mod.gather %x[%rows] : (!x, !rows) -> !picked
  %y = nn.reduce sum %u axis 1 : (!picked) -> tensor<2x1xf32>
  return %y : tensor<2x1xf32>
}

// -----

!x = tensor<2x8xf32>
!rows = tensor<2x?xi64, #nn.dims<2, k>>
!picked = tensor<2x?xf32, #nn.dims<2, k>>
!swapped = tensor<?x2xf32, #nn.dims<k, 2>>
// expected-error @below {{sums over the slots of a route, but not sequence by sequence}}
module {
  func.func @main(%x: !x) -> tensor<1x2xf32> {
    %rows, %counts = mod.route threshold %x {block = 0, capacity = "0.5", keep_first = 0} : (!x) -> (!rows, tensor<2xi64>)
    %u = mod.gather %x[%rows] : (!x, !rows) -> !picked
    %t = nn.transpose %u [1, 0] : (!picked) -> !swapped
    %y = nn.reduce sum %t axis 0 : (!swapped) -> tensor<1x2xf32>
    return %y : tensor<1x2xf32>
  }
}
