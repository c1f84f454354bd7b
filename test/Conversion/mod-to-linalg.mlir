// RUN: mod-opt %s --convert-mod-to-linalg | FileCheck %s --implicit-check-not=mod.
// RUN: lit %root/examples/lit --filter=routed-mlp --param scratch=%t

!tokens = tensor<?x?x8xf16>
!scalars = tensor<?x?xf32>
!rows = tensor<?x?xi64>

// A ragged batch has as many slots as its greatest count.
// CHECK-LABEL: @slots_follow_the_counts(
// CHECK:      %[[GREATEST:.+]] = linalg.generic {{.*}} ins(%[[COUNTS:.+]] : tensor<?xi64>) outs(%{{.+}} : tensor<i64>)
// CHECK:        arith.maxsi
// CHECK:      %[[COUNT:.+]] = tensor.extract %[[GREATEST]][]
// CHECK:      %[[SLOTS:.+]] = arith.index_cast %[[COUNT]]
// CHECK:      %[[EMPTY:.+]] = tensor.empty(%{{.+}}, %[[SLOTS]]) : tensor<?x?xi64>
// CHECK:      %[[UNUSED:.+]] = linalg.fill ins(%c-1_i64{{.*}} : i64) outs(%[[EMPTY]]
// CHECK:      %[[ROWS:.+]] = linalg.generic {{.*}} outs(%[[UNUSED]]
// CHECK:      return %[[ROWS]], %[[COUNTS]]
func.func @slots_follow_the_counts(%scores: !scalars) -> (!rows, tensor<?xi64>) {
  %rows, %counts = mod.route threshold %scores : (!scalars) -> (!rows, tensor<?xi64>)
  return %rows, %counts : !rows, tensor<?xi64>
}

// CHECK-LABEL: @plain_topk_reads_no_count(
// CHECK-NOT:  tensor.extract
// CHECK:      return
func.func @plain_topk_reads_no_count(%scores: !scalars) -> !rows {
  %rows, %counts = mod.route topk %scores {capacity = "1/8"} : (!scalars) -> (!rows, tensor<?xi64>)
  return %rows : !rows
}

// CHECK-LABEL: @sizes_stay_as_declared(
// CHECK:      %[[ROWS:.+]] = linalg.generic {{.*}} outs(%{{.+}} : tensor<2x3xi64>)
// CHECK:      %[[CAST:.+]] = tensor.cast %[[ROWS]] : tensor<2x3xi64> to tensor<?x3xi64>
// CHECK:      return %[[CAST]]
func.func @sizes_stay_as_declared(%scores: tensor<2x8xf32>) -> tensor<?x3xi64> {
  %rows, %counts = mod.route topk %scores {capacity = "1/4"} : (tensor<2x8xf32>) -> (tensor<?x3xi64>, tensor<?xi64>)
  return %rows : tensor<?x3xi64>
}

// CHECK-LABEL: @gather_reads_only_rows_in_range(
// CHECK-SAME:   %[[X:[^:]+]]: {{[^,]+}}, %[[ROWS:[^:]+]]:
// CHECK:      linalg.generic {{.*}} ins(%[[ROWS]] :
// CHECK-NEXT: ^bb0(%[[ROW:[^:]+]]: i64
// CHECK:        %[[IS_USED:.+]] = arith.cmpi ult, %[[ROW]]
// CHECK:        scf.if %[[IS_USED]]
// CHECK:          tensor.extract %[[X]][
func.func @gather_reads_only_rows_in_range(%x: tensor<1x?xindex>, %rows: !rows) -> tensor<?x?xindex> {
  %taken = mod.gather %x[%rows] : (tensor<1x?xindex>, !rows) -> tensor<?x?xindex>
  return %taken : tensor<?x?xindex>
}

// Halves are rounded once, and a token that no slot holds keeps its bits.
// CHECK-LABEL: @scatter_in_a_loop(
// CHECK-SAME:   %[[U:[^:]+]]: {{[^,]+}}, %[[GATES:[^:]+]]:
// CHECK:      scf.for
// CHECK:      ^bb0(%[[OLD:[^:]+]]: f16, %{{.+}}: i64, %{{.+}}: f16)
// CHECK:        scf.if
// CHECK:          tensor.extract %[[U]][
// CHECK:          tensor.extract %[[GATES]][
// CHECK:          arith.mulf {{.*}} : f32
// CHECK:          arith.addf {{.*}} : f32
// CHECK-NEXT:     arith.truncf
// CHECK:        else
// CHECK-NEXT:     scf.yield %[[OLD]]
func.func @scatter_in_a_loop(%u: !tokens, %gates: !scalars, %x: !tokens, %rows: !rows, %n: index) -> !tokens {
  %y = scf.for %i = %n to %n step %n iter_args(%base = %x) -> !tokens {
    %sum = mod.scatter_add %u into %base[%rows] gated %gates : (!tokens, !tokens, !rows, !scalars) -> !tokens
    scf.yield %sum : !tokens
  }
  return %y : !tokens
}
