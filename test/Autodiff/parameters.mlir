// RUN: mod-opt %s --mod-grad | FileCheck %s --implicit-check-not=cos.grad --implicit-check-not=mask.grad

// CHECK: nn.name = "scale.grad"
// CHECK-SAME: nn.name = "biases.grad"
// CHECK-SAME: nn.name = "factor.grad"
// CHECK: %result, %log_sums = nn.attention_forward
// CHECK: nn.attention_backward {{.+}}, %log_sums,
// CHECK: nn.put {{.+}} {accumulate}

!x = tensor<1x4x1x8xf32>
!scores = tensor<1x1x4x4xf32>
func.func @main(%x: !x, %buckets: tensor<1x1x4x4xi64>) -> !x {
  %scale = nn.weight "scale" : tensor<8xf32>
  %biases = nn.weight "biases" : tensor<5xf32>
  %cos = nn.weight "cos" : tensor<4x1x8xf32>
  %mask = nn.weight "mask" : !scores
  %factor = nn.weight "factor" : tensor<1xf32>
  %normed = nn.norm rms %x scale %scale {epsilon = 1.0e-5 : f32} : (!x, tensor<8xf32>) -> !x
  %turned = nn.rope %normed, %cos, %cos : (!x, tensor<4x1x8xf32>, tensor<4x1x8xf32>) -> !x
  %bias = nn.take %biases[%buckets] axis 0 : (tensor<5xf32>, tensor<1x1x4x4xi64>) -> !scores
  %mixed = nn.attention %turned, %turned, %normed masks %mask, %bias {scale = 0.5 : f32}
      : (!x, !x, !x, !scores, !scores) -> !x
  %y = nn.map mul %mixed, %factor : (!x, tensor<1xf32>) -> !x
  return %y : !x
}
