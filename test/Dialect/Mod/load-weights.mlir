// A weights file of ours is a safetensors file, so it can be loaded too.
// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="blocks=0 seed=1" -o %t.one.mlir
// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="blocks=0 seed=2" -o %t.two.mlir
// RUN: not diff %t.one.mlir.weights %t.two.mlir.weights
// RUN: mod-opt %t.two.mlir --mod-load-weights=file=%t.one.mlir.weights -o %t.loaded.mlir
// RUN: diff %t.one.mlir.weights %t.loaded.mlir.weights

// RUN: not mod-opt %S/../Inputs/block.mlir --mod-load-weights=file=%t.one.mlir.weights 2>&1 \
// RUN:   | FileCheck %s -DTEXT="tensor 'mod.router.0.bias': the model has no weight of that name"
// RUN: not mod-opt %s --mod-load-weights=file=%t.one.mlir.weights 2>&1 \
// RUN:   | FileCheck %s -DTEXT="tensor 'mod.router.0.bias': expected tensor<2xf32>, got tensor<1xf32>"
// RUN: not mod-opt %s --mod-load-weights=file=%s 2>&1 | FileCheck %s -DTEXT="not a safetensors file"
// RUN: not mod-opt %s --mod-load-weights 2>&1 | FileCheck %s -DTEXT="option 'file'"
// CHECK: error: {{.*}}[[TEXT]]

func.func @main() -> tensor<2xf32> {
  %bias = nn.weight "mod.router.0.bias" : tensor<2xf32>
  return %bias : tensor<2xf32>
}
