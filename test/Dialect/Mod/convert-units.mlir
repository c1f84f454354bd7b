// RUN: %transformer %t.onnx --layers=3 --style=bert --positions=64
// RUN: mod-opt %t.onnx --mod-convert="blocks=0,1,2 unit=attention,both,mlp capacity=0.5,0.25,0.75,1/8" -o %t.mlir
// RUN: FileCheck %s < %t.mlir
// CHECK: nn.weight "mod.router.0.weight"
// CHECK: mod.route {{.*}} unit attention {block = 0 : i64, capacity = "0.5"
// CHECK: nn.weight "mod.router.1.attention.weight"
// CHECK: mod.route {{.*}} unit attention {block = 1 : i64, capacity = "0.25"
// CHECK: nn.weight "mod.router.1.mlp.weight"
// CHECK: mod.route {{.*}} unit mlp {block = 1 : i64, capacity = "0.75"
// CHECK: nn.weight "mod.router.2.weight"
// CHECK: mod.route {{.*}} unit mlp {block = 2 : i64, capacity = "0.125"

// Of a block's 4.7 MFLOP, the MLP has 1.6, and keys and values 1.0.
// RUN: mod-opt %t.mlir --mod-set="blocks=1 unit=mlp capacity=0.5" --mod-report | FileCheck %s --check-prefix=REPORT
// REPORT: 0 topk 0.5 all 32 4.7 3.7 32.0 32.0 attention
// REPORT: 1 topk 0.25,0.5 all 16 4.7 2.4 32.0 32.0 both
// REPORT: 2 topk 0.125 - 8 4.7 3.4 32.0 32.0 mlp

// RUN: mod-opt %t.onnx --mod-convert="blocks=2,0 keys=routed,all" --mod-report | FileCheck %s --check-prefix=KEYS
// KEYS: 0 topk 0.5 all
// KEYS: 2 topk 0.5 routed

// DEFINE: %{error} = 2>&1 | FileCheck %s --check-prefix=ERROR
// RUN: not mod-opt %t.onnx --mod-convert="blocks=all keys=all,routed" %{error} -DTEXT="option 'keys': expected one value or 3, got 2"
// RUN: not mod-opt %t.onnx --mod-convert="blocks=all unit=mlp,both" %{error} -DTEXT="option 'unit': expected one value or 3, got 2"
// RUN: not mod-opt %t.onnx --mod-convert="unit=head" %{error} -DTEXT="expected block or attention or mlp or both, got 'head'"
// RUN: not mod-opt %t.onnx --mod-convert="blocks=all unit=both capacity=1,1" %{error} -DTEXT="expected one value or 3 or 6, got 2"
// RUN: not mod-opt %t.mlir --mod-set="unit=block" %{error} -DTEXT="option 'unit': no route has the unit block"
// RUN: not mod-opt %S/../Inputs/block.mlir --mod-convert="blocks=0 unit=mlp" %{error} \
// RUN:   -DTEXT="cannot route block 0: it does not end with a residual MLP; use unit=block"
// ERROR: error: {{.*}}[[TEXT]]

// An MLP beside its attention: both routers read x, and the shared norm stays dense.
// RUN: mod-opt %s --mod-convert="preset=paper blocks=0 unit=both" | FileCheck %s --check-prefix=BESIDE
// BESIDE: @main(%[[X:[^:]+]]:
// BESIDE: %[[NORMED:.+]] = nn.norm layer %[[X]]
// BESIDE: nn.matmul %[[X]],
// BESIDE: %[[FIRST:.+]], %{{.+}} = mod.route {{.*}} unit attention
// BESIDE: mod.gather %[[NORMED]][%[[FIRST]]]
// BESIDE: %[[Y:.+]] = mod.scatter_add %{{.+}} into %[[X]][%[[FIRST]]]
// BESIDE: nn.matmul %[[X]],
// BESIDE: %[[SECOND:.+]], %{{.+}} = mod.route {{.*}} unit mlp
// BESIDE: mod.gather %[[NORMED]][%[[SECOND]]]
// BESIDE: mod.scatter_add %{{.+}} into %[[Y]][%[[SECOND]]]
!x = tensor<2x8x4xf32>
!heads = tensor<2x8x1x4xf32>
func.func @main(%x: !x, %w: tensor<4x4xf32>) -> !x {
  %normed = nn.norm layer %x {epsilon = 0.0 : f32} : (!x) -> !x
  %heads = nn.reshape %normed : (!x) -> !heads
  %mixed = nn.attention %heads, %heads, %heads {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
  %attended = nn.reshape %mixed : (!heads) -> !x
  %mlp = nn.matmul %normed, %w : (!x, tensor<4x4xf32>) -> !x
  %update = nn.map add %mlp, %attended : (!x, !x) -> !x
  %y = nn.map add %update, %x : (!x, !x) -> !x
  return %y : !x
}
