// RUN: %transformer %t.onnx --layers=2 --positions=64
// RUN: mod-opt %t.onnx --mod-convert --mod-describe | FileCheck %s --implicit-check-not=func.func
// CHECK:      "version": 1,
// CHECK-NEXT: "inputs": [
// CHECK-NEXT:   {"name":"input_ids","role":"tokens","shape":["batch","sequence"],"type":"i64"},
// CHECK-NEXT:   {"name":"attention_mask","role":"mask","shape":["batch","sequence"],"type":"i64"}
// CHECK:      "outputs": [
// CHECK-NEXT:   {"name":"output","role":"other","shape":["batch","sequence",64],"type":"f32"}
// CHECK:      "blocks": [
// CHECK-NEXT:   {"block":0,"causal":true,"heads":4,"prunable":{"attention":4,"mlp":96},"routers":[]},
// CHECK-NEXT:   {"block":1,"causal":true,"heads":4,"prunable":{"attention":4,"mlp":96},"routers":["1"]}
// CHECK:      "routers": [
// CHECK-NEXT:   {"block":1,"capacity":"0.5","keep_first":1,"keep_last":0,"name":"1",
// CHECK-SAME:    "parameters":["mod.router.1.weight","mod.router.1.bias"],"predictor":false,"select":"topk","unit":"block"}
// CHECK:      "parameters": [
// CHECK:        {"name":"mod.router.1.bias","norms":0,"shape":[1],"type":"f32"}

// RUN: mod-opt %t.onnx --mod-convert --mod-add-controls --mod-grad=wrt=mod.router.* --mod-describe \
// RUN:   | FileCheck %s --check-prefix=ADDED
// ADDED: {"name":"attention_mask","role":"mask",
// ADDED: {"name":"mod.controls","role":"controls","shape":[1,2],
// ADDED: {"name":"output.grad","role":"gradient",
// ADDED: {"name":"mod.router.1.weight.grad","role":"gradient",

// RUN: mod-opt %s --mod-describe --split-input-file | FileCheck %s --check-prefix=CASE

// A model needs no blocks, and any name survives.
// CASE:      {"name":"\"größe\"\\\n","role":"features","shape":["n + past",4],"type":"f16"},
// CASE-NEXT: {"name":"input_1","role":"unused","shape":[],"type":"i1"}
// CASE:      "blocks": [],
// CASE-NEXT: "routers": [],
// CASE:      {"name":"a�b","norms":2,"shape":[4],"type":"f16"}
!x = tensor<?x4xf16, #nn.dims<n + past, 4>>
func.func @main(%x: !x {nn.name = "\"größe\"\\\n"}, %flag: tensor<i1>) -> !x {
  %scale = nn.weight "a\FFb" : tensor<4xf16>
  %once = nn.norm rms %x scale %scale {epsilon = 1.0e-5 : f32} : (!x, tensor<4xf16>) -> !x
  %twice = nn.norm rms %once scale %scale {epsilon = 1.0e-5 : f32} : (!x, tensor<4xf16>) -> !x
  return %twice : !x
}

// -----

