// A stock mlir-opt has no sanitizer's runtime.
// UNSUPPORTED: sanitized

// DEFINE: %{opt} = mlir-opt --load-dialect-plugin=%plugin --load-pass-plugin=%plugin
// RUN: %{opt} %s | FileCheck %s --check-prefix=PARSED
// RUN: %{opt} %s --pass-pipeline='builtin.module(func.func(convert-mod-to-linalg))' | FileCheck %s

// The flag keeps its place among those of other passes.
// RUN: %{opt} %s --convert-mod-to-linalg --one-shot-bufferize | FileCheck %s --check-prefix=BUFFERS
// RUN: not %{opt} %s --one-shot-bufferize --convert-mod-to-linalg 2>&1 | FileCheck %s --check-prefix=TOO-EARLY

// RUN: not %{opt} %S/../Tools/Inputs/v1/routed.mlir --convert-mod-to-linalg 2>&1 | FileCheck %s --check-prefix=MODEL

// RUN: lit %root/examples/lit --filter=routed-mlp --param plugin=%plugin --param scratch=%t

// PARSED: mod.route threshold
// CHECK-NOT: mod.
// CHECK: linalg.generic
// CHECK-NOT: mod.
// BUFFERS: linalg.generic {{.*}} : memref<
// TOO-EARLY: op was not bufferized
// MODEL: lower a whole model with --mod-to-linalg
func.func @positive(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %rows, %counts = mod.route threshold %x : (tensor<?x?xf32>) -> (tensor<?x?xi64>, tensor<?xi64>)
  %taken = mod.gather %x[%rows] : (tensor<?x?xf32>, tensor<?x?xi64>) -> tensor<?x?xf32>
  return %taken : tensor<?x?xf32>
}
