// RUN: mod-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{sm_80 has no precision int8}}
module attributes {kernel.target = #kernel.target<sm_80, precision = int8>} {}

// -----

// expected-error @+1 {{expected vnni only on a CPU, bf16 only with avx512, and portable only with avx2}}
module attributes {kernel.target = #kernel.target<avx2, precision = f32, bf16 = true>} {}

// -----

// expected-error @+1 {{expected 'kernel.target' to be a #kernel.target, got "cpu"}}
module attributes {kernel.target = "cpu"} {}

// -----

// expected-error @+1 {{expected 'kernel.checks' to be strings}}
module attributes {kernel.checks = [1]} {}

// -----

// expected-error @+1 {{expected 'kernel.workspace' to be one size}}
module attributes {kernel.workspace = #nn.dims<1, 2>} {}

// -----

// expected-error @+1 {{expected 'kernel.label' to be a string}}
module attributes {kernel.label} {}

// -----

// expected-error @+1 {{expected 'kernel.variants' to be some #kernel.cpu or some #kernel.gpu}}
module attributes {kernel.variants = []} {}

// -----

// expected-error @+1 {{unknown attribute "kernel.grid"}}
module attributes {kernel.grid} {}

// -----

// expected-error @+1 {{expected one size, got #nn.dims<1, 2>}}
module attributes {kernel.variants = [#kernel.cpu<needs = "avx2", serial_items = <1, 2>, grain = <1>, scratch_bytes = <0>>]} {}

// -----

// expected-error @+1 {{expected one count of blocks, 1 to 1024 threads}}
module attributes {kernel.variants = [#kernel.gpu<blocks = <1>, threads = 2048, shared_bytes = 0>]} {}

// -----

// expected-error @+1 {{expected an estimate of two sizes, maps that are #kernel.map, and scratch only for resident blocks}}
module attributes {kernel.variants = [#kernel.gpu<blocks = <1>, threads = 1, shared_bytes = 0, scratch_bytes = 4>]} {}

// -----

// expected-error @+1 {{expected an argument, one offset, and 2 to 5 axes}}
module attributes {test.map = #kernel.map<argument = 0, offset = <0>, sizes = <8, 8>, strides = <8, 8>, box = <16, 8>>} {}

// -----

// expected-error @+1 {{expected a box of 1 to 256 a side, with rows of 16, 32 or 64}}
module attributes {test.map = #kernel.map<argument = 0, offset = <0>, sizes = <8, 8>, strides = <8>, box = <8, 8>>} {}

// -----

// expected-error @+1 {{expected a weight of a static type}}
module attributes {test.data = #kernel.data<"w" : tensor<?xf32>>} {}

// -----

// expected-error @+1 {{expected 4 or 8 bits}}
module attributes {test.codes = #kernel.quantization<scales = <"s" : tensor<4x1xf32>>, zeros = <"z" : tensor<4x1xui8>>, bits = 3, block_rows = 1, block_columns = 8, run = 1>} {}

// -----

// expected-error @+1 {{expected panels of whole words}}
module attributes {test.format = #kernel.format<rows = 3, columns = 48, interleave = 2>} {}

// -----

// expected-error @+1 {{expected codes of 4 or 8 bits, four to a word}}
module attributes {test.format = #kernel.format<rows = 16, columns = 48, bits = 8>} {}

// -----

// expected-error @+1 {{expected swizzled rows of whole strips of 64}}
module attributes {test.format = #kernel.format<rows = 64, columns = 48, swizzled = true>} {}

// -----

// expected-error @+1 {{expected 'kernel.tensor' to be a tensor of its buffer's elements}}
func.func private @f(memref<?xf32> {kernel.tensor = tensor<4xi64>})

// -----

// expected-error @+1 {{unknown attribute "kernel.input"}}
func.func private @f(memref<?xf32> {kernel.input})

// -----

// expected-error @+1 {{expected a buffer of 'f32', got 'memref<?xf16>'}}
%w = kernel.weight <"w" : tensor<8x8xf32>> : memref<?xf16>

// -----

// C1
// expected-error @+1 {{expected a matrix within 'tensor<8x8xf32>'}}
%w = kernel.pack <"w" : tensor<8x8xf32>> offset 1 shape [8, 8] strides [8, 1] : memref<?xf32>

// -----

// C2
// expected-error @+1 {{expected floats, or codes that suit their scales and zeros}}
%w = kernel.pack <"w" : tensor<4x8xui8>> offset 0 shape [4, 8] strides [8, 1]
    quantized <scales = <"s" : tensor<4x2xf32>>, zeros = <"z" : tensor<4x1xui8>>, bits = 8, block_rows = 1, block_columns = 8, run = 1> : memref<?xf32>

// -----

// C3
// expected-error @+1 {{expected a packed matrix of i8, got 'f32'}}
%w = kernel.pack <"w" : tensor<8x8xf32>> offset 0 shape [8, 8] strides [8, 1]
    as <rows = 16, columns = 48, interleave = 4, bits = 8> : memref<?xf32>

// -----

func.func @f(%n: i64, %buffer: memref<?xf32>) {
  kernel.rows batches %n rows %n limit {
  ^bb0(%batch: i64):
    kernel.yield %n : i64
  } body {
  ^bb0(%batch: i64, %row: i64):
    // expected-error @+1 {{expected 'f32' for 'memref<?xf32>', got 'i64'}}
    %x = kernel.load %buffer[%row] : memref<?xf32> -> i64
    kernel.yield
  }
  return
}

// -----

func.func @f(%n: i64, %buffer: memref<?xf32>) {
  kernel.rows batches %n rows %n limit {
  ^bb0(%batch: i64):
    kernel.yield %n : i64
  } body {
  ^bb0(%batch: i64, %row: i64):
    // expected-error @+1 {{expected 'f32' for 'memref<?xf32>', got 'i64'}}
    kernel.store %row, %buffer[%row] : i64 -> memref<?xf32>
    kernel.yield
  }
  return
}

// -----

func.func @f(%n: i64, %buffer: memref<?xf32>) {
  kernel.rows batches %n rows %n limit {
  ^bb0(%batch: i64):
    kernel.yield %n : i64
  } body {
  ^bb0(%batch: i64, %row: i64):
    // expected-error @+1 {{expected a mean to be a sum and a division}}
    %x = kernel.reduce mean %n : i64 { ^bb0(%i: i64): kernel.yield %i : i64 }
    kernel.yield
  }
  return
}

// -----

func.func @f(%n: i64, %buffer: memref<?xf32>) {
  kernel.rows batches %n rows %n limit {
  ^bb0(%batch: i64):
    kernel.yield %n : i64
  } body {
  ^bb0(%batch: i64, %row: i64):
    // expected-error @+1 {{expected 'body' to be '(i64) -> f32', got '(i64) -> i64'}}
    %x = kernel.reduce sum %n : f32 { ^bb0(%i: i64): kernel.yield %i : i64 }
    kernel.yield
  }
  return
}

// -----

func.func @f(%n: i64, %buffer: memref<?xf32>) {
  kernel.rows batches %n rows %n limit {
  ^bb0(%batch: i64):
    kernel.yield %n : i64
  } body {
  ^bb0(%batch: i64, %row: i64):
    // expected-error @+1 {{expected 'body' to be '(i64) -> ()', got '() -> ()'}}
    kernel.loop %n { kernel.yield }
    kernel.yield
  }
  return
}

// -----

func.func @f(%n: i64, %buffer: memref<?xf32>) {
  kernel.rows batches %n rows %n limit {
  ^bb0(%batch: i64):
    kernel.yield %n : i64
  } body {
  ^bb0(%batch: i64, %row: i64):
    kernel.sweep %n {
    ^bb0(%i: i64):
      // expected-error @+1 {{expects parent op to be one of 'kernel.rows, kernel.loop'}}
      kernel.sweep %n { ^bb0(%j: i64): kernel.yield }
      kernel.yield
    }
    kernel.yield
  }
  return
}

// -----

func.func @f(%n: i64, %buffer: memref<?xf32>) {
  kernel.rows batches %n rows %n limit {
  ^bb0(%batch: i64):
    kernel.yield %n : i64
  } body {
  ^bb0(%batch: i64, %row: i64):
    // expected-error @+1 {{expected 'body' to end with kernel.yield}}
    kernel.sweep %n { ^bb0(%i: i64): llvm.unreachable }
    kernel.yield
  }
  return
}

// -----

func.func @f(%n: i64, %buffer: memref<?xf32>) {
  kernel.rows batches %n rows %n limit {
  ^bb0(%batch: i64):
    kernel.yield %n : i64
  } body {
  ^bb0(%batch: i64, %row: i64):
    %x = kernel.load %buffer[%row] : memref<?xf32> -> f32
    // expected-error @+1 {{'math.atan' op cannot be in the 'body' of 'kernel.rows'}}
    %y = math.atan %x : f32
    kernel.yield
  }
  return
}

// -----

func.func @f(%n: i64, %counts: memref<?xi64>) {
  kernel.rows batches %n rows %n limit {
  ^bb0(%batch: i64):
    // expected-error @+1 {{'kernel.store' op cannot be in the 'limit' of 'kernel.rows'}}
    kernel.store %n, %counts[%batch] : i64 -> memref<?xi64>
    kernel.yield %n : i64
  } body { ^bb0(%batch: i64, %row: i64): kernel.yield }
  return
}

// -----

func.func @f(%n: i64, %x: f32) {
  // expected-error @+1 {{expected either a packed matrix or 'rhs'}}
  kernel.matmul batches %n rows %n columns %n depth %n limit {
  ^bb0(%batch: i64):
    kernel.yield %n : i64
  }
      lhs { ^bb0(%i0: i64, %i1: i64, %i2: i64): kernel.yield %x : f32 }
      epilogue { ^bb0(%i0: i64, %i1: i64, %i2: i64, %y: f32): kernel.yield }
  return
}

// -----

func.func @f(%n: i64, %x: f32) {
  // expected-error @+1 {{expected 'narrow', 'stacked' and a format only with a packed matrix}}
  kernel.matmul batches %n rows %n columns %n depth %n attributes {narrow} limit {
  ^bb0(%batch: i64):
    kernel.yield %n : i64
  }
      lhs { ^bb0(%i0: i64, %i1: i64, %i2: i64): kernel.yield %x : f32 }
      rhs { ^bb0(%i0: i64, %i1: i64, %i2: i64): kernel.yield %x : f32 }
      epilogue { ^bb0(%i0: i64, %i1: i64, %i2: i64, %y: f32): kernel.yield }
  return
}

// -----

func.func @f(%n: i64, %x: f32) {
  %w = kernel.pack <"w" : tensor<8x8xf32>> offset 0 shape [8, 8] strides [8, 1] as <rows = 4, columns = 48> : memref<?xf32>
  // expected-error @+1 {{expected the format of its packed matrix}}
  kernel.matmul batches %n rows %n columns %n depth %n packed %w : memref<?xf32> limit {
  ^bb0(%batch: i64):
    kernel.yield %n : i64
  }
      lhs { ^bb0(%i0: i64, %i1: i64, %i2: i64): kernel.yield %x : f32 }
      epilogue { ^bb0(%i0: i64, %i1: i64, %i2: i64, %y: f32): kernel.yield }
  return
}

// -----

func.func @f(%n: i64, %x: f32) {
  // expected-error @+1 {{expected 'epilogue' to be '(i64, i64, f32) -> ()', got '(i64, i64, i64, f32) -> ()'}}
  kernel.outer batches %n rows %n height %n columns %n limit {
  ^bb0(%batch: i64):
    kernel.yield %n : i64
  }
      lhs { ^bb0(%i0: i64, %i1: i64, %i2: i64): kernel.yield %x : f32 }
      rhs { ^bb0(%i0: i64, %i1: i64, %i2: i64): kernel.yield %x : f32 }
      epilogue { ^bb0(%i0: i64, %i1: i64, %i2: i64, %y: f32): kernel.yield }
  return
}

// -----

func.func @f(%n: i64, %x: f32) {
  // expected-error @+1 {{expected heads that are not empty, in equal groups, got 4 of 8 and 8 in 3}}
  kernel.attention batches %n queries %n keys %n
      attributes {heads = 4, groups = 3, key_width = 8, value_width = 8, scale = 1.0 : f32}
      limit { ^bb0(%batch: i64): kernel.yield %n, %n : i64, i64 }
      query { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64): kernel.yield %x : f32 }
      key { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64): kernel.yield %x : f32 }
      value { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64): kernel.yield %x : f32 }
      tile { ^bb0(%i0: i64, %i1: i64, %i2: i64): kernel.yield %n : i64 }
      mask { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64): kernel.yield %x : f32 }
      epilogue { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64, %y: f32): kernel.yield }
  return
}

// -----

func.func @f(%n: i64, %x: f32) {
  // expected-error @+1 {{expected 'statistics' to be '(i64, i64, i64) -> (f32, f32)'}}
  kernel.attention_backward batches %n queries %n keys %n
      attributes {heads = 4, groups = 2, key_width = 8, value_width = 8, scale = 1.0 : f32}
      limit { ^bb0(%batch: i64): kernel.yield %n, %n : i64, i64 }
      query { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64): kernel.yield %x : f32 }
      key { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64): kernel.yield %x : f32 }
      value { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64): kernel.yield %x : f32 }
      tile { ^bb0(%i0: i64, %i1: i64, %i2: i64): kernel.yield %n : i64 }
      mask { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64): kernel.yield %x : f32 }
      gradient { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64): kernel.yield %x : f32 }
      statistics { ^bb0(%i0: i64, %i1: i64, %i2: i64): kernel.yield %x : f32 }
      query_epilogue { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64, %y: f32): kernel.yield }
      key_epilogue { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64, %y: f32): kernel.yield }
      value_epilogue { ^bb0(%i0: i64, %i1: i64, %i2: i64, %i3: i64, %y: f32): kernel.yield }
  return
}

// -----

func.func @f(%n: i64, %x: f32, %real: i1, %rows: memref<?xi64>) {
  // expected-error @+1 {{expected a predictor to be a threshold on its logits}}
  kernel.select predictor batches %n tokens %n slots %n into %rows, %rows : memref<?xi64>, memref<?xi64>
      attributes {numerator = 1, denominator = 2, keep_first = 0}
      token { ^bb0(%batch: i64, %t: i64): kernel.yield %x, %real : f32, i1 }
  return
}

// -----

func.func @f(%n: i64, %x: f32, %real: i1, %rows: memref<?xi64>) {
  // expected-error @+1 {{expected a capacity in (0, 1]}}
  kernel.select topk batches %n tokens %n slots %n into %rows, %rows : memref<?xi64>, memref<?xi64>
      attributes {numerator = 3, denominator = 2, keep_first = 0}
      token { ^bb0(%batch: i64, %t: i64): kernel.yield %x, %real : f32, i1 }
  return
}

// -----

func.func @f(%n: i64, %x: f32, %real: i1, %rows: memref<?xi64>) {
  // expected-error @+1 {{expected 'token' to be '(i64, i64) -> (f32, i1)', got '(i64, i64) -> f32'}}
  kernel.select topk batches %n tokens %n slots %n into %rows, %rows : memref<?xi64>, memref<?xi64>
      attributes {numerator = 1, denominator = 2, keep_first = 0}
      token { ^bb0(%batch: i64, %t: i64): kernel.yield %x : f32 }
  return
}

// -----

// expected-error @+1 {{expected matrices that fit together}}
%w = kernel.pack paired <"w" : tensor<8x8xf32>> offset 0 shape [8, 8] strides [8, 1],
    <"w" : tensor<8x8xf32>> offset 0 shape [8, 4] strides [8, 1] : memref<?xf32>

// -----

func.func @f() {
  // expected-error @+1 {{expected chains of kernel.rows and kernel.select}}
  kernel.join {
    %n = arith.constant 1 : i64
  }
  return
}

// -----

func.func @f(%n: i64, %counters: memref<?xi32>) {
  // expected-error @+1 {{expected counters for each of 0 chains of several, got 1}}
  kernel.join through %counters : memref<?xi32> {
    kernel.rows batches %n rows %n
        limit { ^bb0(%batch: i64): kernel.yield %n : i64 }
        body { ^bb0(%batch: i64, %row: i64): kernel.yield }
  }
  return
}
