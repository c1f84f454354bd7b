//===- Autodiff.td - Reverse mode --------------------------*- tablegen -*-===//

include "mlir/IR/Interfaces.td"
include "mlir/Pass/PassBase.td"

def Differentiable : OpInterface<"Differentiable"> {
  let cppNamespace = "::mod::autodiff";
  let description = [{ An op whose first result has a reverse-mode rule. }];
  let methods = [InterfaceMethod<
    "Gives each operand that `backward` wants its share of `gradient`.",
    "void", "pullBack",
    (ins "::mod::autodiff::Backward &":$backward, "::mlir::Value":$gradient)>];
}

def GradPass : Pass<"mod-grad", "::mlir::ModuleOp"> {
  let summary = "Adds the gradients of parameters, by reverse mode";
  let description = [{
    Each float output gets an input `<output>.grad`, and each chosen parameter
    an output `<parameter>.grad`. The outputs stay. A glob that matches no
    parameter chooses the float inputs that it matches, in the same way.

    Only ops between a chosen parameter and an output are differentiated, and
    one of those without a rule is an error. Selection has no gradient: a router
    learns through its gates, which are scored again from the gathered rows, so
    that a routed block differentiates those rows alone.
    See `test/Autodiff/grad.mlir`.
  }];
  let options = [
    Option<"wrt", "wrt", "std::string", "\"*\"",
           "Globs of parameters' names, with commas between">,
    Option<"recompute", "recompute", "std::string", "",
           "Blocks that keep only their input and run again in the backward "
           "pass: a list, odd, even or all">,
    Option<"train", "train", "bool", "false",
           "Takes the chosen parameters as f32 inputs, and turns dropout on, "
           "with a seed from the input mod.seed">];
  let dependentDialects = ["::mod::ModDialect", "::mod::nn::NNDialect"];
}
