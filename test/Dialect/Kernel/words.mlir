// RUN: mod-opt %s --kernel-fuse="panel-depth=4 words=codes" | FileCheck %s --check-prefixes=CHECK,OWN
// RUN: mod-opt %s --kernel-fuse="panel-depth=4 words=int8" | FileCheck %s --check-prefixes=CHECK,INT8
// RUN: mod-opt %s --kernel-fuse="panel-depth=4 words=bf16" | FileCheck %s --check-prefix=BF16

// OWN: kernel.pack "floats" {{.*}} : memref<?xf32>
// INT8: kernel.pack "floats" {bits = 8 : i64, interleave = 4 : i64, {{.*}} panel = array<i64: 64, 48>
// CHECK: kernel.pack "codes" {bits = 4 : i64, coding = array<i64: 4, 1, 32>, {{.*}} panel = array<i64: 32, 48>
// CHECK: kernel.matmul{{.*}} {bits = 4 : i64, group = 32
// BF16-COUNT-2: kernel.pack {{.*}}interleave = 2 : i64, {{.*}} : memref<?xbf16>

// DEFINE: %{error} = 2>&1 | FileCheck %s --check-prefix=ERROR
// RUN: not mod-opt %s --kernel-fuse=words=f8 %{error} -DTEXT="option 'words': expected bf16 or int8 or codes"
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
