// DEFINE: %{check} = 2>&1 | FileCheck %s
// RUN: mod-opt %s --kernel-attach-target=cpu=avx2 %{check} -DTEXT='#kernel.target<avx2, precision = stored>'
// RUN: mod-opt %s --kernel-attach-target %{check} -DTEXT='#kernel.target<avx2, precision = stored, portable = true>'
// RUN: mod-opt %s --kernel-attach-target=cpu=alderlake %{check} -DTEXT='<avx2, precision = stored, tune = "alderlake", vnni = true>'
// RUN: mod-opt %s --kernel-attach-target="cpu=znver4 precision=int8" %{check} \
// RUN:   -DTEXT='#kernel.target<avx512, precision = int8, tune = "znver4", vnni = true, bf16 = true>'
// RUN: mod-opt %s --kernel-attach-target="target=sm_80 precision=tf32" %{check} -DTEXT='#kernel.target<sm_80, precision = tf32>'

// A GPU's default is the type of the model's products, attention's included.
// RUN: mod-opt %s --kernel-attach-target=target=sm_90a -o %t.mlir
// RUN: mod-opt %t.mlir %{check} -DTEXT='#kernel.target<sm_90a, precision = f16>'

// A target stays, and options may only repeat it.
// RUN: mod-opt %t.mlir --kernel-attach-target %{check} -DTEXT='<sm_90a, precision = f16>'
// RUN: mod-opt %t.mlir --kernel-attach-target="target=sm_90a precision=f16" %{check} -DTEXT='<sm_90a, precision = f16>'
// RUN: not mod-opt %t.mlir --kernel-attach-target=target=cpu %{check} \
// RUN:   -DTEXT="error: option '--target=cpu': the IR has been lowered for #kernel.target<sm_90a, precision = f16>"
// RUN: not mod-opt %t.mlir --kernel-attach-target=precision=bf16 %{check} -DTEXT="error: option '--precision=bf16': the IR"
// RUN: not mod-opt %s --kernel-attach-target=cpu=avx2 --kernel-attach-target=cpu=avx512 %{check} -DTEXT="error: option '--cpu=avx512': the IR"

// RUN: not mod-opt %s --kernel-attach-target=target=sm_70 %{check} -DTEXT="expected cpu or sm_80 or sm_90a, got 'sm_70'"
// RUN: not mod-opt %s --kernel-attach-target=precision=f8 %{check} -DTEXT="expected f32, tf32, bf16, f16 or int8, got 'f8'"
// RUN: not mod-opt %s --kernel-attach-target=precision=f16 %{check} -DTEXT="the CPU computes products in f32, bf16 or int8"
// RUN: not mod-opt %s --kernel-attach-target="target=sm_80 precision=int8" %{check} -DTEXT="int8 needs --target=cpu"
// RUN: not mod-opt %s --kernel-attach-target="target=sm_80 cpu=avx2" %{check} -DTEXT="option '--cpu' needs --target=cpu"
// RUN: not mod-opt %s --kernel-attach-target=cpu=z80 %{check} -DTEXT="or a processor such as znver4, got 'z80'"
// RUN: not mod-opt %s --kernel-attach-target=cpu=nehalem %{check} -DTEXT="nehalem lacks AVX2"
// RUN: not mod-opt %s --kernel-assign-formats %{check} -DTEXT="the module has no target; run --kernel-attach-target first"
// CHECK: [[TEXT]]

!heads = tensor<1x8x2x16xf16>
func.func @main(%x: !heads) -> !heads {
  %y = nn.attention %x, %x, %x {scale = 0.25 : f32} : (!heads, !heads, !heads) -> !heads
  return %y : !heads
}
