//===- KernelOps.td - Fused launches -----------------------*- tablegen -*-===//

#ifndef MOD_DIALECT_KERNEL_KERNELOPS_TD
#define MOD_DIALECT_KERNEL_KERNELOPS_TD

include "mlir/Interfaces/SideEffectInterfaces.td"
include "mod/Dialect/Kernel/KernelAttrs.td"
include "mod/Dialect/Mod/ModAttrs.td"
include "mod/Dialect/NN/NNAttrs.td"
include "mod/Dialect/NN/NNTypes.td"

class Kernel_Op<string mnemonic, list<Trait> traits = []>
    : Op<Kernel_Dialect, mnemonic, traits>;

def Kernel_Buffer
    : MemRefRankOf<[F32, F16, BF16, F64, I64, I32, I16, I8, UI8, I1], [1]>;
def Kernel_Integers : MemRefRankOf<[I64], [1]>;
def Kernel_Counters : MemRefRankOf<[I32], [1]>;
def Kernel_Scalar : AnyTypeOf<[F32, F64, I64, I1]>;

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
  let description = [{
    Only products read a `factor`, so `--kernel-assign-formats` may store it in
    their type. A `zeroed` buffer holds zeros whenever no kernel is running.
    `--kernel-plan-memory` gives it an `offset` in bytes.
  }];
  let arguments = (ins Kernel_OneDim:$size, OptionalAttr<Kernel_OneDim>:$offset,
                       UnitAttr:$factor, UnitAttr:$zeroed);
  let results = (outs Res<Kernel_Buffer, "", [MemAlloc]>:$result);
  let assemblyFormat = [{
    (`factor` $factor^)? (`zeroed` $zeroed^)? $size (`at` $offset^)? attr-dict
    `:` type($result)
  }];
}

def Kernel_WeightOp : Kernel_Op<"weight", [Pure]> {
  let summary = "A weight, as it is";
  let arguments = (ins Kernel_DataAttr:$data);
  let results = (outs Kernel_Buffer:$result);
  let assemblyFormat = "$data attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Kernel_PackOp : Kernel_Op<"pack", [Pure]> {
  let summary = "Matrices within weights, in panels for `kernel.matmul`";
  let description = [{
    The `matrices` lie side by side. If they are `paired`, their columns take
    turns instead, and if `stacked`, each has panels of its own.
    `--kernel-assign-formats` gives it a `format`, which for a `router` is as
    exact as the target's products allow. It is folded into the library's
    weights file.

    - (C1) A matrix's `shape` and `strides` have two elements, and stay within
      its `data`.
    - (C2) That holds floats, or the codes that its `quantization` describes.
    - (C3) The result has i8 elements if `format` has `bits`, and else floats.
    - (C4) All have one depth, and if `paired` or `stacked`, one shape.
  }];
  let arguments = (ins Kernel_MatricesAttr:$matrices, UnitAttr:$paired,
                       UnitAttr:$stacked, UnitAttr:$router,
                       OptionalAttr<Kernel_FormatAttr>:$format);
  let results = (outs Kernel_Buffer:$result);
  let assemblyFormat = [{
    (`router` $router^)? (`paired` $paired^)? (`stacked` $stacked^)? $matrices
    (`as` $format^)? attr-dict `:` type($result)
  }];
  let extraClassDeclaration = [{
    /// Of the whole, or of each in a stack.
    int64_t getDepth() { return getMatrices()[0].getShape()[0]; }
    int64_t getColumns();
  }];
  let hasVerifier = 1;
}

def Kernel_StatusOp : Kernel_Op<"status", [Pure]> {
  let summary = "One word, 0 at the start of a run, that kernels report to";
  let results = (outs Kernel_Integers:$result);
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
  let hasVerifier = 1;
}

def Kernel_StoreOp : Kernel_Op<"store"> {
  let summary = "Writes one element";
  let arguments = (ins Kernel_Scalar:$value,
                       Arg<Kernel_Buffer, "", [MemWrite]>:$buffer, I64:$offset);
  let assemblyFormat = [{
    $value `,` $buffer `[` $offset `]` attr-dict `:` type($value) `->` type($buffer)
  }];
  let hasVerifier = 1;
}

def Kernel_ReportOp : Kernel_Op<"report"> {
  let summary = "Raises the status to `code` atomically, if that is higher";
  let description = [{
    A code is 0 for no fault. Otherwise its top 16 bits are one more than a
    position in the module's `kernel.checks`, and the rest are the bad index.
  }];
  let arguments = (ins Arg<Kernel_Integers, "", [MemWrite]>:$status, I64:$code);
  let assemblyFormat = "$code `to` $status attr-dict `:` type($status)";
}

