// RUN: %transformer %t.onnx --layers=2 --style=bert --positions=64
// RUN: mod-opt %t.onnx --mod-convert --mod-skip-padding | FileCheck %s
// RUN: mod-opt %t.onnx --mod-skip-padding | FileCheck %s --check-prefix=DENSE
// RUN: mod-opt %t.onnx --mod-convert --mod-grad --mod-skip-padding 2>&1 | FileCheck %s --check-prefix=GRAD

// CHECK-NOT: "mod.router.0
// CHECK: %[[ROWS:.+]], %{{.+}} = mod.route threshold %{{.+}} real %{{.+}} {block = 0 : i64, capacity = "1", keep_first = 0 : i64}
// CHECK: nn.attention
// CHECK: mod.scatter_add %{{.+}} into %{{.+}}[%[[ROWS]]] :
// CHECK: mod.route topk {{.*}} {block = 1 :

// DENSE-NOT: mod.route

// GRAD: remark: any dense blocks still run on padding: the model has gradients
// GRAD-NOT: mod.route threshold

// RUN: mod-opt %s --mod-skip-padding --split-input-file --verify-diagnostics \
// RUN:   | FileCheck %s --check-prefix=ALONE --implicit-check-not=mod.route
// ALONE-COUNT-2: mod.route topk

!x = tensor<2x6x8xf32>
!heads = tensor<2x6x2x4xf32>
!padding = tensor<2x1x1x6xi1>
!rows = tensor<2x?xi64, #nn.dims<2, K>>
// expected-remark@+1 {{still run on padding: cannot route block 0: node 'running' mixes tokens}}
module {
  func.func @main(%x: !x, %padding: !padding, %scores: tensor<2x6xf32>) -> (!x, !rows) {
    %heads = nn.reshape %x : (!x) -> !heads
    %mixed = nn.attention %heads, %heads, %heads masks %padding {scale = 0.5 : f32}
        : (!heads, !heads, !heads, !padding) -> !heads
    %flat = nn.reshape %mixed : (!heads) -> !x
    %update = nn.cumsum %flat axis 1 : (!x) -> !x loc("running")
    %y = nn.map add %x, %update : (!x, !x) -> !x
    %rows, %counts = mod.route topk %scores {block = 1, capacity = "0.5", keep_first = 0}
        : (tensor<2x6xf32>) -> (!rows, tensor<2xi64>)
    return %y, %rows : !x, !rows
  }
}

// -----

!rows = tensor<2x?xi64, #nn.dims<2, K>>
// expected-remark@+1 {{still run on padding: the model has no transformer blocks}}
module {
  func.func @main(%scores: tensor<2x6xf32>) -> !rows {
    %rows, %counts = mod.route topk %scores {block = 0, capacity = "0.5", keep_first = 0}
        : (tensor<2x6xf32>) -> (!rows, tensor<2xi64>)
    return %rows : !rows
  }
}
