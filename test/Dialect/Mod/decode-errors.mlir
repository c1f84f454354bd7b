// RUN: mod-opt %s --split-input-file --mod-decode --verify-diagnostics

!x = tensor<1x3x1x4xf32>
// expected-error @below {{export the model with a dynamic sequence length}}
module {
  func.func @main(%x: !x) -> !x {
    %a = nn.attention %x, %x, %x {scale = 1.0 : f32} : (!x, !x, !x) -> !x
    return %a : !x
  }
}

// -----

!x = tensor<?x?x1x4xf32, #nn.dims<B, S, 1, 4>>
// expected-error @below {{the model has no self-attention to cache}}
module {
  func.func @main(%x: !x) -> !x {
    return %x : !x
  }
}

// -----

!x = tensor<?x?x1x4xf32, #nn.dims<B, S, 1, 4>>
// expected-error @below {{cannot decode node 'encoder': it lets a token see later ones, so the model is not causal}}
module {
  func.func @main(%x: !x) -> !x {
    %a = nn.attention %x, %x, %x {scale = 1.0 : f32} : (!x, !x, !x) -> !x loc("encoder")
    return %a : !x
  }
}

// -----

!x = tensor<?x?x1x4xf32, #nn.dims<B, S, 1, 4>>
!positions = tensor<?xi64, #nn.dims<S>>
!queries = tensor<1x1x?x1xi64, #nn.dims<1, 1, S, 1>>
!causal = tensor<1x1x?x?xi1, #nn.dims<1, 1, S, S>>
// expected-error @below {{it combines tokens, which only attention may do}}
module {
  func.func @main(%x: !x) -> !x {
    %keys = nn.iota : !positions
    %queries = nn.reshape %keys : (!positions) -> !queries
    %causal = nn.map le %keys, %queries : (!positions, !queries) -> !causal
    %a = nn.attention %x, %x, %x masks %causal {scale = 1.0 : f32} : (!x, !x, !x, !causal) -> !x
    %y = nn.softmax %a axis 1 : (!x) -> !x
    return %y : !x
  }
}

// -----

!x = tensor<?x?x1x4xf32, #nn.dims<B, S, 1, 4>>
!positions = tensor<?xi64, #nn.dims<S>>
!queries = tensor<1x1x?x1xi64, #nn.dims<1, 1, S, 1>>
!causal = tensor<1x1x?x?xi1, #nn.dims<1, 1, S, S>>
!y = tensor<?x?x1x4xf32, #nn.dims<S, B, 1, 4>>
// expected-error @below {{output 'output_0' is not batch x sequence x ...}}
module {
  func.func @main(%x: !x) -> !y {
    %keys = nn.iota : !positions
    %queries = nn.reshape %keys : (!positions) -> !queries
    %causal = nn.map le %keys, %queries : (!positions, !queries) -> !causal
    %a = nn.attention %x, %x, %x masks %causal {scale = 1.0 : f32} : (!x, !x, !x, !causal) -> !x
    %y = nn.transpose %a [1, 0, 2, 3] : (!x) -> !y
    return %y : !y
  }
}

// -----

!x = tensor<?x?x1x4xf32, #nn.dims<B, S, 1, 4>>
!mask = tensor<?x1x?x?xi1, #nn.dims<B, 1, S, S>>
// expected-error @below {{its mask is not a function of position}}
module {
  func.func @main(%x: !x, %mask: !mask) -> !x {
    %a = nn.attention %x, %x, %x masks %mask {scale = 1.0 : f32} : (!x, !x, !x, !mask) -> !x
    return %a : !x
  }
}

// -----

!x = tensor<?x?x1x4xf32, #nn.dims<B, S, 1, 4>>
!positions = tensor<?xi64, #nn.dims<S>>
!queries = tensor<1x1x?x1xi64, #nn.dims<1, 1, S, 1>>
!causal = tensor<1x1x?x?xi1, #nn.dims<1, 1, S, S>>
// expected-error @below {{it treats all sequences' positions alike}}
module {
  func.func @main(%x: !x) -> (!x, !positions) {
    %keys = nn.iota : !positions
    %queries = nn.reshape %keys : (!positions) -> !queries
    %causal = nn.map le %keys, %queries : (!positions, !queries) -> !causal
    %a = nn.attention %x, %x, %x masks %causal {scale = 1.0 : f32} : (!x, !x, !x, !causal) -> !x
    return %a, %keys : !x, !positions
  }
}

// -----

!x = tensor<?x?x1x4xf32, #nn.dims<B, S, 1, 4>>
!other = tensor<?x?x1x4xf32, #nn.dims<B, T, 1, 4>>
// expected-error @below {{the model has only cross-attention}}
module {
  func.func @main(%other: !other, %x: !x) -> !x {
    %a = nn.attention %x, %other, %other {scale = 1.0 : f32} : (!x, !other, !other) -> !x
    return %a : !x
  }
}
