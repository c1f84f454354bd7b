// DEFINE: %{routed} = mod-opt %S/../Inputs/block.mlir --mod-convert="preset=paper blocks=0"
// RUN: %{routed} --mod-add-controls | FileCheck %s
// CHECK: %[[ALL:arg[0-9]+]]: tensor<1x2xf32> {nn.name = "mod.controls"}
// CHECK: %[[OWN:.+]] = nn.reshape %[[ALL]]
// CHECK: mod.route topk {{.*}} controls %[[OWN]]

// RUN: %{routed} --mod-add-controls --mod-lower=emit=kernel | FileCheck %s --check-prefix=KERNEL
// KERNEL: kernel.select topk
// KERNEL: } capacity {

// RUN: %{routed} --mod-set=select=threshold --mod-count-flops | FileCheck %s --check-prefix=FLOPS
// FLOPS: tensor<f32> {nn.name = "mod.flops"}
// FLOPS: %[[SCORES:.+]] = nn.map add
// FLOPS: nn.map sigmoid %[[SCORES]]
// FLOPS: nn.map stop_gradient

// DEFINE: %{error} = 2>&1 | FileCheck %s --check-prefix=ERROR
// RUN: not %{routed} --mod-add-controls --mod-add-controls %{error} -DTEXT="the model has controls already"
// RUN: not %{routed} --mod-count-flops %{error} -DTEXT="no block or sublayer is routed causally"
// RUN: not %{routed} --mod-set=select=threshold --mod-count-flops --mod-count-flops %{error} -DTEXT="has the output 'mod.flops' already"
// RUN: not mod-opt %s %{error} -DTEXT="expected controls of shape [2], got [3]"
// ERROR: error: {{.*}}[[TEXT]]
func.func @main(%scores: tensor<1x4xf32>, %controls: tensor<3xf32>) -> tensor<1xi64> {
  %rows, %counts = mod.route topk %scores controls %controls {block = 0, capacity = "1", keep_first = 0}
      : (tensor<1x4xf32>, tensor<3xf32>) -> (tensor<1x?xi64, #nn.dims<1, k>>, tensor<1xi64>)
  return %counts : tensor<1xi64>
}