def Kernel_ReduceOp : Kernel_Op<"reduce", [RecursiveMemoryEffects]> {
  let summary = "Combines `body(i)` for all i below `extent`, in any fixed order";
  let arguments = (ins NN_Reduction:$kind, I64:$extent);
  let results = (outs Kernel_Scalar:$result);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "$kind $extent attr-dict `:` type($result) $body";
  let hasRegionVerifier = 1;
}

class Kernel_LoopBase<string mnemonic> : Kernel_Op<mnemonic,
    [RecursiveMemoryEffects, ParentOneOf<["RowsOp", "LoopOp"]>]> {
  let arguments = (ins I64:$extent);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "$extent attr-dict-with-keyword $body";
  let hasRegionVerifier = 1;
}

def Kernel_SweepOp : Kernel_LoopBase<"sweep"> {
  let summary = "Runs `body(i)` for all i below `extent`, in any order";
}

def Kernel_LoopOp : Kernel_LoopBase<"loop"> {
  let summary = "Runs `body(i)` for all i below `extent`, in order";
  let description = [{
    Step j of a sweep inside sees what step j stored in earlier rounds.
  }];
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

def Kernel_KernelOpInterface : OpInterface<"KernelOpInterface"> {
  let cppNamespace = "::mod::kernel";
  let description = [{ An op that becomes one launch. }];
  let methods = [InterfaceMethod<
      "The regions whose elements go to its products. Some may be empty.",
      "::llvm::SmallVector<::mlir::Region *>", "getFactors", (ins), "",
      "return {};">];
}

class Kernel_KernelOp<string mnemonic, list<string> factors = [],
                      list<Trait> traits = []>
    : Kernel_Op<mnemonic, [Kernel_KernelOpInterface,
                           ParentOneOf<["::mlir::func::FuncOp", "JoinOp"]>] # traits> {
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    ::llvm::SmallVector<::mlir::Region *> getFactors() {
      return {}] # !interleave(!foreach(name, factors, "&get" # name # "()"), ", ") # [{};
    }
  }];
}

def Kernel_RowsOp : Kernel_KernelOp<"rows"> {
  let summary = "Maps, norms and other reductions, a row at a time";
  let description = [{
    Runs `body(batch, row)` for each row below `limit(batch)`. Only this kernel's
    body holds `kernel.reduce`, `kernel.sweep` and `kernel.loop`. A reduction
    inside a sweep has the same extent at every step. `copy` marks a kernel that
    only copies a buffer ahead of a scatter, and `brief` one whose batches are
    each little enough work for one block of a GPU.
  }];
  let arguments = (ins I64:$batches, I64:$rows, UnitAttr:$copy, UnitAttr:$brief);
  let regions = (region SizedRegion<1>:$limit, SizedRegion<1>:$body);
  let assemblyFormat = [{
    `batches` $batches `rows` $rows attr-dict-with-keyword `limit` $limit `body` $body
  }];
}

def Kernel_MatMulOp : Kernel_KernelOp<"matmul", ["Lhs", "Rhs"]> {
  let summary = "Matrix products, with an epilogue";
  let description = [{
    Runs `epilogue(batch, row, column, sum)` for each row below `limit(batch)`,
    with the sum over k of `lhs(batch, row, k) * rhs(batch, k, column)`.

    If `shared`, all batches have the same `rhs`, so a tile may take its rows
    from several of them. A `packed` operand is such a matrix, in `format`, and
    leaves the region empty. `transposed` says that `rhs` lies in memory with k innermost.
    A `narrow` product has one row per sequence, so reading `packed` is its cost.
    `used_percent` of the rows are expected to be in use, which only guides tiling.
    If `stacked`, that holds a matrix for each batch instead.

    An epilogue may take two sums. Then `column` counts pairs of columns, and
    they are those of `2 * column` and the next.
  }];
  let arguments = (ins I64:$batches, I64:$rows, I64:$columns, I64:$depth,
                       Optional<Kernel_Buffer>:$packed, UnitAttr:$shared,
                       UnitAttr:$transposed, UnitAttr:$narrow,
                       OptionalAttr<Kernel_FormatAttr>:$format,
                       DefaultValuedAttr<NN_Int, "100">:$used_percent,
                       UnitAttr:$stacked);
  let regions = (region SizedRegion<1>:$limit, SizedRegion<1>:$lhs,
                        MaxSizedRegion<1>:$rhs, SizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    `batches` $batches `rows` $rows `columns` $columns `depth` $depth
    (`packed` $packed^ `:` type($packed))? (`as` $format^)? attr-dict-with-keyword
    `limit` $limit `lhs` $lhs (`rhs` $rhs^)? `epilogue` $epilogue
  }];
}

