// RUN: mod-opt %s --split-input-file --verify-diagnostics --mod-convert

func.func @f(%s: tensor<?x?xf32>) {
  // expected-error @+1 {{requires attribute 'capacity'}}
  %rows, %counts = mod.route topk %s : (tensor<?x?xf32>) -> (tensor<?x?xi64>, tensor<?xi64>)
  return
}

// -----

func.func @f(%s: tensor<2x?xf32>) {
  // expected-error @+1 {{expected rows of shape [2, ?], got [3, ?]}}
  %rows, %counts = mod.route threshold %s : (tensor<2x?xf32>) -> (tensor<3x?xi64>, tensor<?xi64>)
  return
}

// -----

func.func @f(%s: tensor<2x8xf32>) {
  // expected-error @+1 {{expected at least 4 slots, or ?, got 3}}
  %rows, %counts = mod.route topk %s {capacity = "0.5"} : (tensor<2x8xf32>) -> (tensor<2x3xi64>, tensor<2xi64>)
  return
}

// -----

func.func @f(%s: tensor<2x?xf32>) {
  // expected-error @+1 {{expected ? slots for ? tokens, got 3}}
  %rows, %counts = mod.route topk %s {capacity = "0.5"} : (tensor<2x?xf32>) -> (tensor<2x3xi64>, tensor<2xi64>)
  return
}

// -----

func.func @f(%s: tensor<2x?xf32>) {
  // expected-error @+1 {{expected named dimensions, as the rows are 'tensor<2x?xi64, #nn.dims<2, k>>', got 'tensor<2x?xf32>'}}
  %rows, %counts = mod.route threshold %s : (tensor<2x?xf32>) -> (tensor<2x?xi64, #nn.dims<2, k>>, tensor<2xi64>)
  return
}

// -----

func.func @f(%x: tensor<2x?xf32, #nn.dims<2, S>>, %rows: tensor<2x?xi64>) {
  // expected-error @+1 {{expected builtin tensors, as the rows are 'tensor<2x?xi64>', got}}
  %0 = mod.gather %x[%rows] : (tensor<2x?xf32, #nn.dims<2, S>>, tensor<2x?xi64>) -> tensor<2x?xf32>
  return
}

// -----

func.func @f(%x: tensor<2x?xf32, "sparse">, %rows: tensor<2x?xi64>) {
  // expected-error @+1 {{must be tensor that is builtin or has named dimensions}}
  %0 = mod.gather %x[%rows] : (tensor<2x?xf32, "sparse">, tensor<2x?xi64>) -> tensor<2x?xf32>
  return
}

// -----

func.func @f(%x: tensor<2x?xf32>, %rows: tensor<?xi64>) {
  // expected-error @+1 {{expected rows of rank 2, got [?]}}
  %0 = mod.gather %x[%rows] : (tensor<2x?xf32>, tensor<?xi64>) -> tensor<?xf32>
  return
}

// -----

func.func @f(%x: tensor<?xf32>, %rows: tensor<2x?xi64>) {
  // expected-error @+1 {{expected a source of shape [2, ?], got [?]}}
  %0 = mod.gather %x[%rows] : (tensor<?xf32>, tensor<2x?xi64>) -> tensor<2x?xf32>
  return
}

// -----

func.func @f(%x: tensor<2x?xui8>, %rows: tensor<2x?xi64>) {
  // expected-error @+1 {{expected signless integers, got 'ui8'}}
  %0 = mod.gather %x[%rows] : (tensor<2x?xui8>, tensor<2x?xi64>) -> tensor<2x?xui8>
  return
}

// -----

func.func @f(%x: tensor<2x?xf32>, %u: tensor<2x?xf16>, %rows: tensor<2x?xi64>) {
  // expected-error @+1 {{expected updates of 'f32', got 'f16'}}
  %0 = mod.scatter_add %u into %x[%rows] : (tensor<2x?xf16>, tensor<2x?xf32>, tensor<2x?xi64>) -> tensor<2x?xf32>
  return
}

// -----

// expected-error @+1 {{got builtin rows. This pass needs a whole nn model; routing among other dialects is lowered by --convert-mod-to-linalg}}
module {
  func.func @f(%s: tensor<2x8xf32>) {
    %rows, %counts = mod.route topk %s {capacity = "0.5"} : (tensor<2x8xf32>) -> (tensor<2x4xi64>, tensor<2xi64>)
    return
  }
}
