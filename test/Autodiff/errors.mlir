// RUN: mod-opt %s --split-input-file --mod-grad=wrt=w --verify-diagnostics -o /dev/null
// RUN: not mod-opt %S/../Dialect/Inputs/block.mlir --mod-grad=recompute=1 2>&1 | FileCheck %s --check-prefix=BLOCK
// RUN: not mod-opt %S/../Dialect/Inputs/block.mlir --mod-grad --mod-grad 2>&1 | FileCheck %s --check-prefix=TWICE
// RUN: not mod-compile %S/../Dialect/Inputs/block.mlir --recompute=all --emit=nn 2>&1 | FileCheck %s --check-prefix=ALONE
// RUN: not mod-compile %S/../Dialect/Inputs/block.mlir --train= --emit=nn 2>&1 | FileCheck %s --check-prefix=EMPTY

// BLOCK: error: option 'recompute': block 1 is not one of 0
// TWICE: error: the model has gradients already
// ALONE: error: option '--recompute' needs --train
// EMPTY: error: option '--train': expected globs

// expected-error @below {{no parameter matches 'w'}}
module {
  func.func @main() -> tensor<4xf32> {
    %v = nn.weight "v" : tensor<4xf32>
    return %v : tensor<4xf32>
  }
}

// -----

// expected-error @below {{cannot differentiate node 'product': there is no rule for product}}
module {
  func.func @main() -> tensor<1xf32> {
    %w = nn.weight "w" : tensor<4xf32>
    %y = nn.reduce product %w axis 0 : (tensor<4xf32>) -> tensor<1xf32> loc("product")
    return %y : tensor<1xf32>
  }
}

// -----

// expected-error @below {{there is no rule for rem}}
module {
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    %w = nn.weight "w" : tensor<4xf32>
    %y = nn.map rem %x, %w : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
    return %y : tensor<4xf32>
  }
}

// -----

// expected-error @below {{there is no rule for nn.norm_backward}}
module {
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    %w = nn.weight "w" : tensor<4xf32>
    %y = nn.norm_backward rms %x, %w {epsilon = 1.0e-5 : f32} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
    return %y : tensor<4xf32>
  }
}

// -----

// expected-error @below {{the model has an input 'y.grad' already}}
module {
  func.func @main(%x: tensor<4xf32> {nn.name = "y.grad"}) -> (tensor<4xf32> {nn.name = "y"}) {
    %w = nn.weight "w" : tensor<4xf32>
    return %w : tensor<4xf32>
  }
}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-warning @below {{'w' is shared by 2 norms, which will train as one}}
  %w = nn.weight "w" : tensor<4xf32>
  %a = nn.norm rms %x scale %w {epsilon = 1.0e-5 : f32} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %b = nn.norm rms %a scale %w {epsilon = 1.0e-5 : f32} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %b : tensor<4xf32>
}
