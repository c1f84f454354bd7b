//===- ModAttrs.td - The mod dialect and its enums ---------*- tablegen -*-===//

#ifndef MOD_DIALECT_MOD_MODATTRS_TD
#define MOD_DIALECT_MOD_MODATTRS_TD

include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Mod_Dialect : Dialect {
  let name = "mod";
  let cppNamespace = "::mod";
  let summary = "Mixture-of-Depths routing";
  let description = [{
    `mod.route` picks tokens, `mod.gather` reads them and `mod.scatter_add` adds
    the results back. They stay visible until fusion turns the last two into
    addresses.

    A route's rows have shape B x K, where K is a symbol that the route defines:
    a bound on its counts. The *slots* of a sequence past its count are
    undefined in every tensor with a K axis, and are never computed. An
    attention's keys may number n + K, and then end with the slots. A route may
    select among the slots of another, whose unused ones are not real to it.

    Tokens always lie on axis 1. Another layout costs nothing, because fusion
    absorbs transposes. There is no op for the gate or the scores, since `nn`
    ops express both, and can be differentiated as they are.

    A merged decoder has two graphs with the same inputs and outputs. The second
    lies in a nested module, whose `mod.condition` names the input that picks it.
  }];
  let dependentDialects = ["::mod::nn::NNDialect"];
  let hasOperationAttrVerify = 1;
  let extraClassDeclaration = [{
    /// A module's format. One without the attribute has version 1.
    static constexpr ::llvm::StringLiteral versionAttr = "mod.version";
    static constexpr int64_t currentVersion = 1;
    /// On a module inside a model's: the boolean input that makes it run instead.
    static constexpr ::llvm::StringLiteral conditionAttr = "mod.condition";
  }];
}

def Mod_Selection : I32EnumAttr<"Selection", "a way to select tokens", [
    I32EnumAttrCase<"TopK", 0, "topk">,
    I32EnumAttrCase<"Threshold", 1, "threshold">,
    I32EnumAttrCase<"Predictor", 2, "predictor">]> {
  let cppNamespace = "::mod";
}

def Mod_RoutedUnit : I32EnumAttr<"RoutedUnit", "what a route's tokens take", [
    I32EnumAttrCase<"Block", 0, "block">,
    I32EnumAttrCase<"Attention", 1, "attention">,
    I32EnumAttrCase<"Mlp", 2, "mlp">,
    I32EnumAttrCase<"Keys", 3, "keys">,
    I32EnumAttrCase<"Expert", 4, "expert">]> {
  let cppNamespace = "::mod";
}

#endif // MOD_DIALECT_MOD_MODATTRS_TD