def Kernel_OuterOp : Kernel_KernelOp<"outer", ["Lhs", "Rhs"]> {
  let summary = "A sum of outer products of rows, as a weight's gradient is";
  let description = [{
    Runs `epilogue(i, j, sum)` for all i below `height` and j below `columns`,
    with the sum of `lhs(batch, row, i) * rhs(batch, row, j)` over every batch,
    and each of its rows below `limit(batch)`.
  }];
  let arguments = (ins I64:$batches, I64:$rows, I64:$height, I64:$columns);
  let regions = (region SizedRegion<1>:$limit, SizedRegion<1>:$lhs,
                        SizedRegion<1>:$rhs, SizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    `batches` $batches `rows` $rows `height` $height `columns` $columns
    attr-dict-with-keyword `limit` $limit `lhs` $lhs `rhs` $rhs `epilogue` $epilogue
  }];
}

class Kernel_AttentionBase<string mnemonic, list<string> factors, dag own,
                           string syntax>
    : Kernel_KernelOp<mnemonic, ["Query", "Key", "Value"] # factors> {
  let arguments = (ins I64:$batches, I64:$queries, I64:$keys, NN_Int:$heads,
                       NN_Int:$groups, NN_Int:$key_width, NN_Int:$value_width,
                       F32Attr:$scale, OptionalAttr<F32Attr>:$softcap,
                       OptionalAttr<NN_Bounds>:$clamp);
  let regions = !con((region SizedRegion<1>:$limit, SizedRegion<1>:$query,
                             SizedRegion<1>:$key, SizedRegion<1>:$value,
                             SizedRegion<1>:$tile, SizedRegion<1>:$mask,
                             MaxSizedRegion<1>:$dropout), own);
  let assemblyFormat = [{
    `batches` $batches `queries` $queries `keys` $keys attr-dict-with-keyword
    `limit` $limit `query` $query `key` $key `value` $value `tile` $tile `mask` $mask
    (`dropout` $dropout^)?
  }] # syntax;
}

def Kernel_AttentionOp : Kernel_AttentionBase<"attention", [],
    (region SizedRegion<1>:$epilogue, MaxSizedRegion<1>:$statistics),
    "`epilogue` $epilogue (`statistics` $statistics^)?"> {
  let summary = "Flash attention, with an epilogue";
  let description = [{
    As `nn.attention`, on the queries and keys below the two values of
    `limit(batch)`. Elements come from `query(batch, position, head, i)`, and
    `key` and `value` of `(batch, position, group, i)`. They go to
    `epilogue(batch, position, head, i, result)`.

    `tile(batch, query tile, key tile)` says whether all of a 64 x 64 tile is
    hidden (0), visible as it is (1), or needs `mask(batch, head, query, key)`
    (2). That gives an addend of 0 or -inf. Or it gives any addend, a shift to
    subtract from the sum, and whether the product counts in it. Or the tile is
    causal (3), and `mask` may be left out: with the last key beside the last
    query, later keys are hidden from a query, and the others visible.

    As `nn.attention_forward`, it has `statistics(batch, position, head,
    log_sum)` too, and may have factors from `dropout(batch, head, query, key)`.
  }];
}

def Kernel_AttentionBackwardOp : Kernel_AttentionBase<"attention_backward",
    ["Gradient"],
    (region SizedRegion<1>:$gradient, SizedRegion<1>:$statistics,
            SizedRegion<1>:$query_epilogue, SizedRegion<1>:$key_epilogue,
            SizedRegion<1>:$value_epilogue),
    [{`gradient` $gradient `statistics` $statistics
      `query_epilogue` $query_epilogue `key_epilogue` $key_epilogue
      `value_epilogue` $value_epilogue}]> {
  let summary = "`nn.attention_backward`, which recomputes the weights by tiles";
  let description = [{
    It shares its first regions with `kernel.attention`. `gradient` is indexed
    as `query` is, and `statistics(batch, position, head)` gives a query's
    log_sum and delta. With s the capped and masked scores, f the factors and
    p = exp(s - log_sum), the gradient of s is `p * (f * gradient . value -
    delta)`. Each epilogue takes an index into its operand, and that element's
    gradient.
  }];
}

