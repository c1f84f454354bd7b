// A router's weights are known by what they compute, so renaming them changes
// nothing: not that a bias of one element is a parameter, nor that experts,
// which start equal, stay apart.

// RUN: %transformer %t.dense.onnx --layers=2 --positions=64
// RUN: mod-opt %t.dense.onnx --mod-add-experts="blocks=1 experts=2" \
// RUN:   --mod-convert="keys=router select=threshold" -o %t.onnx
// RUN: sed 's/mod\.router\./my.chooser./g; s/mod\.expert\./my.deputy../g' %t.onnx > %t.renamed.onnx
// RUN: mod-opt %t.onnx --mod-describe | sed 's/mod\.router\./my.chooser./g; s/mod\.expert\./my.deputy../g' > %t.json
// RUN: mod-opt %t.renamed.onnx --mod-describe | diff - %t.json
// RUN: FileCheck %s --input-file=%t.json --check-prefix=EXPERTS
// EXPERTS: {"name":"my.deputy..1.0.[[MATRIX:[^"]+]]","norms":0,"shape":[64,
// EXPERTS: {"name":"my.deputy..1.1.[[MATRIX]]",

// DEFINE: %{check} = --mod-describe | FileCheck %s
// RUN: mod-opt %t.renamed.onnx %{check}
// RUN: mod-opt %t.renamed.onnx --mod-expose --mod-router-loss --mod-add-controls %{check}
// RUN: mod-opt %t.renamed.onnx --mod-grad="wrt=* recompute=all" %{check}
// RUN: mod-opt %t.renamed.onnx --mod-set=select=predictor --mod-decode --mod-describe | FileCheck %s --check-prefix=DECODE
// CHECK-DAG: "name":"1","parameters":["my.chooser.1.weight","my.chooser.1.bias"]
// CHECK-DAG: "name":"1.keys","parameters":["my.chooser.1.keys.weight","my.chooser.1.keys.bias"]
// CHECK-DAG: "name":"1.expert1","parameters":["my.chooser.1.experts.weight","my.chooser.1.experts.bias"]

// When decoding, a predictor takes the place of the scores, which still gate.
// DECODE-DAG: "name":"1","parameters":["my.chooser.1.weight","my.chooser.1.bias","mod.router.1.predictor.hidden.weight",
// DECODE-DAG: "name":"1.keys","parameters":["my.chooser.1.keys.weight","my.chooser.1.keys.bias","mod.router.1.keys.predictor.

// A router's matrix gets no adapter, but a weight that only has such a name does.
// RUN: mod-opt %t.renamed.onnx --mod-add-adapters=rank=1 | not grep mod.adapter.my.chooser
// RUN: sed 's/"w"/"mod.router.0.weight"/' %S/../Inputs/block.mlir > %t.mlir
// RUN: mod-opt %t.mlir --mod-add-adapters=rank=2 | grep mod.adapter.mod.router.0.weight.up
// RUN: not mod-opt %t.mlir --mod-convert=blocks=0 2>&1 | FileCheck %s --check-prefix=TAKEN
// TAKEN: cannot route block 0: the model has a weight 'mod.router.0.weight' already

// What the routed tokens also depend on is not the router's.
// RUN: mod-opt %s --mod-describe | FileCheck %s --check-prefix=WRITTEN
// WRITTEN: "name":"0","parameters":["probe","offset"]

!x = tensor<2x6x8xf32>
!few = tensor<2x?x8xf32, #nn.dims<2, K, 8>>
!rows = tensor<2x?xi64, #nn.dims<2, K>>
func.func @main(%x: !x) -> !x {
  %scale = nn.weight "scale" : tensor<8xf32>
  %probe = nn.weight "probe" : tensor<8x1xf32>
  %offset = nn.weight "offset" : tensor<1xf32>
  %factor = nn.weight "mod.router.factor" : tensor<1xf32>
  %normed = nn.norm rms %x scale %scale {epsilon = 1.0e-5 : f32} : (!x, tensor<8xf32>) -> !x
  %column = nn.matmul %normed, %probe : (!x, tensor<8x1xf32>) -> tensor<2x6x1xf32>
  %flat = nn.reshape %column : (tensor<2x6x1xf32>) -> tensor<2x6xf32>
  %scores = nn.map add %flat, %offset : (tensor<2x6xf32>, tensor<1xf32>) -> tensor<2x6xf32>
  %rows, %counts = mod.route topk %scores {block = 0, capacity = "0.5", keep_first = 0}
      : (tensor<2x6xf32>) -> (!rows, tensor<2xi64>)
  %few = mod.gather %normed[%rows] : (!x, !rows) -> !few
  %update = nn.map mul %few, %factor : (!few, tensor<1xf32>) -> !few
  %y = mod.scatter_add %update into %x[%rows] : (!few, !x, !rows) -> !x
  return %y : !x
}
