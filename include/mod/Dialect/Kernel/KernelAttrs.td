//===- KernelAttrs.td - Targets, formats and launches ------*- tablegen -*-===//

#ifndef MOD_DIALECT_KERNEL_KERNELATTRS_TD
#define MOD_DIALECT_KERNEL_KERNELATTRS_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Kernel_Dialect : Dialect {
  let name = "kernel";
  let cppNamespace = "::mod::kernel";
  let summary = "Fused launches, for any target";
  let description = [{
    A kernel is one dominant op whose regions say, in scalar `arith` and `math`,
    how to get one element of each operand and what to do with one element of
    the result. Layout ops, gathers and masks are all just arithmetic on the
    offset of a load. An emitter chooses the loops, tiles and vectors.

    Scalars are `f32`, `f64`, `i64` and `i1`; loads and stores convert. Buffers are
    flat. An entry takes its outputs as arguments too, after its inputs.

    Kernels with *batches* of *rows* have a `limit` region, which gives the rows
    of a batch that are in use. That is how time follows a route's counts.

    | Attribute | Of | Value |
    |---|---|---|
    | `kernel.target` | The module | A `#kernel.target` |
    | `kernel.checks` | The module | What each reported index was for |
    | `kernel.workspace` | An entry | Its bytes of workspace |
    | `kernel.tensor` | An entry's argument | Its tensor type |
    | `kernel.output` | An entry's argument | A mark on outputs |
    | `kernel.label` | A launch, which is a `func.call` | Its name in a profile |
    | `kernel.variants` | A kernel's function, once its code is in the module `@kernels` | How to launch that code |

    This dialect is internal: its text may change from one release to the next.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::math::MathDialect", "::mod::ModDialect"];
  let useDefaultAttributePrinterParser = 1;
  let hasOperationAttrVerify = 1;
  let hasRegionArgAttrVerify = 1;
}

class Kernel_Attr<string name, string keyword> : AttrDef<Kernel_Dialect, name> {
  let mnemonic = keyword;
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

//===----------------------------------------------------------------------===//
// Targets
//===----------------------------------------------------------------------===//

def Kernel_Architecture : I32Enum<"Architecture", "an instruction set", [
    I32EnumCase<"Avx2", 0, "avx2">, I32EnumCase<"Avx512", 1, "avx512">,
    I32EnumCase<"Sm80", 2, "sm_80">, I32EnumCase<"Sm90a", 3, "sm_90a">]> {
  let cppNamespace = "::mod::kernel";
}

def Kernel_Precision : I32Enum<"Precision", "a precision of products", [
    I32EnumCase<"F32", 0, "f32">, I32EnumCase<"TF32", 1, "tf32">,
    I32EnumCase<"BF16", 2, "bf16">, I32EnumCase<"F16", 3, "f16">,
    I32EnumCase<"Int8", 4, "int8">, I32EnumCase<"Stored", 5, "stored">]> {
  let cppNamespace = "::mod::kernel";
}

def Kernel_TargetAttr : Kernel_Attr<"Target", "target"> {
  let summary = "What a module is being compiled for";
  let description = [{
    `precision` is that of the matrix products. Under `stored`, the CPU's
    default, quantised weights keep their codes and other products are f32.
    `tune` is LLVM's name for a processor, and `vnni` and `bf16` say that it has
    those extensions. A `portable` target needs only AVX2, and its kernels have
    variants for whatever else they can use.

    ```mlir
    #kernel.target<sm_90a, precision = bf16>
    #kernel.target<avx2, precision = stored, portable = true>
    #kernel.target<avx512, precision = int8, tune = "znver4", vnni = true, bf16 = true>
    ```
  }];
  let parameters = (ins EnumParameter<Kernel_Architecture>:$architecture,
                        EnumParameter<Kernel_Precision>:$precision,
                        StringRefParameter<"", "\"generic\"">:$tune,
                        DefaultValuedParameter<"bool", "false">:$vnni,
                        DefaultValuedParameter<"bool", "false">:$bf16,
                        DefaultValuedParameter<"bool", "false">:$portable);
  let assemblyFormat =
      "`<` $architecture `,` struct($precision, $tune, $vnni, $bf16, $portable) `>`";
  let extraClassDeclaration = [{
    bool isGpu() const { return getArchitecture() >= Architecture::Sm80; }
    /// Whether it multiplies by wgmma, which can transpose only halves.
    bool hasWgmma() const;
    /// The type in which products read their operands from buffers.
    ::mlir::Type getOperandType() const;
    /// The panels in which its matmuls read a matrix of that type.
    class FormatAttr getFloatFormat() const;
  }];
}

//===----------------------------------------------------------------------===//
// Weights
//===----------------------------------------------------------------------===//

def Kernel_DataAttr : Kernel_Attr<"Data", "data"> {
  let summary = "A tensor among the module's weights";
  let parameters = (ins StringRefParameter<>:$name,
                        "::mlir::RankedTensorType":$tensor);
  let assemblyFormat = "`<` $name `:` qualified($tensor) `>`";
}

def Kernel_QuantizationAttr : Kernel_Attr<"Quantization", "quantization"> {
  let summary = "What turns a weight's codes into floats";
  let description = [{
    `run` is how many rows of a column of the packed matrix share a scale, from
    the first on. The rest are as in `nn.dequantize`.
  }];
  let parameters = (ins "DataAttr":$scales, "DataAttr":$zeros, "int64_t":$bits,
                        "int64_t":$block_rows, "int64_t":$block_columns,
                        "int64_t":$run,
                        DefaultValuedParameter<"bool", "false">:$weight_only);
}

def Kernel_MatrixAttr : Kernel_Attr<"Matrix", "matrix"> {
  let summary = "A matrix within a weight";
  let description = [{
    Element (k, n) is `data[offset + k * strides[0] + n * strides[1]]`, after
    any `quantization`.
  }];
  let parameters = (ins "DataAttr":$data, "int64_t":$offset,
                        ArrayRefParameter<"int64_t">:$shape,
                        ArrayRefParameter<"int64_t">:$strides,
                        OptionalParameter<"QuantizationAttr">:$quantization);
  let assemblyFormat = [{
    `` $data `offset` $offset `shape` ` ` `[` $shape `]` `strides` ` ` `[` $strides `]`
    (`quantized` $quantization^)?
  }];
  let genVerifyDecl = 0;
}

def Kernel_MatricesAttr : Kernel_Attr<"Matrices", "matrices"> {
  let summary = "One matrix or more";
  let parameters = (ins ArrayRefParameter<"MatrixAttr">:$value);
  let assemblyFormat = "`` $value";
  let returnType = "::llvm::ArrayRef<::mod::kernel::MatrixAttr>";
  let convertFromStorage = "$_self.getValue()";
  let constBuilderCall = "$_builder.getAttr<::mod::kernel::MatricesAttr>($0)";
  let genVerifyDecl = 0;
}

def Kernel_FormatAttr : Kernel_Attr<"Format", "format"> {
  let summary = "How a packed matrix lies in memory";
  let description = [{
    It is indexed `[n / columns][k / w][n % columns][k % w]`, where w is
    `interleave`, with zeros that round its shape up to multiples of `rows` and
    `columns`. With `bits` it holds codes, and a scale for each group of `rows`;
    see `CodedPanel`. If they are `centered`, each zero is the middle code, and is
    not stored. If it is `swizzled`, the numbers of row k's 16-byte chunks
    are exclusive-ored with k % 8, as they will be in a GPU's shared memory.
  }];
  let parameters = (ins "int64_t":$rows, "int64_t":$columns,
                        DefaultValuedParameter<"int64_t", "1">:$interleave,
                        DefaultValuedParameter<"int64_t", "0">:$bits,
                        DefaultValuedParameter<"bool", "false">:$swizzled,
                        DefaultValuedParameter<"bool", "false">:$centered);
}

//===----------------------------------------------------------------------===//
// Launches. In their sizes, the symbol `argN` is the kernel's argument N.
//===----------------------------------------------------------------------===//

def Kernel_CpuVariantAttr : Kernel_Attr<"CpuVariant", "cpu"> {
  let summary = "One variant of a kernel for the CPU";
  let description = [{
    A library takes the first variant whose `needs` the processor has. That of the
    kernel `@k` is the functions `@k_count` and `@k` in `@kernels`; the others'
    begin with `@k_v<i>`. One
    thread does up to `serial_items` alone, and a range holds at least `grain`.
    Each thread has `scratch_bytes` of its own.
  }];
  let parameters = (ins StringRefParameter<>:$needs,
                        "::mod::nn::DimsAttr":$serial_items,
                        "::mod::nn::DimsAttr":$grain,
                        "::mod::nn::DimsAttr":$scratch_bytes);
}

def Kernel_TensorMapAttr : Kernel_Attr<"TensorMap", "map"> {
  let summary = "How the TMA sees a buffer of halves";
  let description = [{
    The tensor begins at `offset` in the buffer that is the kernel's `argument`.
    Its first axis is contiguous, and `strides` are those of the others. A copy
    takes a `box`, whose rows are as long as its swizzle. All count elements.
  }];
  let parameters = (ins "int64_t":$argument, "::mod::nn::DimsAttr":$offset,
                        "::mod::nn::DimsAttr":$sizes,
                        "::mod::nn::DimsAttr":$strides,
                        "::mod::nn::DimsAttr":$box);
}

def Kernel_GpuVariantAttr : Kernel_Attr<"GpuVariant", "gpu"> {
  let summary = "One way to launch a kernel on a GPU";
  let description = [{
    Variant i of the kernel `@k` is the function `@k_v<i>` in `@kernels`. They go
    from the largest tiles to the smallest, and give the same results. With
    `resident`, blocks share out the work of those that are not launched, and
    each multiprocessor should get that many.

    An `estimate` has the tiles that are expected to have work, and the cycles
    that a multiprocessor spends on each.

    After the kernel's arguments, the function takes `maps`, and then any scratch
    memory: `scratch_bytes` for each resident block, zeroed once for all launches.
  }];
  let parameters = (ins "::mod::nn::DimsAttr":$blocks, "int64_t":$threads,
                        "int64_t":$shared_bytes,
                        DefaultValuedParameter<"int64_t", "0">:$resident,
                        OptionalParameter<"::mod::nn::DimsAttr">:$estimate,
                        DefaultValuedParameter<"int64_t", "0">:$scratch_bytes,
                        OptionalParameter<"::mlir::ArrayAttr">:$maps);
}

#endif // MOD_DIALECT_KERNEL_KERNELATTRS_TD
