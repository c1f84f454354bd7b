// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="blocks=0 seed=1" -o %t.one.mlir
// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="blocks=0 seed=2" -o %t.two.mlir
// RUN: mod-opt %t.one.mlir --mod-save-weights="file=%t.safetensors names=*.bias,mod.*.weight" -o /dev/null
// RUN: mod-opt %t.two.mlir --mod-load-weights=file=%t.safetensors -o %t.loaded.mlir
// RUN: diff %t.one.mlir.weights %t.loaded.mlir.weights

// RUN: rm %t.safetensors
// RUN: not mod-opt %t.one.mlir --mod-save-weights=file=%t.safetensors 2>&1 | FileCheck %s -DTEXT="no data for weight 'w'"
// RUN: not mod-opt %t.one.mlir --mod-save-weights="file=%t.safetensors names=v*" 2>&1 \
// RUN:   | FileCheck %s -DTEXT="no parameter matches 'v*'"
// RUN: not mod-opt %s --mod-save-weights=file=%t.safetensors 2>&1 | FileCheck %s -DTEXT="the model has no parameters"
// RUN: not ls %t.safetensors
// RUN: not mod-opt %t.one.mlir --mod-save-weights="file=%t.absent/w names=mod.*" 2>&1 | FileCheck %s -DTEXT="cannot write"
// RUN: not mod-opt %s --mod-save-weights 2>&1 | FileCheck %s -DTEXT="option 'file'"
// CHECK: error: {{.*}}[[TEXT]]

func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  return %x : tensor<2xf32>
}