// Names and order mislead here. Tokens stay tokens if they also decide a mask.
// CASE:      {"name":"input_ids","role":"positions",
// CASE-NEXT: {"name":"position_ids","role":"token_types",
// CASE-NEXT: {"name":"attention_mask","role":"tokens",
// CASE-NEXT: {"name":"token_type_ids","role":"mask",
// CASE-NEXT: {"name":"input_4","role":"token_types",
!ids = tensor<1x3xi64>
!x = tensor<1x3x4xf32>
!heads = tensor<1x3x1x4xf32>
!mask = tensor<1x1x1x3xi1>
func.func @main(%positions: !ids {nn.name = "input_ids"}, %types: !ids {nn.name = "position_ids"},
                %tokens: !ids {nn.name = "attention_mask"}, %real: !ids {nn.name = "token_type_ids"},
                %segments: tensor<1x3x1xi64>) -> !heads {
  %places = nn.weight "places" : tensor<64x4xf32>
  %kinds = nn.weight "kinds" : tensor<2x4xf32>
  %words = nn.weight "words" : tensor<30x4xf32>
  %p = nn.take %places[%positions] axis 0 : (tensor<64x4xf32>, !ids) -> !x
  %k = nn.take %kinds[%types] axis 0 : (tensor<2x4xf32>, !ids) -> !x
  %w = nn.take %words[%tokens] axis 0 : (tensor<30x4xf32>, !ids) -> !x
  %classes = nn.iota : tensor<2xi64>
  %isHot = nn.map eq %segments, %classes : (tensor<1x3x1xi64>, tensor<2xi64>) -> tensor<1x3x2xi1>
  %hot = nn.map cast %isHot : (tensor<1x3x2xi1>) -> tensor<1x3x2xf32>
  %s = nn.matmul %hot, %kinds : (tensor<1x3x2xf32>, tensor<2x4xf32>) -> !x
  %wk = nn.map add %w, %k : (!x, !x) -> !x
  %wks = nn.map add %wk, %s : (!x, !x) -> !x
  %x = nn.map add %wks, %p : (!x, !x) -> !x
  %both = nn.map mul %real, %tokens : (!ids, !ids) -> !ids
  %isReal = nn.map cast %both : (!ids) -> tensor<1x3xi1>
  %mask = nn.reshape %isReal : (tensor<1x3xi1>) -> !mask
  %heads = nn.reshape %x : (!x) -> !heads
  %y = nn.attention %heads, %heads, %heads masks %mask {scale = 0.5 : f32} : (!heads, !heads, !heads, !mask) -> !heads
  return %y : !heads
}

// -----

// The table that the head shares is the tokens', even as the second term.
// CASE:      {"name":"input_0","role":"positions",
// CASE-NEXT: {"name":"input_1","role":"tokens",
// CASE-NEXT: {"name":"input_2","role":"token_types",
!ids = tensor<1x3xi64>
!x = tensor<1x3x4xf32>
func.func @main(%positions: !ids, %tokens: !ids, %types: !ids) -> tensor<1x3x30xf32> {
  %places = nn.weight "places" : tensor<64x4xf32>
  %words = nn.weight "words" : tensor<30x4xf32>
  %p = nn.take %places[%positions] axis 0 : (tensor<64x4xf32>, !ids) -> !x
  %w = nn.take %words[%tokens] axis 0 : (tensor<30x4xf32>, !ids) -> !x
  %k = nn.take %words[%types] axis 0 : (tensor<30x4xf32>, !ids) -> !x
  %pw = nn.map add %p, %w : (!x, !x) -> !x
  %x = nn.map add %pw, %k : (!x, !x) -> !x
  %head = nn.transpose %words [1, 0] : (tensor<30x4xf32>) -> tensor<4x30xf32>
  %logits = nn.matmul %x, %head : (!x, tensor<4x30xf32>) -> tensor<1x3x30xf32>
  return %logits : tensor<1x3x30xf32>
}

// -----

// CASE:      {"name":"input_0","role":"features",
// CASE-NEXT: {"name":"input_1","role":"cache",
// CASE-NEXT: {"name":"input_2","role":"positions",
// CASE-NEXT: {"name":"input_3","role":"inverted_mask",
// CASE-NEXT: {"name":"input_4","role":"inverted_mask",
// CASE:      {"name":"output_0","role":"other",
// CASE-NEXT: {"name":"output_1","role":"cache",
!new = tensor<1x3x1x4xf32>
!past = tensor<1x?x1x4xf32, #nn.dims<1, P, 1, 4>>
!all = tensor<1x?x1x4xf32, #nn.dims<1, P + 3, 1, 4>>
!mask = tensor<1x1x1x?xi1, #nn.dims<1, 1, 1, P + 3>>
!bias = tensor<1x1x1x?xf32, #nn.dims<1, 1, 1, P + 3>>
func.func @main(%x: !new, %past: !past, %positions: tensor<1x3x1xi64>, %isPadding: !mask, %bias: !bias) -> (!new, !all) {
  %table = nn.weight "angles" : tensor<8x4xf32>
  %cos = nn.take %table[%positions] axis 0 : (tensor<8x4xf32>, tensor<1x3x1xi64>) -> !new
  %query = nn.rope %x, %cos, %cos : (!new, !new, !new) -> !new
  %all = nn.concat %past, %x axis 1 : (!past, !new) -> !all
  %mask = nn.map not %isPadding : (!mask) -> !mask
  %y = nn.attention %query, %all, %all masks %mask, %bias {scale = 0.5 : f32} : (!new, !all, !all, !mask, !bias) -> !new
  return %y, %all : !new, !all
}
