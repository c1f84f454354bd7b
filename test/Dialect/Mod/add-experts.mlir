// RUN: mod-opt %s --mod-add-experts="experts=2 no-op=1" | FileCheck %s
// CHECK: @main(%[[X:[^:]+]]:
// CHECK: %[[STREAM:.+]] = nn.map add %[[X]]
// CHECK: %[[NORMED:.+]] = nn.norm layer %[[STREAM]]
// CHECK-NOT: nn.weight "up"
// CHECK: %[[FIRST:.+]] = nn.weight "mod.expert.0.0.up"
// CHECK: %[[SECOND:.+]] = nn.weight "mod.expert.0.1.up"
// CHECK: nn.weight "mod.router.0.experts.weight" : tensor<4x3xf32>
// CHECK: nn.weight "mod.router.0.experts.bias" : tensor<2xf32>
// CHECK: %[[ROWS:.+]], %{{.+}} = mod.route topk {{.*}} unit expert {block = 0 : i64, capacity = "0.5"
// CHECK: %[[OWN:.+]] = mod.gather %[[NORMED]][%[[ROWS]]]
// CHECK: nn.matmul %[[OWN]], %[[FIRST]]
// CHECK: %[[SUM:.+]] = mod.scatter_add %{{.+}} into %[[STREAM]][%[[ROWS]]] gated
// CHECK: mod.route topk {{.*}} expert = 1
// CHECK: nn.matmul %{{.+}}, %[[SECOND]]
// CHECK: mod.scatter_add %{{.+}} into %[[SUM]]

// Staged: the experts choose among the slots of the block's route.
// RUN: mod-opt %s --mod-add-experts=experts=2 --mod-convert="preset=paper blocks=0" | FileCheck %s --check-prefix=STAGED
// STAGED: mod.route topk {{.*}} -> (tensor<2x?xi64, #nn.dims<2, [[K:[a-z0-9_]+]]>>
// STAGED-COUNT-2: mod.route topk %{{.+}} real {{.*}} unit expert {{.*}} : (tensor<2x?xf32, #nn.dims<2, [[K]]>>

// A block's MLP has 1.6 of its 4.7 MFLOP. Only `select` reaches experts unasked.
// RUN: %transformer %t.onnx --layers=2 --style=bert --positions=64
// RUN: mod-opt %t.onnx --mod-add-experts="experts=4 capacity=0.5,0.25" --mod-convert="blocks=1 keys=routed" -o %t.routed.onnx
// RUN: mod-opt %t.routed.onnx --mod-report | FileCheck %s --check-prefix=REPORT
// REPORT: 0 - - - 64 6.3 6.3 32.0 32.0 -, 4 experts
// REPORT: 1 topk 0.5 routed 32 4.8 2.1 32.0 16.0 block, 4 experts
// RUN: mod-opt %t.routed.onnx --mod-set="select=predictor capacity=0.75" --mod-set="blocks=1 unit=expert capacity=1" \
// RUN:   | FileCheck %s --check-prefix=SET
// SET-COUNT-4: mod.route predictor {{.*}} unit expert {block = 0 : i64, capacity = "0.5"
// SET: mod.route predictor {{.*}} {block = 1 : i64, capacity = "0.75"
// SET-COUNT-4: mod.route predictor {{.*}} unit expert {block = 1 : i64, capacity = "1"

// DEFINE: %{error} = 2>&1 | FileCheck %s --check-prefix=ERROR
// RUN: not mod-opt %s --mod-add-experts=experts=1 %{error} -DTEXT="option 'experts': expected an integer of at least 2"
// RUN: not mod-opt %s --mod-add-experts=experts=999 %{error} -DTEXT="option 'experts': expected at most 256, got 999"
// RUN: not mod-opt %s --mod-add-experts=no-op=yes %{error} -DTEXT="option 'no-op': expected 0 or 1"
// RUN: not mod-opt %s --mod-add-experts --mod-add-experts %{error} -DTEXT="cannot give block 0 experts: it has experts already"
// RUN: not mod-opt %s --mod-convert=blocks=0 --mod-add-experts %{error} -DTEXT="add experts before --mod-convert"
// RUN: not mod-opt %S/../Inputs/block.mlir --mod-add-experts %{error} -DTEXT="it does not end with a residual MLP"
// RUN: sed 's/%%y = nn.map add/%%y = nn.map mul/' %s | not mod-opt --mod-add-experts %{error} -DTEXT="cannot give block 0 experts"
// RUN: not mod-opt %s --mod-add-experts --mod-set=capacity=1 %{error} -DTEXT="option 'capacity': only experts are routed there"
// RUN: not mod-opt %s --mod-add-experts --mod-add-controls %{error} -DTEXT="the model routes only experts"
// ERROR: error: {{.*}}[[TEXT]]

!x = tensor<2x8x4xf32>
!heads = tensor<2x8x1x4xf32>
func.func @main(%x: !x) -> !x {
  %heads = nn.reshape %x : (!x) -> !heads
  %mixed = nn.attention %heads, %heads, %heads {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
  %attended = nn.reshape %mixed : (!heads) -> !x
  %stream = nn.map add %x, %attended : (!x, !x) -> !x
  %normed = nn.norm layer %stream {epsilon = 0.0 : f32} : (!x) -> !x
  %up = nn.weight "up" : tensor<4x4xf32>
  %mlp = nn.matmul %normed, %up : (!x, tensor<4x4xf32>) -> !x
  %y = nn.map add %stream, %mlp : (!x, !x) -> !x
  return %y : !x
}
