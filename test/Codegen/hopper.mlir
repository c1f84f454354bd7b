// RUN: mod-opt %s --split-input-file --mod-lower="emit=vector target=sm_90a precision=bf16" --cse | FileCheck %s

// Dense rows come by tensor map, and frozen weights as ranges.
// CHECK: func private @matmul_0(
// CHECK-SAME: threads = 384, shared_bytes = {{[0-9]+}}, resident = 1,
// CHECK-SAME: maps = [#kernel.map<argument = {{[0-9]}}, offset = <0>, sizes = <256, arg{{[0-9]}}>, strides = <256>, box = <64, 128>>]
// CHECK-LABEL: llvm.func @matmul_0_v0(
// CHECK-SAME:    %[[MAP:[a-z0-9]+]]: !llvm.ptr {llvm.align = 64 : i64, llvm.byval = !llvm.array<128 x i8>, nvvm.grid_constant})
// CHECK:         nvvm.setmaxregister decrease 40
// CHECK:         nvvm.mbarrier.try_wait
// CHECK:         nvvm.cp.async.bulk.tensor.shared.cluster.global %{{.+}}, %[[MAP]],
// CHECK-COUNT-4: nvvm.cp.async.bulk.shared.cluster.global
// CHECK:         nvvm.setmaxregister increase 232
// A stage is released a step later, so products stay in flight.
// CHECK:         %{{.+}}:128 = scf.for
// CHECK:           nvvm.mbarrier.try_wait
// CHECK:           wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16
// CHECK:           wgmma.wait_group.sync.aligned 1
// CHECK:           nvvm.mbarrier.arrive
// CHECK:         wgmma.wait_group.sync.aligned 0
// CHECK:         nvvm.stmatrix
// In the next variant, the consumers take turns.
// CHECK-LABEL: llvm.func @matmul_0_v1(
// CHECK:         nvvm.barrier id
// CHECK:         wgmma.mma_async.sync.aligned.m64n128k16
// CHECK:         llvm.nvvm.barrier.cta.arrive
!x = tensor<?x256xbf16, #nn.dims<S, 256>>
func.func @main(%x: !x) -> !x {
  %w = nn.weight "w" : tensor<256x256xbf16>
  %y = nn.matmul %x, %w : (!x, tensor<256x256xbf16>) -> !x
  return %y : !x
}

// -----

// A true gather is copied by the producer's threads, and its readers fence.
// CHECK-LABEL: llvm.func @matmul_2_v0(
// CHECK:         nvvm.setmaxregister decrease 88
// CHECK:         nvvm.cp.async.shared.global
// CHECK:         nvvm.cp.async.mbarrier.arrive
// CHECK:         nvvm.setmaxregister increase 208
// CHECK:         nvvm.mbarrier.try_wait
// CHECK:         nvvm.fence.proxy
// CHECK:         wgmma.mma_async
!x = tensor<1x?x256xbf16, #nn.dims<1, S, 256>>
!scores = tensor<1x?xf32, #nn.dims<1, S>>
!rows = tensor<1x?xi64, #nn.dims<1, K>>
!routed = tensor<1x?x256xbf16, #nn.dims<1, K, 256>>
func.func @main(%x: !x, %scores: !scores) -> !x {
  %w = nn.weight "w" : tensor<256x256xbf16>
  %rows, %counts = mod.route topk %scores {capacity = "0.25"} : (!scores) -> (!rows, tensor<1xi64>)
  %tokens = mod.gather %x[%rows] : (!x, !rows) -> !routed
  %updates = nn.matmul %tokens, %w : (!routed, tensor<256x256xbf16>) -> !routed
  %y = mod.scatter_add %updates into %x[%rows] : (!routed, !x, !rows) -> !x
  return %y : !x
}

// -----

// Blocks have 192 or 128 queries.
// CHECK: func private @attention_0(
// CHECK-SAME: threads = 512,
// CHECK-SAME: sizes = <64, arg{{[0-9]}}, 2>, strides = <128, 64>, box = <64, 192, 1>
// CHECK-SAME: threads = 384,
// CHECK-LABEL: llvm.func @attention_0_v0(
// CHECK:         nvvm.setmaxregister increase 160
// CHECK:         llvm.nvvm.ex2.approx.ftz.f32
// The next scores and the last values are issued, and the softmax overlaps those.
// CHECK:         wgmma.mma_async.sync.aligned.m64n128k16
// CHECK:         wgmma.mma_async.sync.aligned.m64n64k16
// CHECK:         wgmma.wait_group.sync.aligned 1
// CHECK:         llvm.nvvm.ex2.approx.ftz.f32
// CHECK:         wgmma.wait_group.sync.aligned 0
!x = tensor<1x?x2x64xbf16, #nn.dims<1, S, 2, 64>>
func.func @main(%x: !x) -> !x {
  %y = nn.attention %x, %x, %x {scale = 0.125 : f32} : (!x, !x, !x) -> !x
  return %y : !x
}

// -----

// A third consumer would have no registers for a second mask.
// CHECK:      func private @attention_
// CHECK-SAME: variants = [#kernel.gpu<blocks = <{{[^>]*}}>, threads = 384,
!x = tensor<1x?x2x64xbf16, #nn.dims<1, S, 2, 64>>
!mask = tensor<1x1x1x?xi1, #nn.dims<1, 1, 1, S>>
func.func @main(%x: !x, %first: !mask, %second: !mask) -> !x {
  %y = nn.attention %x, %x, %x masks %first, %second {scale = 1.0 : f32} : (!x, !x, !x, !mask, !mask) -> !x
  return %y : !x
}
