// DEFINE: %{assign} = --kernel-fuse --kernel-assign-formats | FileCheck %s
// RUN: mod-opt %s --kernel-attach-target="cpu=avx512" %{assign} --check-prefixes=CODES,STORED
// RUN: mod-opt %s --kernel-attach-target="cpu=avx512 precision=int8" %{assign} --check-prefixes=CODES,INT8
// RUN: mod-opt %s --kernel-attach-target="cpu=avx2 precision=bf16" %{assign} --check-prefix=BF16
// RUN: mod-opt %s --kernel-attach-target="target=sm_80 precision=f16" %{assign} --check-prefix=SM80
// RUN: mod-opt %s --kernel-attach-target="target=sm_90a precision=bf16" %{assign} --check-prefix=SM90

// STORED: kernel.pack <"floats" {{.*}} as <rows = 4, columns = 48> : memref<?xf32>
// INT8:   kernel.pack <"floats" {{.*}} as <rows = 64, columns = 48, interleave = 4, bits = 8, centered = true> : memref<?xi8>
// CODES:  kernel.pack <"codes" {{.*}} as [[FORMAT:<rows = 32, columns = 48, interleave = 4, bits = 4>]] : memref<?xi8>
// CODES:  kernel.matmul {{.*}} as [[FORMAT]]
// BF16-COUNT-2: kernel.pack {{.*}} as <rows = 8, columns = 48, interleave = 2> : memref<?xbf16>

// On a GPU, what only a product reads is stored in the products' type too.
// SM80-DAG: kernel.alloc <150> : memref<?xf16>
// SM80-DAG: kernel.pack <"codes" {{.*}} as <rows = 64, columns = 128> : memref<?xf16>
// SM90-DAG: kernel.alloc <150> : memref<?xbf16>
// SM90-DAG: kernel.pack <"codes" {{.*}} as <rows = 64, columns = 64, swizzled = true> : memref<?xbf16>

// A router stays exact, whatever its weights are called.
// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="blocks=0 select=predictor" | sed 's/mod\.router/renamed/' \
// RUN:   | mod-opt --kernel-attach-target="cpu=avx512 precision=int8" %{assign} --check-prefix=ROUTER
// ROUTER-DAG: kernel.pack router <"renamed.{{.*}} as <rows = 4, columns = 48> : memref<?xf32>
// ROUTER-DAG: kernel.pack <"w" {{.*}} : memref<?xi8>

// DEFINE: %{error} = 2>&1 | FileCheck %s --check-prefix=ERROR
// RUN: not mod-opt %s --kernel-attach-target --kernel-fuse --kernel-outline --kernel-assign-formats %{error} \
// RUN:   -DTEXT="expected --kernel-assign-formats to run before --kernel-outline"
// RUN: sed 's/{bits = 4,/{bits = 3,/' %s | not mod-opt %{error} -DTEXT="expected a static matrix of 8-bit codes"
// RUN: sed 's/i64: 1, 32/i64: 0, 32/' %s | not mod-opt %{error} -DTEXT="expected a block of two positive sizes"
// RUN: sed 's/i64: 1, 32/i64: 1, 16/' %s | not mod-opt %{error} -DTEXT="expected scales and zeros of shape [50, 4]"
// ERROR: error: {{.*}}[[TEXT]]

func.func @main(%x: tensor<3x64xf32>) -> tensor<3x7xf32> {
  %codes = nn.weight "codes" : tensor<50x32xui8>
  %scales = nn.weight "scales" : tensor<50x2xf32>
  %zeros = nn.weight "zeros" : tensor<50x2xui8>
  %rows = nn.dequantize %codes, %scales, %zeros {bits = 4, block = array<i64: 1, 32>}
      : (tensor<50x32xui8>, tensor<50x2xf32>, tensor<50x2xui8>) -> tensor<50x64xf32>
  %matrix = nn.transpose %rows [1, 0] : (tensor<50x64xf32>) -> tensor<64x50xf32>
  %y = nn.matmul %x, %matrix : (tensor<3x64xf32>, tensor<64x50xf32>) -> tensor<3x50xf32>
  %floats = nn.weight "floats" : tensor<50x7xf32>
  %z = nn.matmul %y, %floats : (tensor<3x50xf32>, tensor<50x7xf32>) -> tensor<3x7xf32>
  return %z : tensor<3x7xf32>
}
