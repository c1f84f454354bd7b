// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="preset=paper blocks=0 keys=router key-capacity=0.25" | FileCheck %s
// CHECK: %[[QUERIES:.+]], %{{.+}} = mod.route topk {{.*}} capacity = "0.125", keep_first = 0
// CHECK: nn.weight "mod.router.0.keys.weight"
// CHECK: %[[KEYS:.+]], %{{.+}} = mod.route topk {{.*}} unit keys {block = 0 : i64, capacity = "0.25", keep_first = 1
// CHECK: nn.attention {{.*}} : (tensor<?x?x2x4xf32, #nn.dims<B, k0, 2, 4>>, tensor<?x?x2x4xf32, #nn.dims<B, k0_, 2, 4>>
// CHECK: mod.scatter_add {{.*}}[%[[QUERIES]]]

// DEFINE: %{window} = mod-opt %S/../Inputs/block.mlir --mod-convert="preset=paper blocks=0 keys=router window=16 select=threshold"
// RUN: %{window} | FileCheck %s --check-prefix=WINDOW
// WINDOW: unit keys {{.*}} keep_first = 0 : i64, window = 16
// WINDOW: nn.attention {{.*}} #nn.dims<B, S + k0_, 2, 4>

// The cache holds half of 1,024 tokens, and 16 more.
// RUN: %{window} --mod-report | FileCheck %s --check-prefix=REPORT
// REPORT: 0 threshold 0.125 router 128 {{.*}} 64.0 33.0 block

// RUN: %transformer %t.onnx --layers=1
// RUN: mod-opt %t.onnx --mod-convert="blocks=0 keys=router window=16 select=threshold" --mod-decode \
// RUN:   | FileCheck %s --check-prefix=DECODE
// DECODE: caches = [<width = 128, window = 16>, <width = 128, router = 1>], routers = [<"0">, <"0.keys">]

// DEFINE: %{error} = 2>&1 | FileCheck %s --check-prefix=ERROR
// RUN: not mod-opt %S/../Inputs/block.mlir --mod-convert="blocks=0 window=4" %{error} -DTEXT="option 'window' needs keys=router"
// RUN: not mod-opt %S/../Inputs/block.mlir --mod-convert="blocks=0 key-capacity=1" %{error} -DTEXT="'key-capacity' needs keys=router"
// RUN: not %{window} --mod-set="unit=keys gate=raw" %{error} -DTEXT="option 'gate': that of keys is chosen by --mod-convert"
// RUN: not %{window} --mod-probe %{error} -DTEXT="router 0.keys has no unit to probe"
// RUN: %{window} | sed 's/window = 16/window = -1/' | not mod-opt %{error} -DTEXT="expected window in [0, 2^31), got -1"
// RUN: mod-opt %t.onnx --mod-convert="blocks=0 keys=router window=16 select=threshold" | sed 's/window = 16/window = 0/' \
// RUN:   | not mod-opt --mod-decode %{error} -DTEXT="its keys are not a window and then a route's"
// ERROR: error: {{.*}}[[TEXT]]
