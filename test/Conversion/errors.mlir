// RUN: mod-opt %s --split-input-file --verify-diagnostics --mod-to-linalg

// RUN: %transformer %t.onnx --layers=1
// RUN: not mod-opt %t.onnx --mod-decode --mod-to-linalg 2>&1 | FileCheck %s
// CHECK: cannot lower decoding to linalg

// RUN: not mod-opt %S/../Tools/Inputs/v1/routed.mlir --convert-mod-to-linalg 2>&1 | FileCheck %s --check-prefix=NAMED
// NAMED: expected builtin tensors, got named dimensions; lower a whole model with --mod-to-linalg

// expected-error @+1 {{no data for weight 'w'}}
module {
  func.func @f() -> tensor<2xf32> {
    %w = nn.weight "w" : tensor<2xf32>
    return %w : tensor<2xf32>
  }
}

// -----

// expected-error @+1 {{no input has the dimension S}}
module {
  func.func @f() -> tensor<?xi64, #nn.dims<S>> {
    %0 = nn.iota : tensor<?xi64, #nn.dims<S>>
    return %0 : tensor<?xi64, #nn.dims<S>>
  }
}

// -----

// expected-error @+1 {{the symbol K is defined twice}}
module {
  func.func @f(%s: tensor<2x8xf32>) {
    %a:2 = mod.route threshold %s : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, K>>, tensor<2xi64>)
    %b:2 = mod.route topk %s {capacity = "0.5"} : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, K>>, tensor<2xi64>)
    return
  }
}

// -----

// expected-error @+1 {{sums over the slots of a route, but not sequence by sequence}}
module {
  func.func @f(%s: tensor<2x8xf32>) -> tensor<1x2xi64> {
    %rows, %counts = mod.route threshold %s : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, K>>, tensor<2xi64>)
    %0 = nn.transpose %rows [1, 0] : (tensor<2x?xi64, #nn.dims<2, K>>) -> tensor<?x2xi64, #nn.dims<K, 2>>
    %1 = nn.reduce sum %0 axis 0 : (tensor<?x2xi64, #nn.dims<K, 2>>) -> tensor<1x2xi64>
    return %1 : tensor<1x2xi64>
  }
}

// -----

// expected-error @+1 {{no input has the dimension K}}
module {
  func.func @f(%s: tensor<2x8xf32>) -> tensor<?xi64, #nn.dims<K>> {
    %unread:2 = mod.route threshold %s : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, K>>, tensor<2xi64>)
    %0 = nn.iota : tensor<?xi64, #nn.dims<K>>
    return %0 : tensor<?xi64, #nn.dims<K>>
  }
}

// -----

// expected-error @+1 {{to have the sequences of the route that it lies in}}
module {
  func.func @f(%s: tensor<2x8xf32>, %one: tensor<f32>) -> (tensor<2xi64>, tensor<3xi64>) {
    %outer:2 = mod.route threshold %s : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, K>>, tensor<2xi64>)
    %t = nn.broadcast %one : (tensor<f32>) -> tensor<3x?xf32, #nn.dims<3, K>>
    %inner:2 = mod.route threshold %t : (tensor<3x?xf32, #nn.dims<3, K>>) -> (tensor<3x?xi64, #nn.dims<3, L>>, tensor<3xi64>)
    return %outer#1, %inner#1 : tensor<2xi64>, tensor<3xi64>
  }
}

// -----

// expected-error @+1 {{cannot lower dropout to linalg}}
module {
  func.func @f(%n: tensor<i64>, %ratio: tensor<f32>) -> tensor<f32> {
    %0 = nn.map dropout_factor %n, %n, %ratio : (tensor<i64>, tensor<i64>, tensor<f32>) -> tensor<f32>
    return %0 : tensor<f32>
  }
}

// -----

// expected-error @+1 {{cannot lower a merged decoder to linalg; use --mod-drop-cache first}}
module {
  func.func @f(%cached: tensor<1xi1>) -> tensor<1xi1> {
    return %cached : tensor<1xi1>
  }
  module attributes {mod.condition = "input_0"} {
    func.func @f(%cached: tensor<1xi1>) -> tensor<1xi1> {
      return %cached : tensor<1xi1>
    }
  }
}
