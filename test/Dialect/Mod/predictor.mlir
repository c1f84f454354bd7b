// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="preset=paper blocks=0 select=predictor" | FileCheck %s
// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="preset=paper blocks=0" -o %t.mlir
// RUN: mod-opt %t.mlir --mod-set=select=predictor 2>%t.err | FileCheck %s
// RUN: FileCheck %s --check-prefix=NEW < %t.err

// The logits select, and the scores still gate.
// CHECK: @main(%[[X:[^:]+]]:
// CHECK: %[[STOPPED:.+]] = nn.map stop_gradient %[[X]]
// CHECK: %[[W:.+]] = nn.weight "mod.router.0.predictor.hidden.weight" : tensor<8x16xf32>
// CHECK: nn.matmul %[[STOPPED]], %[[W]]
// CHECK: %[[BIAS:.+]] = nn.weight "mod.router.0.predictor.output.bias" : tensor<1xf32>
// CHECK: %[[LOGITS:.+]] = nn.map add %{{.+}}, %[[BIAS]]
// CHECK: %[[ROWS:.+]], %{{.+}} = mod.route predictor %[[SCORES:[^ ]+]] real %{{[0-9]+}} logits %[[LOGITS]]
// CHECK: %[[GATES:.+]] = mod.gather %[[SCORES]][%[[ROWS]]]
// CHECK: mod.scatter_add {{.*}} gated %[[GATES]]
// NEW: remark: the new predictors are untrained

// A predictor outlasts other ways to select, and costs nothing meanwhile.
// RUN: mod-opt %t.mlir --mod-set=select=predictor --mod-set=select=topk -o %t.idle.mlir
// RUN: FileCheck %s --check-prefix=IDLE < %t.idle.mlir
// RUN: mod-opt %t.idle.mlir --mod-set=select=predictor 2>&1 | not grep remark
// RUN: mod-opt %t.idle.mlir --mod-report="format=json batch=2 sequence=80" | FileCheck %s --check-prefix=COST -DFLOPS=8320
// IDLE: mod.route topk {{.*}} logits

// The predictor adds 2*2*80*(8*16 + 16) to the figure of report.mlir.
// RUN: mod-opt %t.idle.mlir --mod-set=select=predictor --mod-report="format=json batch=2 sequence=80" \
// RUN:   | FileCheck %s --check-prefix=COST -DFLOPS=54400
// COST: "dense_flops": 225280,
// COST: "routed_flops": [[FLOPS]],
// COST: "predictor": true,

// RUN: not mod-opt %s --mod-set=select=predictor 2>&1 | FileCheck %s --check-prefix=ERROR
// ERROR: error: cannot find the input of router 0 for a predictor
func.func @main(%s: tensor<2x8xf32>) -> tensor<2xi64> {
  %rows, %counts = mod.route topk %s {block = 0, capacity = "0.5", keep_first = 0}
      : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  return %counts : tensor<2xi64>
}
