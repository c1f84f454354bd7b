// RUN: %transformer %t.onnx --style=llama --layers=2 --heads=6 --groups=3 --head-size=4 --hidden=40
// RUN: mod-opt %t.onnx --mod-prune="heads=2,0 columns=0,7" | FileCheck %s --implicit-check-not='nn.take {{.*}} axis {{[12]}}'
// RUN: mod-opt %t.onnx --mod-convert="blocks=0 unit=both" --mod-probe | FileCheck %s --check-prefix=PROBE

// Two of three keys stay, with their four queries. The fused projection is cut in three.
// CHECK:      nn.weight "mod.pruned.0.attention.[[QKV:w[0-9]+]]" : tensor<24x16xf32>
// CHECK:      nn.rope {{.*}} -> tensor<?x4x?x4xf32
// CHECK:      nn.weight "mod.pruned.0.attention.[[QKV]].1" : tensor<24x8xf32>
// CHECK:      nn.weight "mod.pruned.0.attention.[[QKV]].2" : tensor<24x8xf32>
// CHECK:      nn.attention {{.*}} -> tensor<?x?x4x4xf32
// CHECK:      nn.weight "mod.pruned.0.attention.output" : tensor<16x24xf32>
// CHECK-NOT:  mod.pruned.0.mlp
// CHECK:      nn.attention {{.*}} -> tensor<?x?x6x4xf32
// CHECK-COUNT-2: nn.weight "mod.pruned.1.mlp.w{{[0-9]+}}" : tensor<24x7xf32>
// CHECK:      nn.weight "mod.pruned.1.mlp.output" : tensor<7x24xf32>

// PROBE:      {nn.name = "mod.nudge.hidden.0.attention"}, {{.*}} {nn.name = "mod.nudge.hidden.0.mlp"}
// PROBE-SAME: 24>> {nn.name = "mod.hidden.0.attention"}, {{.*}}40>> {nn.name = "mod.hidden.0.mlp"}

// RUN: not mod-opt %t.onnx --mod-prune 2>&1 | FileCheck %s --check-prefix=ERROR -DTEXT="expected the option 'heads' or 'columns'"
// RUN: not mod-opt %t.onnx --mod-prune=heads=1,1,1 2>&1 | FileCheck %s --check-prefix=ERROR -DTEXT="option 'heads': expected one value or 2, got 3"
// RUN: not mod-opt %t.onnx --mod-prune=heads=4 2>&1 | FileCheck %s --check-prefix=ERROR -DTEXT="option 'heads': expected 0 to 3 for block 0, got 4"
// RUN: not mod-opt %t.onnx --mod-prune=columns=-1 2>&1 | FileCheck %s --check-prefix=ERROR -DTEXT="option 'columns': expected 0 to 40 for block 0, got -1"
// RUN: not mod-opt %t.onnx --mod-convert --mod-prune=heads=1 2>&1 | FileCheck %s --check-prefix=ERROR -DTEXT="the model is routed; prune it before converting"
// RUN: not mod-opt %S/../Inputs/block.mlir --mod-prune=columns=1 2>&1 | FileCheck %s --check-prefix=ERROR -DTEXT="block 0 has no columns to remove"

// RUN: rm -f %t.*.safetensors
// RUN: mod-opt %t.onnx --mod-save-weights=file=%t.names.safetensors -o /dev/null
// RUN: not mod-opt %t.onnx --mod-prune="heads=1 order=%t.names.safetensors" 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ERROR -DTEXT="option 'order': expected names such as 0.attention or 1.mlp, got 'w"
// RUN: %python -c "import numpy, safetensors.numpy as s; s.save_file({'0.attention': numpy.array([0, 2, 2])}, '%t.twice.safetensors')"
// RUN: not mod-opt %t.onnx --mod-prune="heads=1 order=%t.twice.safetensors" 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ERROR -DTEXT="option 'order': expected '0.attention' to hold each of 0 to 2 once, as i64"
// ERROR: error: {{.*}}[[TEXT]]
