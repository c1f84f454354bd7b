// DEFINE: %{check} = emit=vector" | FileCheck %s --check-prefix
// RUN: mod-opt %s --mod-lower="cpu=znver4 precision=bf16 %{check}=DOT-BF16
// RUN: mod-opt %s --mod-lower="cpu=znver4 precision=int8 %{check}=VNNI
// RUN: mod-opt %s --mod-lower="cpu=avx2 precision=bf16 %{check}=SHIFTS --implicit-check-not=target_features
// RUN: mod-opt %s --mod-lower="cpu=avx2 precision=int8 %{check}=PAIRS --implicit-check-not=target_features
// RUN: mod-opt %s --mod-lower="cpu=alderlake precision=int8 %{check}=AVX-VNNI
// RUN: mod-opt %s --mod-lower="precision=int8 %{check}=ANY
// RUN: mod-opt %s --mod-lower="target=sm_80 precision=f16 %{check}=F16
// RUN: mod-opt %s --mod-lower="target=sm_90a precision=f16 %{check}=WGMMA
// RUN: mod-opt %s --mod-lower="target=sm_90a precision=f16 all-variants %{check}=ALL
// RUN: mod-opt %s --mod-lower="target=sm_90a precision=tf32 %{check}=TF32 --implicit-check-not=wgmma
// RUN: mod-compile %s --target=sm_80 --precision=f32 --all-variants --emit=ptx -o - | FileCheck %s --check-prefix=F32

func.func @main(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %w = nn.weight "w" : tensor<64x64xf32>
  %y = nn.matmul %x, %w : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  return %y : tensor<64x64xf32>
}

// Only a kernel that uses an extension asks for it.
// DOT-BF16: llvm.func hidden @matmul_0({{.+}}"+avx512bf16"
// DOT-BF16: llvm.x86.avx512bf16.dpbf16ps.512
// VNNI:     llvm.func hidden @matmul_0({{.+}}"+avx512vnni"
// VNNI:     llvm.x86.avx512.vpdpbusd.512
// SHIFTS:   arith.shli {{.+}} : vector<8xi32>
// SHIFTS:   math.fma {{.+}} : vector<8xf32>
// PAIRS-COUNT-4: llvm.x86.avx2.pmadd.ub.sw
// PAIRS:    llvm.x86.avx2.pmadd.wd
// AVX-VNNI: llvm.func hidden @matmul_0({{.+}}"+avxvnni"
// AVX-VNNI: vpdpbusd.256
// ANY:      needs = "avx512vnni"{{.+}}needs = "avx512"{{.+}}needs = "avxvnni"{{.+}}needs = "avx2"
// ANY:      llvm.func hidden @matmul_0_v3({{.+}}"x86-64-v3"
// F16:      nvvm.mma.sync {{.+}} (vector<2xf16>, vector<2xf16>, f32)
// WGMMA-NOT: m64n128k16
// WGMMA:    wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16
// ALL:      m64n128k16
// ALL:      m64n64k16
// TF32:     llvm.nvvm.f2tf32.rna
// TF32:     nvvm.mma.sync {{.+}}tf32

// ptxas would unroll the largest tile's loop, and spill.
// F32:      .entry matmul_0_v0
// F32:      .pragma "nounroll"
// F32:      .entry matmul_0_v1
