// RUN: mod-opt %s --split-input-file --convert-kernel-to-cpu --convert-kernel-to-gpu --verify-diagnostics
// RUN: not mod-opt /dev/null --kernel-legalize 2>&1 | FileCheck %s --check-prefix=EARLY
// RUN: not mod-opt %S/Inputs/wide-heads.mlir --mod-lower=target=sm_80 2>&1 | FileCheck %s --check-prefix=WIDE
// EARLY: error: the module has no code; convert its kernels first
// WIDE: wide-heads.mlir:3:8: error: attention on a GPU: expected heads of at most 256 elements, got 272

// expected-error @+1 {{the module has no target; run --kernel-attach-target first}}
module {}

// -----

module attributes {kernel.target = #kernel.target<avx2, precision = f32>} {
  // expected-error @+1 {{expected @helper to be an entry, or one kernel on sizes and buffers}}
  func.func private @helper(%x: f32) {
    return
  }
}

// -----

module attributes {kernel.target = #kernel.target<sm_80, precision = f32>} {
  // expected-error @+1 {{expected @run to launch its kernels; run --kernel-outline first}}
  func.func @run() attributes {nn.entry = #nn.entry<run>} {
    %n = kernel.size <4>
    kernel.rows batches %n rows %n
        limit { ^bb0(%batch: i64): kernel.yield %n : i64 }
        body { ^bb0(%batch: i64, %row: i64): kernel.yield }
    return
  }
}

// -----

module attributes {kernel.target = #kernel.target<avx2, precision = f32>} {
  func.func private @matmul(%n: i64, %w: memref<?xf32>) {
    %x = arith.constant 1.0 : f32
    // expected-error @+1 {{expected a format that #kernel.target<avx2, precision = f32> reads}}
    kernel.matmul batches %n rows %n columns %n depth %n packed %w : memref<?xf32> as <rows = 4, columns = 24>
        limit { ^bb0(%batch: i64): kernel.yield %n : i64 }
        lhs { ^bb0(%batch: i64, %row: i64, %k: i64): kernel.yield %x : f32 }
        epilogue { ^bb0(%batch: i64, %row: i64, %column: i64, %sum: f32): kernel.yield }
    return
  }
}

// -----

module attributes {kernel.target = #kernel.target<avx2, precision = f32>} {
  func.func private @sample(%n: i64, %logits: memref<?xf32>, %draws: memref<?xf64>, %tokens: memref<?xi64>) {
    // expected-error @+1 {{needs a GPU, but the target is #kernel.target<avx2, precision = f32>}}
    kernel.sample batches %n from %logits, %draws into %tokens {vocabulary = 9} : memref<?xf32>, memref<?xf64>, memref<?xi64>
    return
  }
}

// -----

module attributes {kernel.target = #kernel.target<sm_80, precision = f16>} {
  func.func private @matmul(%n: i64, %w: memref<?xi8>) {
    %x = arith.constant 1.0 : f32
    // expected-error @-2 {{expected a matrix of codes to have constant sizes}}
    kernel.matmul batches %n rows %n columns %n depth %n packed %w : memref<?xi8>
        as <rows = 32, columns = 32, interleave = 4, bits = 4> attributes {narrow}
        limit { ^bb0(%batch: i64): kernel.yield %n : i64 }
        lhs { ^bb0(%batch: i64, %row: i64, %k: i64): kernel.yield %x : f32 }
        epilogue { ^bb0(%batch: i64, %row: i64, %column: i64, %sum: f32): kernel.yield }
    return
  }
}
