//===- Passes.td - Passes on the kernel dialect ------------*- tablegen -*-===//

include "mlir/Pass/PassBase.td"

def FusePass : Pass<"kernel-fuse", "::mlir::ModuleOp"> {
  let summary = "Groups nn and mod ops into kernels";
  let description = [{
    Every target gets the same kernels; the options only say how their operands
    are stored. Run `--nn-decompose` first. See `test/Dialect/Kernel/fuse.mlir`.
  }];
  let options = [
    Option<"operandType", "operand-type", "std::string", "\"f32\"",
           "The type of packed weights, and of buffers that only products read">,
    Option<"panelDepth", "panel-depth", "unsigned", "1",
           "Packed weights have a multiple of this many rows">,
    Option<"panelWidth", "panel-width", "unsigned", "48",
           "The columns in a panel of packed weights">,
    Option<"step", "step", "bool", "false",
           "The model decodes one new token of each sequence">,
    Option<"words", "words", "std::string", "",
           "Packs weights into 32-bit words: bf16, int8, or codes for just the quantised ones">,
    Option<"swizzle", "swizzle", "bool", "false",
           "Packed weights lie as they will in a GPU's shared memory">];
  let dependentDialects = ["KernelDialect"];
}

def SplitTrainingPass : Pass<"kernel-split-training", "::mlir::ModuleOp"> {
  let summary = "Cuts a fused gradient function into a library's entries";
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
    A routed block then never writes a skipped token's row.
    See `test/Dialect/Kernel/elide-copies.mlir`.
  }];
}

def OutlinePass : Pass<"kernel-outline", "::mlir::ModuleOp"> {
  let summary = "Moves each kernel into a function, and merges equal ones";
  let description = [{ See `test/Dialect/Kernel/outline.mlir`. }];
}

def PlanMemoryPass : Pass<"kernel-plan-memory", "::mlir::func::FuncOp"> {
  let summary = "Places buffers in one workspace";
  let description = [{
    Buffers that are never live together share a slot. Offsets and the total,
    `kernel.workspace`, stay symbolic. See `test/Dialect/Kernel/plan-memory.mlir`.
  }];
}
