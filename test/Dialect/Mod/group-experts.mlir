// RUN: mod-opt %s --split-input-file --mod-group-experts | FileCheck %s

// CHECK-LABEL: @looked_up(
// CHECK-NOT: nn.take
// CHECK: %[[FIRST:.+]], %{{.+}} = mod.route threshold {{.*}} (tensor<1x40xf32>)
// CHECK: %[[OWN:.+]] = mod.gather %{{.+}}[%[[FIRST]]]
// CHECK: %[[PRODUCT:.+]] = nn.matmul %[[OWN]], {{.*}} tensor<4x3xf32>)
// CHECK: %[[Y:.+]] = mod.scatter_add %[[PRODUCT]] into
// CHECK: %[[SECOND:.+]], %{{.+}} = mod.route threshold
// CHECK: mod.scatter_add %{{.+}} into %[[Y]][%[[SECOND]]]
// CHECK-NOT: mod.route
func.func @looked_up(%x: tensor<40x1x4x1xf32>, %scores: tensor<40x2xf32>) -> tensor<40x1x3x1xf32> {
  %w = nn.weight "w" : tensor<2x3x4xf32>
  %order = nn.argsort %scores axis 1 : (tensor<40x2xf32>) -> tensor<40x2xi64>
  %best = nn.slice %order axis 1 from <0> : (tensor<40x2xi64>) -> tensor<40x1xi64>
  %matrices = nn.take %w[%best] axis 0 : (tensor<2x3x4xf32>, tensor<40x1xi64>) -> tensor<40x1x3x4xf32>
  %y = nn.matmul %matrices, %x : (tensor<40x1x3x4xf32>, tensor<40x1x4x1xf32>) -> tensor<40x1x3x1xf32>
  return %y : tensor<40x1x3x1xf32>
}

// -----

// An index that may be out of range must still be reported when the model runs.
// CHECK-LABEL: @unbounded(
// CHECK-NOT: mod.route
// CHECK: nn.take
func.func @unbounded(%x: tensor<40x1x4x1xf32>, %scores: tensor<40x3xf32>) -> tensor<40x1x3x1xf32> {
  %w = nn.weight "w" : tensor<2x3x4xf32>
  %order = nn.argsort %scores axis 1 : (tensor<40x3xf32>) -> tensor<40x3xi64>
  %best = nn.slice %order axis 1 from <0> : (tensor<40x3xi64>) -> tensor<40x1xi64>
  %matrices = nn.take %w[%best] axis 0 : (tensor<2x3x4xf32>, tensor<40x1xi64>) -> tensor<40x1x3x4xf32>
  %y = nn.matmul %matrices, %x : (tensor<40x1x3x4xf32>, tensor<40x1x4x1xf32>) -> tensor<40x1x3x1xf32>
  return %y : tensor<40x1x3x1xf32>
}

// -----

!x = tensor<40x4xf32>
// CHECK-LABEL: @masked(
// CHECK: %[[ROWS:.+]], %{{.+}} = mod.route threshold
// CHECK: %[[OWN:.+]] = mod.gather %{{.+}}[%[[ROWS]]]
// CHECK: %[[PRODUCT:.+]] = nn.matmul %[[OWN]],
// CHECK: %[[Y:.+]] = nn.map relu %[[PRODUCT]]
// CHECK: %[[SUM:.+]] = nn.reshape %arg1
// CHECK: mod.scatter_add %[[Y]] into %[[SUM]][%[[ROWS]]]
// CHECK-NOT: nn.map select
func.func @masked(%x: !x, %sum: !x, %scores: tensor<40x2xf32>) -> !x {
  %w = nn.weight "w" : tensor<4x4xf32>
  %order = nn.argsort %scores axis 1 : (tensor<40x2xf32>) -> tensor<40x2xi64>
  %best = nn.slice %order axis 1 from <0> : (tensor<40x2xi64>) -> tensor<40x1xi64>
  %taken = nn.map cast %best : (tensor<40x1xi64>) -> tensor<40x1xi1>
  %product = nn.matmul %x, %w : (!x, tensor<4x4xf32>) -> !x
  %expert = nn.map relu %product : (!x) -> !x
  %zero = nn.constant dense<0.0> : tensor<f32>
  %masked = nn.map select %taken, %expert, %zero : (tensor<40x1xi1>, !x, tensor<f32>) -> !x
  %y = nn.map add %sum, %masked : (!x, !x) -> !x
  return %y : !x
}
