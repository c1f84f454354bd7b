// RUN: %avx2
// RUN: %avx512
// RUN: %sm_80
// RUN: %sm_90a

!scores = tensor<?x?xf32, #nn.dims<B, S>>
!rows = tensor<?x?xi64, #nn.dims<B, K>>
!counts = tensor<?xi64, #nn.dims<B>>
func.func @main(%scores: !scores) -> !counts {
  %rows, %counts = mod.route topk %scores {capacity = "0.25"} : (!scores) -> (!rows, !counts)
  return %counts : !counts
}

// A work item, or a block, is a sequence.
// CHECK: func private @select_0(
// CPU-SAME: [#kernel.cpu<needs = "avx{{2|512}}", serial_items = <1>, grain = <1>, scratch_bytes = <{{.*}}arg1{{.*}}>>]
// GPU-SAME: [#kernel.gpu<blocks = <arg0>, threads = 1024,

// CPU-LABEL: llvm.func hidden @select_0(
// CPU:         %[[ROWS:.+]] = llvm.inttoptr
// CPU:         %[[COUNTS:.+]] = llvm.inttoptr
// GPU-LABEL: llvm.func @select_0_v0(
// GPU-SAME:    i64, %[[ROWS:[^:]+]]: !llvm.ptr<1>, %[[COUNTS:[^:]+]]:

// The k-th rank is found a bit at a time, or from histograms of 11 bits. Nothing is sorted.
// CPU:         scf.for %{{.+}} to %c33_i64 step %c1_i64
// AVX2:        arith.cmpi slt, {{.+}} : vector<8xi64>
// AVX512:      arith.cmpi slt, {{.+}} : vector<16xi64>
// GPU:         scf.for %{{.+}} to %c33_i64 step %c11_i64
// GPU:         llvm.atomicrmw add {{.+}} : !llvm.ptr<3>, i32

// The count stays in the device's memory.
// CHECK:       llvm.getelementptr %[[ROWS]][
// CHECK:       %[[AT:.+]] = llvm.getelementptr %[[COUNTS]][
// CHECK-NEXT:  llvm.store %{{.+}}, %[[AT]]
