// RUN: mod-opt %s --split-input-file --verify-diagnostics --mod-drop-cache | FileCheck %s
// RUN: sed -n '1,/^}/p' %s | mod-opt --mod-convert="blocks=0" | FileCheck %s --check-prefix=ALL
// RUN: sed -n '1,/^}/p' %s | mod-opt --mod-convert="blocks=0 keys=routed" 2>&1 | FileCheck %s --check-prefix=ROUTED

!x = tensor<2x?x4xf32, #nn.dims<2, S, 4>>
!new = tensor<2x?x1x4xf32, #nn.dims<2, S, 1, 4>>
!past = tensor<2x?x1x4xf32, #nn.dims<2, P, 1, 4>>
!all = tensor<2x?x1x4xf32, #nn.dims<2, P + S, 1, 4>>
!mask = tensor<2x1x1x?xi1, #nn.dims<2, 1, 1, P + S>>
!keys = tensor<?xi64, #nn.dims<P + S>>
!queries = tensor<1x1x?x1xi64, #nn.dims<1, 1, S, 1>>
!causal = tensor<1x1x?x?xi1, #nn.dims<1, 1, S, P + S>>

// CHECK-LABEL: @cached(
// CHECK-SAME: %{{[^:]+}}: tensor<2x?x4xf32, #nn.dims<2, S, 4>>, %{{[^:]+}}: tensor<2x1x1x?xi1, #nn.dims<2, 1, 1, S>>)
// CHECK-SAME: -> tensor<2x?x4xf32, #nn.dims<2, S, 4>> attributes {nn.assume = #nn.dims<{{[^P,]*}}>}
// CHECK-NOT: nn.concat
// CHECK: %[[POSITIONS:.+]] = nn.iota
// CHECK: %[[QUERIES:.+]] = nn.reshape %[[POSITIONS]]
// CHECK: nn.map le %[[POSITIONS]], %[[QUERIES]]

// The first tokens are those of the sequence, not those of the step.
// ALL: nn.concat
// ALL: nn.reduce sum {{.*}} #nn.dims<2, P>>
// ALL: mod.route topk {{.*}} earlier

// ROUTED: warning: dropped the inputs and outputs of the cache
// ROUTED-NOT: nn.concat
// ROUTED-NOT: earlier
func.func @cached(%x: !x, %past: !past, %mask: !mask) -> (!x, !all) attributes {nn.assume = #nn.dims<64 - P - S>} {
  %new = nn.reshape %x : (!x) -> !new
  %all = nn.concat %past, %new axis 1 : (!past, !new) -> !all
  %keys = nn.iota : !keys
  %queries = nn.iota : tensor<?xi64, #nn.dims<S>>
  %column = nn.reshape %queries : (tensor<?xi64, #nn.dims<S>>) -> !queries
  %start = nn.constant sizes<P> : tensor<i64>
  %positions = nn.map add %column, %start : (!queries, tensor<i64>) -> !queries
  %causal = nn.map le %keys, %positions : (!keys, !queries) -> !causal
  %mixed = nn.attention %new, %all, %all masks %causal, %mask {scale = 1.0 : f32} : (!new, !all, !all, !causal, !mask) -> !new
  %update = nn.reshape %mixed : (!new) -> !x
  %y = nn.map add %x, %update : (!x, !x) -> !x
  return %y, %all : !x, !all
}

// -----

!new = tensor<1x?x1x4xf32, #nn.dims<1, S, 1, 4>>
!past = tensor<1x?x1x4xf32, #nn.dims<1, P, 1, 4>>
!all = tensor<1x?x1x4xf32, #nn.dims<1, P + S, 1, 4>>
!mask = tensor<1x1x1x?xi1, #nn.dims<1, 1, 1, total>>
!seen = tensor<1x1x1x?xi1, #nn.dims<1, 1, 1, P + S>>
// Nothing ties this mask's length to the keys', but that it is read at each.
// CHECK-LABEL: @looked_up(
// CHECK-SAME: tensor<1x1x1x?xi1, #nn.dims<1, 1, 1, S>>) ->
func.func @looked_up(%new: !new, %past: !past, %mask: !mask) -> !new {
  %all = nn.concat %past, %new axis 1 : (!past, !new) -> !all
  %keys = nn.iota : tensor<?xi64, #nn.dims<P + S>>
  %seen = nn.take %mask[%keys] axis 3 : (!mask, tensor<?xi64, #nn.dims<P + S>>) -> !seen
  %y = nn.attention %new, %all, %all masks %seen {scale = 1.0 : f32} : (!new, !all, !all, !seen) -> !new
  return %y : !new
}

// -----

// A merged decoder keeps its first graph, less what only the second reads.
// CHECK-LABEL: @merged(%{{[^:]+}}: tensor<2xf32>) ->
// CHECK-NOT: mod.condition
module {
  func.func @merged(%x: tensor<2xf32>, %past: tensor<2xf32>, %flag: tensor<1xi1>) -> tensor<2xf32> {
    return %x : tensor<2xf32>
  }
  module attributes {mod.condition = "input_2"} {
    func.func @second(%x: tensor<2xf32>, %past: tensor<2xf32>, %flag: tensor<1xi1>) -> tensor<2xf32> {
      return %past : tensor<2xf32>
    }
  }
}

// -----

// expected-error @+1 {{expected the condition 'flag' to be an input of one boolean}}
module {
  func.func @main() { return }
  module attributes {mod.condition = "flag"} {
    func.func @main() { return }
  }
}

// -----

// expected-error @+1 {{the two graphs of a merged decoder differ in their inputs or outputs}}
module {
  func.func @main(%flag: tensor<1xi1>) { return }
  module attributes {mod.condition = "input_0"} {
    func.func @main() { return }
  }
}

// -----

// expected-error @+1 {{expected the name of an input, got 1}}
module attributes {mod.condition = 1} {}

// -----

!new = tensor<2x?x1x4xf32, #nn.dims<2, S, 1, 4>>
!past = tensor<2x?x1x4xf32, #nn.dims<2, P, 1, 4>>
!all = tensor<2x?x1x4xf32, #nn.dims<2, P + S, 1, 4>>
// expected-error @+1 {{the model needs a cache that is not empty}}
module {
  func.func @main(%new: !new, %past: !past) -> !new attributes {nn.assume = #nn.dims<P - 1>} {
    %all = nn.concat %past, %new axis 1 : (!past, !new) -> !all
    %y = nn.attention %new, %all, %all {scale = 1.0 : f32} : (!new, !all, !all) -> !new
    return %y : !new
  }
}

// -----

!new = tensor<2x?x1x4xf32, #nn.dims<2, S, 1, 4>>
!past = tensor<2x?x1x4xf32, #nn.dims<2, 2 * P, 1, 4>>
!all = tensor<2x?x1x4xf32, #nn.dims<2, 2 * P + S, 1, 4>>
// expected-error @+1 {{cannot remove the cache 'input_1', since its length is not a symbol}}
module {
  func.func @main(%new: !new, %past: !past) -> !new {
    %all = nn.concat %past, %new axis 1 : (!past, !new) -> !all
    %y = nn.attention %new, %all, %all {scale = 1.0 : f32} : (!new, !all, !all) -> !new
    return %y : !new
  }
}
