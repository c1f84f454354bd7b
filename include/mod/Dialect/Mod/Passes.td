//===- Passes.td - Passes on the mod dialect ---------------*- tablegen -*-===//

include "mlir/Pass/PassBase.td"

class Mod_Pass<string name> : Pass<name, "::mlir::ModuleOp"> {
  let dependentDialects = ["ModDialect"];
}

// Options are strings so that the pass can say what is wrong with one, and can
// tell that it was not given.
class Mod_Option<string name, string flag, string summary>
    : Option<name, flag, "std::string", "", summary>;

defvar Mod_RouteOptions = [
  Mod_Option<"blocks", "blocks", "A list such as 1,3, or odd, even or all">,
  Mod_Option<"capacity", "capacity",
             "The share of tokens to select, in (0, 1]: one, or one per block">,
  Mod_Option<"select", "select", "topk, or threshold, which is causal">,
  Mod_Option<"keepFirst", "keep-first", "How many leading real tokens are always selected">,
  Mod_Option<"gate", "gate", "raw, sigmoid or one">];

def ConvertPass : Mod_Pass<"mod-convert"> {
  let summary = "Rewrites a transformer into Mixture-of-Depths form";
  let description = [{
    Gives each listed block an untrained router, and runs the block on the
    selected tokens only. The defaults are `blocks=odd capacity=0.5 select=topk
    keep-first=1 gate=one keys=all router=normed`. `docs/routing.md` says what
    they mean. See `test/Dialect/Mod/convert*.mlir`.
  }];
  let options = Mod_RouteOptions # [
    Mod_Option<"keys", "keys", "Which tokens are keys: routed or all">,
    Mod_Option<"unit", "unit", "What is routed: block">,
    Mod_Option<"router", "router", "linear, normed or random">,
    Mod_Option<"seed", "seed", "Seeds the routers; 0 by default">,
    Mod_Option<"preset", "preset",
               "paper: blocks=odd capacity=0.125 select=topk keep-first=0 gate=raw keys=routed router=linear">];
}

def SetPass : Mod_Pass<"mod-set"> {
  let summary = "Changes how a routed model selects and gates";
  let description = [{
    Applies to every routed block, unless `blocks` lists some. Options that are
    not given keep their values. See `test/Dialect/Mod/set.mlir`.
  }];
  let options = Mod_RouteOptions;
}

def LoadWeightsPass : Mod_Pass<"mod-load-weights"> {
  let summary = "Replaces parameters by name";
  let description = [{
    Every tensor in the file must name a weight of the same shape. Floats are
    converted to the weight's type. See `test/Dialect/Mod/load-weights.mlir`.
  }];
  let options = [Mod_Option<"file", "file", "A safetensors file">];
}

def ExposePass : Mod_Pass<"mod-expose"> {
  let summary = "Adds each routed block's rows, scores and output as outputs";
  let description = [{
    They are `mod.rows.<block>`, which is -1 past a sequence's count,
    `mod.scores.<block>` and `mod.output.<block>`.
    See `test/Dialect/Mod/expose.mlir`.
  }];
}

def ReportPass : Mod_Pass<"mod-report"> {
  let summary = "Prints each block's FLOPs and KV bytes, dense and routed";
  let description = [{
    Counts matrix products, at two FLOPs per multiply-add, and half of the
    attention of a causal block. A threshold is counted at its capacity.
    See `test/Dialect/Mod/report.mlir`.
  }];
  let options = [
    Mod_Option<"format", "format", "table, the default, or json">,
    Mod_Option<"batch", "batch", "The number of sequences; 1 by default">,
    Mod_Option<"sequence", "sequence",
               "Their length; by default 1024, or the model's limit if lower">];
}
