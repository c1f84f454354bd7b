// One causal, pre-norm block with padding, and a final norm.

!x = tensor<?x?x8xf32, #nn.dims<B, S, 8>>
!flat = tensor<?x8xf32, #nn.dims<B*S, 8>>
!heads = tensor<?x?x2x4xf32, #nn.dims<B, S, 2, 4>>
!padding = tensor<?x1x1x?xi1, #nn.dims<B, 1, 1, S>>
!causal = tensor<1x1x?x?xi1, #nn.dims<1, 1, S, S>>
!positions = tensor<?xi64, #nn.dims<S>>
!queries = tensor<1x1x?x1xi64, #nn.dims<1, 1, S, 1>>

func.func @main(%x: !x, %padding: !padding) -> !x {
  %w = nn.weight "w" : tensor<8x8xf32>
  %keys = nn.iota : !positions
  %queries = nn.reshape %keys : (!positions) -> !queries
  %causal = nn.map le %keys, %queries : (!positions, !queries) -> !causal

  %normed = nn.norm layer %x {epsilon = 1.0e-5 : f32} : (!x) -> !x
  %heads = nn.reshape %normed : (!x) -> !heads
  %mixed = nn.attention %heads, %heads, %heads masks %causal, %padding {scale = 0.5 : f32}
      : (!heads, !heads, !heads, !causal, !padding) -> !heads
  %rows = nn.reshape %mixed : (!heads) -> !flat
  %product = nn.matmul %rows, %w : (!flat, tensor<8x8xf32>) -> !flat
  %update = nn.reshape %product : (!flat) -> !x
  %y = nn.map add %x, %update : (!x, !x) -> !x

  %out = nn.norm rms %y {epsilon = 1.0e-5 : f32} : (!x) -> !x
  return %out : !x
}
