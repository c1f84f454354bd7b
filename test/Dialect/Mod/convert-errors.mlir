// DEFINE: %{convert} = not mod-opt %S/../Inputs/block.mlir --mod-convert
// RUN: %{convert} 2>&1 | FileCheck %s -DTEXT="option 'blocks': none of the blocks 0 is odd"
// RUN: %{convert}=blocks=1 2>&1 | FileCheck %s -DTEXT="option 'blocks': block 1 is not one of 0"
// RUN: %{convert}=blocks=0,0 2>&1 | FileCheck %s -DTEXT="option 'blocks': block 0 is listed twice"
// RUN: %{convert}=blocks=some 2>&1 | FileCheck %s -DTEXT="option 'blocks': expected odd, even, all or a list"
// RUN: %{convert}="blocks=0 capacity=0" 2>&1 | FileCheck %s -DTEXT="option 'capacity': expected a capacity in (0, 1], got '0'"
// RUN: %{convert}="blocks=0 capacity=1,1" 2>&1 | FileCheck %s -DTEXT="option 'capacity': expected one value or 1, got 2"
// RUN: %{convert}=keep-first=-1 2>&1 | FileCheck %s -DTEXT="option 'keep-first': expected an integer of at least 0"
// RUN: %{convert}=keep-last=few 2>&1 | FileCheck %s -DTEXT="option 'keep-last': expected an integer of at least 0"
// RUN: %{convert}=gate=open 2>&1 | FileCheck %s -DTEXT="option 'gate': expected raw or sigmoid or one, got 'open'"
// RUN: %{convert}=colour=red 2>&1 | FileCheck %s -DTEXT="colour"
// RUN: %{convert}=blocks=0 --mod-convert=blocks=0 2>&1 | FileCheck %s -DTEXT="cannot route block 0: it is routed already"
// CHECK: error: {{.*}}[[TEXT]]

// RUN: mod-opt %s --split-input-file --verify-diagnostics --mod-convert="preset=paper blocks=all"

// expected-error @+1 {{the model has no transformer blocks}}
module {
  func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
    return %x : tensor<2xf32>
  }
}

// -----

// expected-error @+1 {{expected one public function, found 0}}
module {}

// -----

// expected-error @+1 {{expected inputs and outputs to be tensors with named dimensions, got f32}}
module {
  func.func @main(%x: f32) {
    return
  }
}

// -----

// expected-error @+1 {{expected only nn and mod ops, got 'arith.constant'}}
module {
  func.func @main() {
    %0 = arith.constant 0 : i64
    return
  }
}

// -----

// Eight tokens of eight features: only provenance tells the axes apart.
!x = tensor<2x8x8xf32>
!heads = tensor<2x8x1x8xf32>
// expected-error @+1 {{cannot route block 0: node 'running sum' mixes tokens}}
module {
  func.func @main(%x: !x) -> !x {
    %heads = nn.reshape %x : (!x) -> !heads
    %mixed = nn.attention %heads, %heads, %heads {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
    %rows = nn.reshape %mixed : (!heads) -> !x
    %features = nn.cumsum %rows axis 2 : (!x) -> !x
    %tokens = nn.cumsum %features axis 1 : (!x) -> !x loc("running sum")
    %y = nn.map add %x, %tokens : (!x, !x) -> !x
    return %y : !x
  }
}

// -----

!x = tensor<2x8x8xf32>
!heads = tensor<2x8x1x8xf32>
// expected-error @+1 {{cannot route block 0: the result of node 'keys' is used outside it, by output 'output_1'; keep only the outputs that you need, as in --mod-outputs=names=output_0, or use keys=all}}
module {
  func.func @main(%x: !x) -> (!x, !heads) {
    %heads = nn.reshape %x : (!x) -> !heads
    %keys = nn.map neg %heads : (!heads) -> !heads loc("keys")
    %sizes = nn.map abs %keys : (!heads) -> !heads
    %mixed = nn.attention %heads, %keys, %heads {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
    %rows = nn.reshape %mixed : (!heads) -> !x
    %y = nn.map add %x, %rows : (!x, !x) -> !x
    return %y, %sizes : !x, !heads
  }
}

// -----

!x = tensor<2x8x8xf32>
!heads = tensor<2x8x1x8xf32>
// expected-error @+1 {{the keys of 'nn.attention' are not its queries' tokens}}
module {
  func.func @main(%x: !x) -> !x {
    %heads = nn.reshape %x : (!x) -> !heads
    %keys = nn.transpose %heads [0, 3, 2, 1] : (!heads) -> !heads
    %mixed = nn.attention %heads, %keys, %heads {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
    %rows = nn.reshape %mixed : (!heads) -> !x
    %y = nn.map add %x, %rows : (!x, !x) -> !x
    return %y : !x
  }
}

// -----

!heads = tensor<2x8x1x8xf32>
// expected-error @+1 {{expected an input of sequences, tokens and features, got [2, 8, 1, 8]}}
module {
  func.func @main(%x: !heads) -> !heads {
    %mixed = nn.attention %x, %x, %x {scale = 1.0 : f32} : (!heads, !heads, !heads) -> !heads
    %y = nn.map add %x, %mixed : (!heads, !heads) -> !heads
    return %y : !heads
  }
}
