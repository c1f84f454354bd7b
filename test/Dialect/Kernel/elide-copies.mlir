// RUN: mod-opt %s --split-input-file --kernel-fuse --kernel-elide-copies | FileCheck %s

!x = tensor<2x8xf32>
!rows = tensor<2x?xi64, #nn.dims<2, k>>
!picked = tensor<2x?xf32, #nn.dims<2, k>>
// CHECK-LABEL: @dead_base(
// CHECK-NOT: {copy}
// CHECK: kernel.store %{{.+}}, %arg1[
// CHECK-NOT: {copy}
// CHECK: kernel.rows
// CHECK: kernel.load %arg1[%[[OFFSET:.+]]]
// CHECK: kernel.store %{{.+}}, %arg1[%[[OFFSET]]]
func.func @dead_base(%input: !x) -> !x {
  %x = nn.softmax %input axis 1 : (!x) -> !x
  %rows, %counts = mod.route topk %x {block = 0, capacity = "0.5", keep_first = 0} : (!x) -> (!rows, tensor<2xi64>)
  %u = mod.gather %x[%rows] : (!x, !rows) -> !picked
  %y = mod.scatter_add %u into %x[%rows] : (!picked, !x, !rows) -> !x
  return %y : !x
}

// -----

!x = tensor<2x8xf32>
!rows = tensor<2x?xi64, #nn.dims<2, k>>
!picked = tensor<2x?xf32, #nn.dims<2, k>>
// CHECK-LABEL: @base_is_read_later(
// CHECK: {copy}
func.func @base_is_read_later(%input: !x) -> !x {
  %x = nn.softmax %input axis 1 : (!x) -> !x
  %rows, %counts = mod.route topk %x {block = 0, capacity = "0.5", keep_first = 0} : (!x) -> (!rows, tensor<2xi64>)
  %u = mod.gather %x[%rows] : (!x, !rows) -> !picked
  %y = mod.scatter_add %u into %x[%rows] : (!picked, !x, !rows) -> !x
  %z = nn.map mul %x, %y : (!x, !x) -> !x
  return %z : !x
}

// -----

!x = tensor<2x8xf32>
!rows = tensor<2x?xi64, #nn.dims<2, k>>
!picked = tensor<2x?xf32, #nn.dims<2, k>>
// CHECK-LABEL: @base_is_read_elsewhere(
// CHECK: {copy}
func.func @base_is_read_elsewhere(%input: !x) -> !x {
  %x = nn.softmax %input axis 1 : (!x) -> !x
  %rows, %counts = mod.route topk %x {block = 0, capacity = "0.5", keep_first = 0} : (!x) -> (!rows, tensor<2xi64>)
  %reversed = nn.slice %x axis 1 from <7> {step = -1} : (!x) -> !x
  %u = mod.gather %reversed[%rows] : (!x, !rows) -> !picked
  %y = mod.scatter_add %u into %x[%rows] : (!picked, !x, !rows) -> !x
  return %y : !x
}
