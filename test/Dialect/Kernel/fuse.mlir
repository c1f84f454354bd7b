// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="preset=paper blocks=0" --kernel-fuse \
// RUN:   | mod-opt | FileCheck %s
// RUN: mod-opt %S/../Inputs/block.mlir --kernel-fuse | FileCheck %s --check-prefix=DENSE
// RUN: mod-opt %s --split-input-file --kernel-fuse --verify-diagnostics

// No buffer grows with the square of the length.
// CHECK: @main(%[[X:[^:]+]]:
// CHECK-NOT: kernel.alloc <{{[^>]*}}S*S
// CHECK: kernel.rows
// CHECK: kernel.reduce sum
// CHECK: kernel.select topk{{.*}} into %[[ROWS:.+]], %[[COUNTS:.+]] : memref

// The norm stops at the count, and its gather is an address.
// CHECK: kernel.rows{{.*}} limit
// CHECK: kernel.load %[[COUNTS]][
// CHECK: kernel.load %[[ROWS]][
// CHECK: kernel.load %[[X]][

// The causal mask is computed from the routed positions.
// CHECK: kernel.attention
// CHECK: } mask {
// CHECK-COUNT-2: kernel.load %[[ROWS]][

// The caller owns x, so it is copied. The scatter is the matmul's epilogue.
// CHECK: kernel.rows{{.*}} {copy}
// CHECK: kernel.store %{{.+}}, %[[Y:.+]][
// CHECK: kernel.matmul{{.*}} packed
// CHECK: } epilogue {
// CHECK: kernel.load %[[ROWS]][
// CHECK: kernel.store %{{.+}}, %[[Y]][

// Nothing here depends on a target, which may store factors in another type.
// DENSE-DAG: kernel.pack <"w" : tensor<8x8xf32>> offset 0 shape [8, 8] strides [8, 1] : memref<?xf32>
// DENSE-DAG: kernel.alloc factor <8*B*S> : memref<?xf32>
// DENSE-DAG: kernel.alloc <8*B*S> : memref<?xf32>

// expected-error @+1 {{cannot fuse 'nn.rope'; run --nn-decompose first}}
module {
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    %y = nn.rope %x, %x, %x : (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
    return %y : tensor<4xf32>
  }
}

// -----

!x = tensor<2x8xf32>
!rows = tensor<2x?xi64, #nn.dims<2, k>>
// expected-error @+1 {{'nn.reduce' reduces over the slots of a route}}
module {
  func.func @main(%x: !x) -> tensor<2x1xi64> {
    %rows, %counts = mod.route topk %x {block = 0, capacity = "0.5", keep_first = 0} : (!x) -> (!rows, tensor<2xi64>)
    %sum = nn.reduce max %rows axis 1 : (!rows) -> tensor<2x1xi64>
    return %sum : tensor<2x1xi64>
  }
}

// -----

!x = tensor<2x8xf32>
!rows = tensor<2x?xi64, #nn.dims<2, k>>
// expected-error @+1 {{two routes define the symbol k}}
module {
  func.func @main(%x: !x) -> (!rows, !rows) {
    %a:2 = mod.route topk %x {block = 0, capacity = "0.5", keep_first = 0} : (!x) -> (!rows, tensor<2xi64>)
    %b:2 = mod.route topk %x {block = 1, capacity = "0.25", keep_first = 0} : (!x) -> (!rows, tensor<2xi64>)
    return %a#0, %b#0 : !rows, !rows
  }
}
