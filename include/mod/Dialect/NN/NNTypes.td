//===- NNTypes.td - Constraints on tensors -----------------*- tablegen -*-===//

#ifndef MOD_DIALECT_NN_NNTYPES_TD
#define MOD_DIALECT_NN_NNTYPES_TD

include "mlir/IR/OpBase.td"

class NN_TensorOf<list<Type> elements, string summary> : Type<
    And<[RankedTensorOf<elements>.predicate,
         CPred<"::mod::nn::hasNamedDims($_self)">]>,
    summary # " whose dynamic dimensions are named",
    "::mlir::RankedTensorType">;

def NN_Tensor
    : NN_TensorOf<[F32, F16, BF16, F64, I64, I32, I16, I8, UI8, I1], "tensor">;
def NN_Floats : NN_TensorOf<[F32, F16, BF16, F64], "float tensor">;
def NN_Indices : NN_TensorOf<[I64, I32], "i32 or i64 tensor">;
def NN_I64s : NN_TensorOf<[I64], "i64 tensor">;
def NN_F32s : NN_TensorOf<[F32], "f32 tensor">;
def NN_Bools : NN_TensorOf<[I1], "i1 tensor">;

// A lower and an upper bound.
def NN_Bounds : ConfinedAttr<DenseF32ArrayAttr, [DenseArrayCount<2>]>;
def NN_Int : TypedSignlessIntegerAttrBase<I64, "int64_t", "integer"> {
  let convertFromStorage = "$_self.getInt()";
}

#endif // MOD_DIALECT_NN_NNTYPES_TD
