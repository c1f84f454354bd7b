//===- KernelOps.td - Fused launches -----------------------*- tablegen -*-===//

#ifndef MOD_DIALECT_KERNEL_KERNELOPS_TD
#define MOD_DIALECT_KERNEL_KERNELOPS_TD

include "mlir/Interfaces/SideEffectInterfaces.td"
include "mod/Dialect/Mod/ModAttrs.td"
include "mod/Dialect/NN/NNAttrs.td"
include "mod/Dialect/NN/NNTypes.td"

def Kernel_Dialect : Dialect {
  let name = "kernel";
  let cppNamespace = "::mod::kernel";
  let summary = "Fused launches, for any target";
  let description = [{
    A kernel is one dominant op whose regions say, in scalar `arith` and `math`,
    how to get one element of each operand and what to do with one element of
    the result. Layout ops, gathers and masks are all just arithmetic on the
    offset of a load. An emitter chooses the loops, tiles and vectors.

    Scalars are `f32`, `i64` and `i1`; loads and stores convert. Buffers are
    flat. The model's function takes its outputs as arguments too, after its
    inputs; `kernel.tensor` keeps each one's tensor type.

    Kernels with *batches* of *rows* have a `limit` region, which gives the rows
    of a batch that are in use. That is how time follows a route's counts.

    This dialect is internal: its text may change from one release to the next.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::math::MathDialect", "::mod::ModDialect"];
}

class Kernel_Op<string mnemonic, list<Trait> traits = []>
    : Op<Kernel_Dialect, mnemonic, traits>;

def Kernel_Buffer
    : MemRefRankOf<[F32, F16, BF16, F64, I64, I32, I16, I8, UI8, I1], [1]>;
def Kernel_Scalar : AnyTypeOf<[F32, I64, I1]>;

//===----------------------------------------------------------------------===//
// Arguments of kernels
//===----------------------------------------------------------------------===//

def Kernel_OneDim : ConfinedAttr<NN_DimsAttr, [AttrConstraint<
    CPred<"::llvm::cast<::mod::nn::DimsAttr>($_self).getValue().size() == 1">,
    "with one element">]>;

def Kernel_SizeOp : Kernel_Op<"size", [Pure]> {
  let summary = "A size that the host computes from the inputs' shapes";
  let arguments = (ins Kernel_OneDim:$value);
  let results = (outs I64:$result);
  let assemblyFormat = "$value attr-dict";
}

def Kernel_AllocOp : Kernel_Op<"alloc"> {
  let summary = "A buffer of `size` elements in the workspace";
  let description = [{ `--kernel-plan-memory` gives it an `offset` in bytes. }];
  let arguments = (ins Kernel_OneDim:$size, OptionalAttr<Kernel_OneDim>:$offset);
  let results = (outs Res<Kernel_Buffer, "", [MemAlloc]>:$result);
  let assemblyFormat = "$size (`at` $offset^)? attr-dict `:` type($result)";
}

def Kernel_WeightOp : Kernel_Op<"weight", [Pure]> {
  let summary = "A weight, as it is";
  let arguments = (ins StrAttr:$name);
  let results = (outs Kernel_Buffer:$result);
  let assemblyFormat = "$name attr-dict `:` type($result)";
}

def Kernel_PackOp : Kernel_Op<"pack", [Pure]> {
  let summary = "A matrix within a weight, in panels for `kernel.matmul`";
  let description = [{
    Element (k, n) of the matrix is `weight[offset + k * strides[0] + n *
    strides[1]]`. The result is indexed `[n / panel[1]][k][n % panel[1]]`, with
    zeros that round `shape` up to multiples of `panel`. It is folded into the
    library's weights file.
  }];
  let arguments = (ins StrAttr:$name, NN_Int:$offset, DenseI64ArrayAttr:$shape,
                       DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$panel);
  let results = (outs Kernel_Buffer:$result);
  let assemblyFormat = "$name attr-dict `:` type($result)";
}

def Kernel_StatusOp : Kernel_Op<"status", [Pure]> {
  let summary = "One word, 0 at the start of a run, that kernels report to";
  let results = (outs MemRefRankOf<[I64], [1]>:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

//===----------------------------------------------------------------------===//
// Inside regions
//===----------------------------------------------------------------------===//

def Kernel_YieldOp : Kernel_Op<"yield", [Pure, Terminator]> {
  let summary = "Ends a region";
  let arguments = (ins Variadic<Kernel_Scalar>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def Kernel_LoadOp : Kernel_Op<"load"> {
  let summary = "One element, or 0 without touching memory if `guard` is false";
  let arguments = (ins Arg<Kernel_Buffer, "", [MemRead]>:$buffer, I64:$offset,
                       Optional<I1>:$guard);
  let results = (outs Kernel_Scalar:$result);
  let assemblyFormat = [{
    $buffer `[` $offset `]` (`if` $guard^)? attr-dict `:` type($buffer) `->` type($result)
  }];
}

def Kernel_StoreOp : Kernel_Op<"store"> {
  let summary = "Writes one element";
  let arguments = (ins Kernel_Scalar:$value,
                       Arg<Kernel_Buffer, "", [MemWrite]>:$buffer, I64:$offset);
  let assemblyFormat = [{
    $value `,` $buffer `[` $offset `]` attr-dict `:` type($value) `->` type($buffer)
  }];
}

def Kernel_ReportOp : Kernel_Op<"report"> {
  let summary = "Raises the status to `code` atomically, if that is higher";
  let description = [{
    A code is 0 for no fault. Otherwise its top 16 bits are one more than a
    position in the model's `kernel.checks`, and the rest are the bad index.
  }];
  let arguments = (ins Arg<Kernel_Buffer, "", [MemWrite]>:$status, I64:$code);
  let assemblyFormat = "$code `to` $status attr-dict `:` type($status)";
}

def Kernel_ReduceOp : Kernel_Op<"reduce", [RecursiveMemoryEffects]> {
  let summary = "Combines `body(i)` for all i below `extent`, in any fixed order";
  let arguments = (ins NN_Reduction:$kind, I64:$extent);
  let results = (outs Kernel_Scalar:$result);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "$kind $extent attr-dict `:` type($result) $body";
}

def Kernel_SweepOp : Kernel_Op<"sweep", [RecursiveMemoryEffects]> {
  let summary = "Runs `body(i)` for all i below `extent`, in any order";
  let arguments = (ins I64:$extent);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "$extent attr-dict-with-keyword $body";
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

def Kernel_RowsOp : Kernel_Op<"rows"> {
  let summary = "Maps, norms and other reductions, a row at a time";
  let description = [{
    Runs `body(batch, row)` for each row below `limit(batch)`. Only this kernel's
    body holds `kernel.reduce` and `kernel.sweep`. `copy` marks one that only
    copies a buffer ahead of a scatter.
  }];
  let arguments = (ins I64:$batches, I64:$rows, UnitAttr:$copy);
  let regions = (region SizedRegion<1>:$limit, SizedRegion<1>:$body);
  let assemblyFormat = [{
    `[` $batches `,` $rows `]` attr-dict-with-keyword `limit` $limit `body` $body
  }];
}

def Kernel_MatMulOp : Kernel_Op<"matmul"> {
  let summary = "Matrix products, with an epilogue";
  let description = [{
    Runs `epilogue(batch, row, column, sum)` for each row below `limit(batch)`,
    with the sum over k of `lhs(batch, row, k) * rhs(batch, k, column)`.

    With a `packed` operand, `rhs` is empty and all batches share that matrix,
    so a tile may take its rows from several of them.
  }];
  let arguments = (ins I64:$batches, I64:$rows, I64:$columns, I64:$depth,
                       Optional<Kernel_Buffer>:$packed);
  let regions = (region SizedRegion<1>:$limit, SizedRegion<1>:$lhs,
                        MaxSizedRegion<1>:$rhs, SizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    `[` $batches `,` $rows `,` $columns `,` $depth `]`
    (`packed` $packed^ `:` type($packed))? attr-dict-with-keyword
    `limit` $limit `lhs` $lhs (`rhs` $rhs^)? `epilogue` $epilogue
  }];
}

def Kernel_AttentionOp : Kernel_Op<"attention"> {
  let summary = "Flash attention, with an epilogue";
  let description = [{
    As `nn.attention`, on the queries and keys below the two values of
    `limit(batch)`. Elements come from `query(batch, position, head, i)`, and
    `key` and `value` of `(batch, position, group, i)`. They go to
    `epilogue(batch, position, head, i, result)`.

    `tile(batch, query tile, key tile)` says whether all of a 64 x 64 tile is
    hidden (0), visible with no addend (1), or needs `mask(batch, head, query,
    key)` (2), which is an addend, and -inf for a hidden key.
  }];
  let arguments = (ins I64:$batches, I64:$queries, I64:$keys, NN_Int:$heads,
                       NN_Int:$groups, NN_Int:$key_width, NN_Int:$value_width,
                       F32Attr:$scale, OptionalAttr<F32Attr>:$softcap);
  let regions = (region SizedRegion<1>:$limit, SizedRegion<1>:$query,
                        SizedRegion<1>:$key, SizedRegion<1>:$value,
                        SizedRegion<1>:$tile, SizedRegion<1>:$mask,
                        SizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    `[` $batches `,` $queries `,` $keys `]` attr-dict-with-keyword `limit` $limit
    `query` $query `key` $key `value` $value `tile` $tile `mask` $mask
    `epilogue` $epilogue
  }];
}

def Kernel_SelectOp : Kernel_Op<"select"> {
  let summary = "`mod.route`";
  let description = [{
    `token(batch, position)` gives a score and whether the token is real. A
    sequence has `slots` rows; those past its count are set to 0.
  }];
  let arguments = (ins Mod_Selection:$select, I64:$batches, I64:$tokens,
                       I64:$slots, Kernel_Buffer:$rows, Kernel_Buffer:$counts,
                       NN_Int:$numerator, NN_Int:$denominator, NN_Int:$keep_first);
  let regions = (region SizedRegion<1>:$token);
  let assemblyFormat = [{
    $select `[` $batches `,` $tokens `,` $slots `]` `into` $rows `,` $counts `:`
    type($rows) `,` type($counts) attr-dict-with-keyword `token` $token
  }];
}

#endif // MOD_DIALECT_KERNEL_KERNELOPS_TD
