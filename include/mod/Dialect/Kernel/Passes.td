//===- Passes.td - Passes on the kernel dialect ------------*- tablegen -*-===//
//
// In the order of `--mod-lower`. Each leaves alone a module that is past it.
//
//===----------------------------------------------------------------------===//

include "mlir/Pass/PassBase.td"

class Kernel_Pass<string name> : Pass<name, "::mlir::ModuleOp"> {
  let dependentDialects = ["KernelDialect"];
}

def AttachTargetPass : Kernel_Pass<"kernel-attach-target"> {
  let summary = "Says what to compile for, in the module's `kernel.target`";
  let description = [{
    The options are those of `mod-compile`. A module that has a target keeps it,
    and any option that is given must agree with it.
    See `test/Dialect/Kernel/attach-target.mlir`.
  }];
  let options = [
    Option<"target", "target", "std::string", "", "cpu, the default, or sm_80 or sm_90a">,
    Option<"cpu", "cpu", "std::string", "",
           "any, the default, or native, avx2, avx512 or a processor such as znver4">,
    Option<"precision", "precision", "std::string", "",
           "f32, tf32, bf16, f16 or int8; by default the model's own">];
}

def PrepareModelPass : Kernel_Pass<"kernel-prepare-model"> {
  let summary = "Makes the model the function `@run`, ready to decode or to train";
  let description = [{
    Other functions go. For either option it runs `--mod-drop-cache`, and for
    `train` also `--mod-grad`, unless the model has those gradients already.
    See `test/Dialect/Kernel/build-entries.mlir`.
  }];
  let options = [
    Option<"decode", "decode", "bool", "false", "The model will decode">,
    Option<"train", "train", "std::string", "", "Globs of the parameters to train">,
    Option<"recompute", "recompute", "std::string", "",
           "The blocks that run again in the backward pass">];
}

def BuildEntriesPass : Kernel_Pass<"kernel-build-entries"> {
  let summary = "Gives each of a library's entries a function, with an `nn.entry`";
  let description = [{
    The model goes through `--mod-skip-padding`, and a merged decoder's second
    graph comes to stand beside it. `decode` adds `@prefill`, `@step` and any
    `@source`, which `--mod-decode` makes. The module's `nn.roles` records what
    each input is for. See `test/Dialect/Kernel/build-entries.mlir`.
  }];
  let options = [
    Option<"decode", "decode", "bool", "false", "Adds the entries that decode">,
    Option<"train", "train", "bool", "false", "Marks the model to be cut into forward and backward">];
}

def SeparateOutliersPass : Kernel_Pass<"kernel-separate-outliers"> {
  let summary = "Keeps a norm's few huge features out of products of bytes";
  let description = [{
    Where the target rounds activations to int8, the features that a norm's
    scale blows up are multiplied apart, in f32.
    See `test/Dialect/Kernel/separate-outliers.mlir`.
  }];
}

def QuantizeTablesPass : Kernel_Pass<"kernel-quantize-tables"> {
  let summary = "Stores the tokens' embeddings in bytes, under int8";
  let description = [{
    Each row has a scale of its own. Other tables, such as RoPE's, stay as they are.
    See `test/Dialect/Kernel/quantize-tables.mlir`.
  }];
}

def FusePass : Kernel_Pass<"kernel-fuse"> {
  let summary = "Groups nn and mod ops into kernels";
  let description = [{
    It reads no target: all get the same kernels. Run `--nn-decompose` first.
    See `test/Dialect/Kernel/fuse.mlir`.
  }];
}

def AssignFormatsPass : Kernel_Pass<"kernel-assign-formats"> {
  let summary = "Chooses how the target stores the operands of products";
  let description = [{
    Packed weights get a `#kernel.format`, and buffers that only products read
    get the products' type. A GPU that decodes keeps a quantised weight's codes:
    a step multiplies those, and other entries expand them for each product.
    See `test/Dialect/Kernel/assign-formats.mlir`.
  }];
}

def NarrowOperandsPass : Kernel_Pass<"kernel-narrow-operands"> {
  let summary = "Has products read rounded copies of f32 operands";
  let description = [{
    A post-norm's result is f32, as it is a residual too. So is a trained matrix,
    and nearly every gradient. A product of halves would round them again for
    each tile, and could not copy them asynchronously. A copy is rounded once,
    to the same values.
    See `test/Dialect/Kernel/narrow-operands.mlir`.
  }];
}

def SplitTrainingPass : Kernel_Pass<"kernel-split-training"> {
  let summary = "Cuts a fused `training` entry into a library's entries";
  let description = [{
    `run` gives the model's outputs. `forward` also gives the buffers that later
    kernels read, as flat tensors named `mod.saved.N`. `backward` takes those
    and the outputs' gradients, and gives the parameters'. `backward.0`,
    `backward.1` and so on do the same in stages, so that a caller can use early
    gradients and free saved tensors meanwhile. Every entry takes the model's
    inputs. See `test/Dialect/Kernel/split-training.mlir`.
  }];
  let options = [
    Option<"stageBytes", "stage-bytes", "int64_t", "8 << 20",
           "The fewest bytes of gradients that end a stage">];
}

def ElideCopiesPass : Pass<"kernel-elide-copies", "::mlir::func::FuncOp"> {
  let summary = "Scatters in place where the base is dead and not the caller's";
  let description = [{
    A routed block then never writes a skipped token's row. A `training` entry
    is left until it has been cut.
    See `test/Dialect/Kernel/elide-copies.mlir`.
  }];
}

def AddSamplingPass : Kernel_Pass<"kernel-add-sampling"> {
  let summary = "Lets a GPU choose the next token itself";
  let description = [{
    If the first output of `prefill` and `step` may be logits, they get the input
    `mod.draws`, the output `mod.tokens`, and a `kernel.sample` between them.
    See `test/Dialect/Kernel/add-sampling.mlir`.
  }];
}

def JoinLaunchesPass : Kernel_Pass<"kernel-join-launches"> {
  let summary = "Has a GPU's short kernels share launches";
  let description = [{
    A selection, or a `brief` kernel, goes on from the kernel before it if their
    offsets prove that each batch keeps to its own part of what they share.
    Kernels of rows that share nothing run side by side.
    See `test/Dialect/Kernel/join-launches.mlir`.
  }];
}

def OutlinePass : Kernel_Pass<"kernel-outline"> {
  let summary = "Moves each kernel into a function, and merges equal ones";
  let description = [{ See `test/Dialect/Kernel/outline.mlir`. }];
}

def PlanMemoryPass : Pass<"kernel-plan-memory", "::mlir::func::FuncOp"> {
  let summary = "Places an entry's buffers in one workspace";
  let description = [{
    Buffers that are never live together share a slot. Offsets and the total,
    `kernel.workspace`, stay symbolic. See `test/Dialect/Kernel/plan-memory.mlir`.
  }];
}
