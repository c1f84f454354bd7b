// RUN: %avx2
// RUN: %avx512
// RUN: %sm_80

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

// CHECK: func private @matmul_2(
// CPU-SAME:  [#kernel.cpu<needs = "avx{{2|512}}", serial_items = <1>, grain = <2>, scratch_bytes = <{{[0-9]+}}>>]
// SM80-SAME: [#kernel.gpu<blocks = <2*floordiv(arg0 + 127, 128)>, threads = 128, shared_bytes = {{[0-9]+}}, estimate = <2*floordiv(arg0 + 127, 128), {{[0-9]+}}>>,
// GPU-SAME:  #kernel.gpu<blocks = <4*floordiv(arg0 + 63, 64)>

// The work items are counted from the route's count, not from its bound.
// CPU-LABEL: llvm.func hidden @matmul_2_count(
// CPU:         %[[COUNTS:.+]] = llvm.inttoptr
// CPU:         %[[AT:.+]] = llvm.getelementptr %[[COUNTS]][
// CPU-NEXT:    llvm.load %[[AT]]
// CPU-LABEL: llvm.func hidden @matmul_2(
// CPU-COUNT-2: llvm.inttoptr
// CPU:         %[[ROWS:.+]] = llvm.inttoptr
// CPU:         %[[X:.+]] = llvm.inttoptr
// CPU:         %[[Y:.+]] = llvm.inttoptr

// A block whose tile lies past the count exits at once.
// GPU-LABEL: llvm.func @matmul_2_v0(
// GPU-SAME:    %{{[^:]+}}: i64, %[[W:[^:]+]]: !llvm.ptr<1>, %[[COUNTS:[^:]+]]: !llvm.ptr<1>, %[[ROWS:[^:]+]]: !llvm.ptr<1>, %[[X:[^:]+]]: !llvm.ptr<1>, %[[Y:[^:]+]]:
// GPU:         %[[BLOCK:.+]] = nvvm.read.ptx.sreg.ctaid.x
// GPU:         %[[AT:.+]] = llvm.getelementptr %[[COUNTS]][
// GPU-NEXT:    %[[COUNT:.+]] = llvm.load %[[AT]]
// GPU-NEXT:    %[[IN_USE:.+]] = arith.cmpi slt, %{{.+}}, %[[COUNT]]
// GPU-NEXT:    scf.if %[[IN_USE]]

// The gather is the address that a row is copied from.
// CHECK:       %[[AT:.+]] = llvm.getelementptr %[[ROWS]][
// CHECK-NEXT:  %[[ROW:.+]] = llvm.load %[[AT]]
// CHECK:       %[[START:.+]] = arith.muli %[[ROW]], %c256
// CHECK-NEXT:  %[[OFFSET:.+]] = arith.addi %{{.+}}, %[[START]]
// CHECK-NEXT:  %[[TOKEN:.+]] = llvm.getelementptr %[[X]][%[[OFFSET]]]
// CPU-NEXT:    llvm.load %[[TOKEN]]
// GPU:         %[[STEP:.+]] = llvm.getelementptr %[[TOKEN]][
// GPU-NEXT:    %[[CHUNK:.+]] = llvm.getelementptr %[[STEP]][
// GPU:         nvvm.cp.async.shared.global %{{.+}}, %[[CHUNK]], 16

// The main loop knows nothing of it.
// AVX2:        %{{.+}}:12 = scf.for
// AVX2-COUNT-48: math.fma {{.+}} : vector<8xf32>
// AVX512:      %{{.+}}:24 = scf.for
// AVX512-COUNT-96: math.fma {{.+}} : vector<16xf32>
// GPU:         %{{.+}}:128 = scf.for
// GPU-NEXT:    nvvm.cp.async.wait.group 2
// SM80-COUNT-64: nvvm.mma.sync {{.+}}bf16

// The scatter is the epilogue: it adds to the row of the base, and stores there.
// CHECK:       %[[AT:.+]] = llvm.getelementptr %[[ROWS]][
// CHECK-NEXT:  %[[ROW:.+]] = llvm.load %[[AT]]
// CHECK:       %[[START:.+]] = arith.muli %[[ROW]], %c256
// CHECK-NEXT:  %[[OFFSET:.+]] = arith.addi %{{.+}}, %[[START]]
// CHECK-NEXT:  llvm.getelementptr %[[X]][%[[OFFSET]]]
// CHECK:       arith.addf
// CHECK:       %[[RESULT:.+]] = llvm.getelementptr %[[Y]][%[[OFFSET]]]
// CHECK:       llvm.store %{{.+}}, %[[RESULT]]
