// RUN: mod-opt %s --split-input-file --verify-diagnostics

func.func @f(%s: tensor<8xf32>) {
  // expected-error @+1 {{expected scores of rank 2, got [8]}}
  %rows, %counts = mod.route topk %s {block = 0, capacity = "0.5", keep_first = 0} : (tensor<8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>, %real: tensor<2x7xi1>) {
  // expected-error @+1 {{expected real of shape [2, 8], got [2, 7]}}
  %rows, %counts = mod.route topk %s real %real {block = 0, capacity = "0.5", keep_first = 0} : (tensor<2x8xf32>, tensor<2x7xi1>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>) {
  // expected-error @+1 {{expected rows of shape [2, a new symbol], got [2, k + 1]}}
  %rows, %counts = mod.route topk %s {block = 0, capacity = "0.5", keep_first = 0} : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k + 1>>, tensor<2xi64>)
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>) {
  // expected-error @+1 {{expected counts of shape [2], got [3]}}
  %rows, %counts = mod.route topk %s {block = 0, capacity = "0.5", keep_first = 0} : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<3xi64>)
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>) {
  // expected-error @+1 {{expected a capacity in (0, 1], got '1.5'}}
  %rows, %counts = mod.route topk %s {block = 0, capacity = "1.5", keep_first = 0} : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>) {
  // expected-error @+1 {{expected keep_first in [0, 2^31), got -1}}
  %rows, %counts = mod.route topk %s {block = 0, capacity = "0.5", keep_first = -1} : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>) {
  // expected-error @+1 {{expected the logits of a predictor}}
  %rows, %counts = mod.route predictor %s {block = 0, capacity = "0.5", keep_first = 0} : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>, %logits: tensor<2x7xf32>) {
  // expected-error @+1 {{expected logits of shape [2, 8], got [2, 7]}}
  %rows, %counts = mod.route predictor %s logits %logits {block = 0, capacity = "0.5", keep_first = 0} : (tensor<2x8xf32>, tensor<2x7xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>, %earlier: tensor<3xi64>) {
  // expected-error @+1 {{expected earlier of shape [2], got [3]}}
  %rows, %counts = mod.route topk %s earlier %earlier {block = 0, capacity = "0.5", keep_first = 0} : (tensor<2x8xf32>, tensor<3xi64>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  return
}

// -----

func.func @f(%x: tensor<2x8x4xf32>, %rows: tensor<2x?xi64, #nn.dims<2, k>>) {
  // expected-error @+1 {{expected the rows of a mod.route}}
  %0 = mod.gather %x[%rows] : (tensor<2x8x4xf32>, tensor<2x?xi64, #nn.dims<2, k>>) -> tensor<2x?x4xf32, #nn.dims<2, k, 4>>
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>, %x: tensor<2x7x4xf32>) {
  %rows, %counts = mod.route topk %s {block = 0, capacity = "0.5", keep_first = 0} : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  // expected-error @+1 {{expected a source of shape [2, 8, 4], got [2, 7, 4]}}
  %0 = mod.gather %x[%rows] : (tensor<2x7x4xf32>, tensor<2x?xi64, #nn.dims<2, k>>) -> tensor<2x?x4xf32, #nn.dims<2, k, 4>>
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>, %x: tensor<2x8x4xf32>) {
  %rows, %counts = mod.route topk %s {block = 0, capacity = "0.5", keep_first = 0} : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  // expected-error @+1 {{expected a result of shape [2, k, 4], got [2, 8, 4]}}
  %0 = mod.gather %x[%rows] : (tensor<2x8x4xf32>, tensor<2x?xi64, #nn.dims<2, k>>) -> tensor<2x8x4xf32>
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>, %u: tensor<2x?x4xf32, #nn.dims<2, k, 4>>, %x: tensor<1x8x4xf32>) {
  %rows, %counts = mod.route topk %s {block = 0, capacity = "0.5", keep_first = 0} : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  // expected-error @+1 {{expected a base of shape [2, 8, 4], got [1, 8, 4]}}
  %0 = mod.scatter_add %u into %x[%rows] : (tensor<2x?x4xf32, #nn.dims<2, k, 4>>, tensor<1x8x4xf32>, tensor<2x?xi64, #nn.dims<2, k>>) -> tensor<2x8x4xf32>
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>, %u: tensor<2x?x4xf32, #nn.dims<2, k, 4>>, %x: tensor<2x8x4xf32>) {
  %rows, %counts = mod.route topk %s {block = 0, capacity = "0.5", keep_first = 0} : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  // expected-error @+1 {{expected result}}
  %0 = mod.scatter_add %u into %x[%rows] : (tensor<2x?x4xf32, #nn.dims<2, k, 4>>, tensor<2x8x4xf32>, tensor<2x?xi64, #nn.dims<2, k>>) -> tensor<2x8x4xf16>
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>, %u: tensor<2x8x4xf32>, %x: tensor<2x8x4xf32>) {
  %rows, %counts = mod.route topk %s {block = 0, capacity = "0.5", keep_first = 0} : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  // expected-error @+1 {{expected updates}}
  %0 = mod.scatter_add %u into %x[%rows] : (tensor<2x8x4xf32>, tensor<2x8x4xf32>, tensor<2x?xi64, #nn.dims<2, k>>) -> tensor<2x8x4xf32>
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>, %u: tensor<2x?x4xf32, #nn.dims<2, k, 4>>, %x: tensor<2x8x4xf32>, %g: tensor<2x8xf32>) {
  %rows, %counts = mod.route topk %s {block = 0, capacity = "0.5", keep_first = 0} : (tensor<2x8xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  // expected-error @+1 {{expected gates of shape [2, k], got [2, 8]}}
  %0 = mod.scatter_add %u into %x[%rows] gated %g : (tensor<2x?x4xf32, #nn.dims<2, k, 4>>, tensor<2x8x4xf32>, tensor<2x?xi64, #nn.dims<2, k>>, tensor<2x8xf32>) -> tensor<2x8x4xf32>
  return
}

// -----

// expected-error @+1 {{expected format version 1, got 2}}
module attributes {mod.version = 2} {}

// -----

// expected-error @+1 {{unknown attribute "mod.colour"}}
module attributes {mod.colour} {}
