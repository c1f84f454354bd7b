// RUN: mod-opt %s | mod-opt | FileCheck %s
// RUN: mod-opt %s --emit-bytecode | mod-opt | FileCheck %s

!tokens = tensor<?x?x8xf32>
!rows = tensor<?x?xi64>

// CHECK-LABEL: @defaults(
// CHECK: mod.route topk %{{.+}} {block = 0 : i64, capacity = "1/4", keep_first = 0 : i64} : (
// CHECK: mod.route threshold %{{.+}} {block = 0 : i64, capacity = "1", keep_first = 2 : i64} : (
func.func @defaults(%scores: tensor<2x8xf32>) {
  %a:2 = mod.route topk %scores {capacity = "1/4"} : (tensor<2x8xf32>) -> (tensor<2x2xi64>, tensor<2xi64>)
  %b:2 = mod.route threshold %scores {keep_first = 2} : (tensor<2x8xf32>) -> (!rows, tensor<?xi64>)
  return
}

// CHECK-LABEL: @rows_cross_calls_and_regions(
// CHECK: scf.if
// CHECK: mod.gather
// CHECK: math.tanh
// CHECK: mod.scatter_add
func.func @rows_cross_calls_and_regions(%x: !tokens, %rows: !rows, %runs: i1) -> !tokens {
  %y = scf.if %runs -> !tokens {
    %taken = mod.gather %x[%rows] : (!tokens, !rows) -> !tokens
    %updates = math.tanh %taken : !tokens
    %sum = mod.scatter_add %updates into %x[%rows] : (!tokens, !tokens, !rows) -> !tokens
    scf.yield %sum : !tokens
  } else {
    scf.yield %x : !tokens
  }
  return %y : !tokens
}
