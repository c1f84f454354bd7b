// RUN: mod-opt %s --mod-report=format=json | FileCheck %s

// One term decides, though the padding is looked up in a mask of another length.
// CHECK: "causal": true
!x = tensor<1x?x1x8xf32, #nn.dims<1, S, 1, 8>>
!given = tensor<?xi1, #nn.dims<T>>
!positions = tensor<?xi64, #nn.dims<S>>
!queries = tensor<1x1x?x1xi64, #nn.dims<1, 1, S, 1>>
!padding = tensor<?xi1, #nn.dims<S>>
!mask = tensor<1x1x?x?xi1, #nn.dims<1, 1, S, S>>
func.func @main(%x: !x, %given: !given) -> !x {
  %keys = nn.iota : !positions
  %queries = nn.reshape %keys : (!positions) -> !queries
  %causal = nn.map le %keys, %queries : (!positions, !queries) -> !mask
  %padding = nn.take %given[%keys] axis 0 : (!given, !positions) -> !padding
  %mask = nn.map and %causal, %padding : (!mask, !padding) -> !mask
  %mixed = nn.attention %x, %x, %x masks %mask {scale = 1.0 : f32} : (!x, !x, !x, !mask) -> !x
  %y = nn.map add %x, %mixed : (!x, !x) -> !x
  return %y : !x
}
