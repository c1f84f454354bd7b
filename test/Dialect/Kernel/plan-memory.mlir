// RUN: mod-opt %s --kernel-fuse --kernel-outline --kernel-plan-memory | FileCheck %s

// A chain of three buffers takes two slots.
!x = tensor<?x64xf32, #nn.dims<n, 64>>
// CHECK: kernel.workspace = #nn.dims<512*n>
// CHECK-DAG: kernel.alloc <64*n> at <0>
// CHECK-DAG: kernel.alloc <64*n> at <256*n>
// CHECK-DAG: kernel.alloc <64*n> at <0>
func.func @main(%x: !x) -> !x {
  %0 = nn.softmax %x axis 1 : (!x) -> !x
  %1 = nn.softmax %0 axis 1 : (!x) -> !x
  %2 = nn.softmax %1 axis 1 : (!x) -> !x
  %3 = nn.softmax %2 axis 1 : (!x) -> !x
  return %3 : !x
}
