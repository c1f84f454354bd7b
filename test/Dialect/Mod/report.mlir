// RUN: mod-opt %S/../Inputs/block.mlir --mod-convert="preset=paper blocks=0" \
// RUN:   --mod-report="format=json batch=2 sequence=80" | FileCheck %s
// RUN: %transformer %t.onnx --layers=2 --positions=512
// RUN: mod-opt %t.onnx --mod-convert --mod-report | FileCheck %s --check-prefix=TABLE

// With n tokens a sequence costs 2*n*8*8 for its matmul, and half of 4*n*n*8 for
// its attention. The router adds 2*80*8.
// CHECK: "causal": true,
// CHECK-NEXT: "dense_flops": 225280,
// CHECK-NEXT: "dense_kv_bytes": 10240,
// CHECK: "keys": "routed",
// CHECK: "routed_flops": 8320,
// CHECK-NEXT: "routed_kv_bytes": 1280,
// CHECK: "tokens": 10

// TABLE: 2 blocks, on 1 x 512 tokens
// TABLE: 0 - - - 512 62.9 62.9 256.0 256.0
// TABLE-NEXT: 1 topk 0.5 all 256 62.9 35.7 256.0 256.0
// TABLE: FLOP ratio, dense over routed: 1.28
// TABLE-NOT: func.func