def Kernel_AttentionStepOp : Kernel_KernelOp<"attention_step"> {
  let summary = "Attention of one query to a cache";
  let description = [{
    `limit(batch)` gives how many keys a sequence has, up to `keys`, and which
    of them is new. With none, it does nothing. Otherwise `append_key` and
    `append_value` of `(batch, group, i)`, if present, first store the new one.

    Elements come from `query(batch, head, i)`, and `key` and `value` of
    `(batch, position, group, i)`. `score(batch, head, position, product)` scales
    and masks a product, and `sink(batch, head)` is one more score, which has no
    value. Results go to `epilogue(batch, head, i, result)`.

    Spans of keys are attended to apart, into `partials`. Whoever ends the last
    of a sequence's, as `counters` tell, combines them in order. See `StepLayout`.
  }];
  let arguments = (ins I64:$batches, I64:$keys, MemRefRankOf<[F32], [1]>:$partials,
                       Kernel_Counters:$counters, NN_Int:$heads, NN_Int:$groups,
                       NN_Int:$key_width, NN_Int:$value_width);
  let regions = (region SizedRegion<1>:$limit, MaxSizedRegion<1>:$append_key,
                        MaxSizedRegion<1>:$append_value, SizedRegion<1>:$query,
                        SizedRegion<1>:$key, SizedRegion<1>:$value,
                        SizedRegion<1>:$score, MaxSizedRegion<1>:$sink,
                        SizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    `batches` $batches `keys` $keys `through` $partials `,` $counters `:`
    type($partials) `,` type($counters) attr-dict-with-keyword `limit` $limit
    (`append_key` $append_key^)? (`append_value` $append_value^)? `query` $query
    `key` $key `value` $value `score` $score (`sink` $sink^)? `epilogue` $epilogue
  }];
}

def Kernel_SelectOp : Kernel_KernelOp<"select"> {
  let summary = "`mod.route`";
  let description = [{
    `token(batch, position)` gives a score and whether the token is real. A
    sequence has `slots` rows; those past its count are set to 0.
    `earlier(batch)`, if present, gives the real tokens in a cache, and
    `capacity(batch)` a second capacity, in millionths.
  }];
  let arguments = (ins Mod_Selection:$select, I64:$batches, I64:$tokens,
                       I64:$slots, Kernel_Integers:$rows, Kernel_Integers:$counts,
                       NN_Int:$numerator, NN_Int:$denominator, NN_Int:$keep_first,
                       DefaultValuedAttr<NN_Int, "0">:$keep_last);
  let regions = (region SizedRegion<1>:$token, MaxSizedRegion<1>:$earlier,
                        MaxSizedRegion<1>:$capacity);
  let assemblyFormat = [{
    $select `batches` $batches `tokens` $tokens `slots` $slots `into` $rows `,`
    $counts `:` type($rows) `,` type($counts) attr-dict-with-keyword `token` $token
    (`earlier` $earlier^)? (`capacity` $capacity^)?
  }];
}

//===----------------------------------------------------------------------===//
// Kernels that only a GPU has
//===----------------------------------------------------------------------===//

def Kernel_JoinOp : Kernel_KernelOp<"join", [], [NoTerminator, SingleBlock]> {
  let summary = "Several `kernel.rows` and `kernel.select` in one launch";
  let description = [{
    Each region is a chain of kernels with the same batches, and the chains run
    side by side. A batch of a kernel waits only for that batch of the one
    before. So the block that ends a batch of the first kernel runs the others
    on it. A chain of several has one of `counters`, with an element for each batch.
  }];
  let arguments = (ins Variadic<Kernel_Counters>:$counters);
  let regions = (region VariadicRegion<SizedRegion<1>>:$chains);
  let assemblyFormat = [{
    (`through` $counters^ `:` type($counters))? attr-dict-with-keyword $chains
  }];
}

def Kernel_ExpandOp : Kernel_KernelOp<"expand"> {
  let summary = "Turns packed codes into packed floats";
  let description = [{
    Both hold so many `matrices` of `depth` x `columns`, one after another.
  }];
  let arguments = (ins MemRefRankOf<[I8], [1]>:$codes, Kernel_FormatAttr:$code_format,
                       Kernel_Buffer:$floats, Kernel_FormatAttr:$float_format,
                       NN_Int:$matrices, NN_Int:$depth, NN_Int:$columns);
  let assemblyFormat = [{
    $codes `:` type($codes) `as` $code_format `into` $floats `:` type($floats)
    `as` $float_format attr-dict
  }];
  let hasRegionVerifier = 0;
}

def Kernel_SampleOp : Kernel_KernelOp<"sample"> {
  let summary = "Chooses a token from each row of logits";
  let description = [{
    Each of `batches` has `vocabulary` logits, and a row of `draws`, as the
    runtime's `Draw` lays it out. Penalties change the logits in place. The token
    is the one that the host would choose, or -1 if a logit is NaN, or -2 if all are -inf.
  }];
  let arguments = (ins I64:$batches, MemRefRankOf<[F32, F16, BF16], [1]>:$logits,
                       MemRefRankOf<[F64], [1]>:$draws, Kernel_Integers:$tokens,
                       ConfinedAttr<NN_Int, [IntMinValue<1>, IntMaxValue<16777216>]>:$vocabulary);
  let assemblyFormat = [{
    `batches` $batches `from` $logits `,` $draws `into` $tokens attr-dict `:`
    type($logits) `,` type($draws) `,` type($tokens)
  }];
  let hasRegionVerifier = 0;
}

#endif // MOD_DIALECT_KERNEL_KERNELOPS_TD
