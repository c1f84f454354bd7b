// RUN: mod-opt %s --mod-decode | FileCheck %s
// RUN: mod-opt %s --kernel-attach-target --kernel-build-entries=decode --kernel-fuse | FileCheck %s --check-prefix=FUSED

// CHECK-LABEL: func private @source(
// CHECK-SAME: nn.source_caches = [#nn.dims<T, 16>]
// CHECK: nn.matmul
// CHECK: nn.append {{.+}} -> tensor<?x?x16xf32, #nn.dims<B, T, 16>>
// CHECK-NEXT: return{{$}}

// The source gives only its sizes, and its cache gains no rows.
// CHECK-LABEL: func @main(
// CHECK-SAME: #nn.dims<B, T, 8, 0>
// CHECK-SAME: caches = [<width = 16>]>
// CHECK-NOT: nn.matmul
// CHECK: nn.cached_attention
// CHECK: nn.append {{.+}} (tensor<?x0x16xf32, #nn.dims<B, 0, 16>>,
// CHECK: nn.cached_attention

// FUSED: nn.roles = {input_0 = "features", input_1 = "features"}
// FUSED-LABEL: func @source(
// FUSED: kernel.matmul
// FUSED-LABEL: func @step(
// FUSED-NOT: kernel.matmul
// FUSED-COUNT-2: kernel.attention_step

!x = tensor<?x?x2x4xf32, #nn.dims<B, S, 2, 4>>
!source = tensor<?x?x8xf32, #nn.dims<B, T, 8>>
!heads = tensor<?x?x2x4xf32, #nn.dims<B, T, 2, 4>>
!positions = tensor<?xi64, #nn.dims<S>>
!queries = tensor<1x1x?x1xi64, #nn.dims<1, 1, S, 1>>
!shown = tensor<1x1x?x?xi1, #nn.dims<1, 1, S, S>>
!mask = tensor<1x1x?x?xf32, #nn.dims<1, 1, S, S>>

func.func @main(%x: !x, %source: !source) -> !x {
  // It is causal whatever the sums are, as transformers' mask of packed sequences is.
  %keys = nn.iota : !positions
  %queries = nn.reshape %keys : (!positions) -> !queries
  %causal = nn.map le %keys, %queries : (!positions, !queries) -> !shown
  %sums = nn.cumsum %keys axis 0 : (!positions) -> !positions
  %packed = nn.map le %queries, %sums : (!queries, !positions) -> !shown
  %shown = nn.map and %causal, %packed : (!shown, !shown) -> !shown
  %zero = nn.constant dense<0.0> : tensor<f32>
  %least = nn.constant dense<-3.0e38> : tensor<f32>
  %mask = nn.map select %shown, %zero, %least : (!shown, tensor<f32>, tensor<f32>) -> !mask
  %y = nn.attention %x, %x, %x masks %mask {scale = 0.5 : f32} : (!x, !x, !x, !mask) -> !x

  %w = nn.weight "w" : tensor<8x8xf32>
  %projected = nn.matmul %source, %w : (!source, tensor<8x8xf32>) -> !source
  %heads = nn.reshape %projected : (!source) -> !heads
  %z = nn.attention %y, %heads, %heads {scale = 0.5 : f32} : (!x, !heads, !heads) -> !x
  return %z : !x
}
