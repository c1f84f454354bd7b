// RUN: %transformer %t.onnx --style=llama --layers=1 --groups=2
// RUN: mod-opt %t.onnx | FileCheck %s --implicit-check-not=nn.softmax --implicit-check-not=nn.broadcast
// What we export is raised again.
// RUN: mod-opt %t.onnx -o %t.again.onnx
// RUN: mod-opt %t.again.onnx | FileCheck %s --implicit-check-not=nn.softmax --implicit-check-not=nn.broadcast

// CHECK: nn.norm rms {{.*}} scale
// CHECK-COUNT-2: nn.rope
// CHECK: nn.attention {{.*}} #nn.dims<batch, sequence, 4, 16>>, tensor<?x?x2x16xf32
// CHECK: nn.map silu
