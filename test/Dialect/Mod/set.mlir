// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="blocks=0 keep-first=2" \
// RUN:   | mod-opt --mod-set="select=threshold capacity=1/3 keep-last=3 gate=sigmoid" | FileCheck %s
// RUN: not mod-opt %S/../Inputs/block.mlir --mod-set 2>&1 | FileCheck %s --check-prefix=DENSE

// CHECK: mod.route threshold {{.*}} capacity = "1/3", keep_first = 2 : i64, keep_last = 3
// CHECK-NOT: stop_gradient
// CHECK: %[[GATES:.+]] = nn.map sigmoid
// CHECK-NOT: stop_gradient
// CHECK: mod.scatter_add {{.*}} gated %[[GATES]]

// DENSE: error: the model has no routed blocks; use --mod-convert
