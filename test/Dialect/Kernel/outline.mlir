// RUN: mod-opt %s --kernel-fuse --kernel-outline | FileCheck %s

!x = tensor<?x8xf32, #nn.dims<n, 8>>
// CHECK-LABEL: @main(
// CHECK-COUNT-2: call @rows_0(
// CHECK-NEXT: call @rows_1(
// CHECK-COUNT-2: func.func private
// CHECK-NOT: func.func
func.func @main(%x: !x) -> !x {
  %0 = nn.softmax %x axis 1 : (!x) -> !x
  %1 = nn.softmax %0 axis 1 : (!x) -> !x
  %2 = nn.softmax %1 axis 0 : (!x) -> !x
  return %2 : !x
}
