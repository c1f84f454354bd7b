// RUN: %avx2
// RUN: %avx512
// RUN: %sm_80
// RUN: %sm_90a

!x = tensor<1x?x256xf32, #nn.dims<1, S, 256>>
!scores = tensor<1x?xf32, #nn.dims<1, S>>
!rows = tensor<1x?xi64, #nn.dims<1, K>>
!routed = tensor<1x?x256xf32, #nn.dims<1, K, 256>>
func.func @main(%x: !x, %scores: !scores, %base: !x) -> !x {
  %rows, %counts = mod.route topk %scores {capacity = "0.25"} : (!scores) -> (!rows, tensor<1xi64>)
  %tokens = mod.gather %x[%rows] : (!x, !rows) -> !routed
  %normed = nn.norm rms %tokens {epsilon = 1.0e-5 : f32} : (!routed) -> !routed
  %y = mod.scatter_add %normed into %base[%rows] : (!routed, !x, !rows) -> !x
  return %y : !x
}

// CHECK: func private @rows_2(
// CPU-SAME: [#kernel.cpu<needs = "avx{{2|512}}", serial_items = <4>, grain = <4>, scratch_bytes = <0>>]
// GPU-SAME: [#kernel.gpu<blocks = <floordiv(arg0 + 1, 2)>, threads = 64, shared_bytes = 0>]

// CPU-LABEL: llvm.func hidden @rows_2(
// CPU:         %[[COUNTS:.+]] = llvm.inttoptr
// CPU:         %[[ROWS:.+]] = llvm.inttoptr
// CPU:         %[[X:.+]] = llvm.inttoptr
// CPU:         %[[BASE:.+]] = llvm.inttoptr
// CPU:         %[[Y:.+]] = llvm.inttoptr
// GPU-LABEL: llvm.func @rows_2_v0(
// GPU-SAME:    %{{[^:]+}}: i64, %[[COUNTS:[^:]+]]: !llvm.ptr<1>, %[[ROWS:[^:]+]]: !llvm.ptr<1>, %[[X:[^:]+]]: !llvm.ptr<1>, %[[BASE:[^:]+]]: !llvm.ptr<1>, %[[Y:[^:]+]]:

// Rows past the count do nothing.
// CHECK:       %[[AT:.+]] = llvm.getelementptr %[[COUNTS]][
// CHECK-NEXT:  %[[COUNT:.+]] = llvm.load %[[AT]]
// CPU:         %[[END:.+]] = arith.minsi %{{.+}}, %[[COUNT]]
// CPU:         scf.for %{{.+}} to %[[END]]
// GPU-NEXT:    %[[IN_USE:.+]] = arith.cmpi slt, %{{.+}}, %[[COUNT]]
// GPU-NEXT:    scf.if %[[IN_USE]]

// The gather is an address, and the row is read in vectors.
// CHECK:       %[[AT:.+]] = llvm.getelementptr %[[ROWS]][
// CHECK-NEXT:  %[[ROW:.+]] = llvm.load %[[AT]]
// CHECK:       %[[START:.+]] = arith.muli %[[ROW]], %c256
// CHECK-NEXT:  %[[OFFSET:.+]] = arith.addi %{{.+}}, %[[START]]
// CHECK-NEXT:  %[[TOKEN:.+]] = llvm.getelementptr %[[X]][%[[OFFSET]]]
// AVX2-NEXT:   llvm.load %[[TOKEN]] {{.+}} -> vector<32xf32>
// AVX512-NEXT: llvm.load %[[TOKEN]] {{.+}} -> vector<64xf32>
// GPU-NEXT:    llvm.load %[[TOKEN]] {{.+}} -> vector<4xf32>
// GPU-COUNT-5: nvvm.shfl.sync bfly
// CHECK:       math.sqrt

// The scatter is the epilogue.
// CHECK:       llvm.getelementptr %[[BASE]][%[[OFFSET:.+]]]
// CHECK:       %[[SUM:.+]] = arith.addf
// CHECK:       %[[RESULT:.+]] = llvm.getelementptr %[[Y]][%[[OFFSET]]]
// CHECK:       llvm.store %[[SUM]], %[[RESULT]]
