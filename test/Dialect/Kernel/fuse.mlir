// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="preset=paper blocks=0" --kernel-fuse \
// RUN:   | mod-opt | FileCheck %s
// RUN: mod-opt %S/../Inputs/block.mlir --kernel-fuse="operand-type=bf16 panel-width=64" | FileCheck %s --check-prefix=BF16
// RUN: not mod-opt %S/../Inputs/block.mlir --kernel-fuse=operand-type=i8 2>&1 | FileCheck %s --check-prefix=TYPE
// RUN: mod-opt %s --kernel-fuse --verify-diagnostics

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

// BF16-DAG: kernel.pack "w" {{.*}} panel = array<i64: 1, 64>{{.*}} : memref<?xbf16>
// BF16-DAG: kernel.alloc <8*B*S> : memref<?xbf16>
// BF16-DAG: kernel.alloc <8*B*S> : memref<?xf32>

// TYPE: error: option 'operand-type'

// expected-error @+1 {{cannot fuse 'nn.rope'; run --nn-decompose first}}
module {
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    %y = nn.rope %x, %x, %x : (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
    return %y : tensor<4xf32>
  }
}
