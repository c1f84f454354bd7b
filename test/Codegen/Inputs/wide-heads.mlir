!heads = tensor<1x8x2x272xf32>
func.func @main(%x: !heads) -> !heads {
  %y = nn.attention %x, %x, %x {scale = 0.25 : f32} : (!heads, !heads, !heads) -> !heads
  return %y : !heads
}
