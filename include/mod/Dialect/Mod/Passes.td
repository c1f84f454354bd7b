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
             "The share of tokens to select, in (0, 1]: one, one per block, or one per unit">,
  Mod_Option<"select", "select", "topk; or threshold, predictor or none, which are causal">,
  Mod_Option<"keepFirst", "keep-first", "How many leading real tokens are always selected">,
  Mod_Option<"keepLast", "keep-last", "How many trailing real tokens are always selected">,
  Mod_Option<"gate", "gate", "raw, sigmoid or one">];

def ConvertPass : Mod_Pass<"mod-convert"> {
  let summary = "Rewrites a transformer into Mixture-of-Depths form";
  let description = [{
    Gives each listed block an untrained router, and runs the block on the
    selected tokens only. The defaults are `blocks=odd capacity=0.5 select=topk
    keep-first=1 gate=one keys=all padding=skip router=normed`. `docs/routing.md`
    says what they mean. See `test/Dialect/Mod/convert*.mlir`.
  }];
  let options = Mod_RouteOptions # [
    Mod_Option<"keys", "keys", "Which tokens are keys: routed, all, separate or router; one, or one per block">,
    Mod_Option<"keyCapacity", "key-capacity",
               "The share of tokens that keys=router keeps: one, or one per block; 0.5 by default">,
    Mod_Option<"window", "window", "How many recent tokens are keys besides those; 0 by default">,
    Mod_Option<"unit", "unit",
               "What is routed: block, attention, mlp or both; one, or one per block">,
    Mod_Option<"nested", "nested", "true lets a unit select only among the tokens that the one before took">,
    Mod_Option<"only", "only", "INPUT:VALUE routes just those tokens; the others take the unit">,
    Mod_Option<"otherwise", "otherwise", "What a skipped token gets: none, the default, linear or lookup">,
    Mod_Option<"rank", "rank", "The rank of that; 16 by default">,
    Mod_Option<"padding", "padding", "skip, or keep to route and compute padded tokens as real ones">,
    Mod_Option<"router", "router", "linear, normed or random">,
    Mod_Option<"seed", "seed", "Seeds the routers; 0 by default">,
    Mod_Option<"preset", "preset",
               "paper: blocks=odd capacity=0.125 select=topk keep-first=0 gate=raw keys=routed router=linear">];
}

def AddExpertsPass : Mod_Pass<"mod-add-experts"> {
  let summary = "Turns dense MLPs into mixtures of experts that choose their tokens";
  let description = [{
    Each expert starts as a copy of the MLP, and has a route of its own. One
    untrained router scores them all: an expert's score is the log-odds of its
    share of a softmax, plus a bias, and its gate is the sigmoid of that. Add
    experts before converting. See `test/Dialect/Mod/add-experts.mlir`.
  }];
  let options = [
    Mod_Option<"blocks", "blocks", "A list such as 1,3, or odd, even or all, the default">,
    Mod_Option<"experts", "experts", "How many each block gets; 8 by default">,
    Mod_Option<"capacity", "capacity",
               "Each expert's share of the tokens: one, or one per block; 1 / experts by default">,
    Mod_Option<"noOp", "no-op", "1 lets the router also prefer an expert that does nothing">,
    Mod_Option<"select", "select", "topk, or threshold or predictor, which are causal">,
    Mod_Option<"seed", "seed", "Seeds the routers; 0 by default">];
}

def AddControlsPass : Mod_Pass<"mod-add-controls"> {
  let summary = "Lets each run lower the capacities, and move the thresholds";
  let description = [{
    Adds the f32 input `mod.controls`, with a row for each routed block or
    sublayer, in order: its capacity and its threshold. 1 and 0 change nothing.
    See `test/Dialect/Mod/controls.mlir`.
  }];
}

def CountFlopsPass : Mod_Pass<"mod-count-flops"> {
  let summary = "Adds the share of the dense FLOPs that a batch took, for a loss";
  let description = [{
    The output `mod.flops` counts as `--mod-report` does, but from the real
    tokens and those that were selected. For its gradient, a causal router
    selects each token to the degree of the sigmoid of its logit.
    See `test/Dialect/Mod/controls.mlir`.
  }];
}

def SetPass : Mod_Pass<"mod-set"> {
  let summary = "Changes how a routed model selects and gates";
  let description = [{
    Applies to every routed block, unless `blocks` lists some. Options that are
    not given keep their values. `select=predictor` gives an untrained predictor
    to a router that has none. Unless `unit` names them, the routers of keys and
    experts take only `select`. See `test/Dialect/Mod/set.mlir`.
  }];
  let options = Mod_RouteOptions # [
    Mod_Option<"unit", "unit", "Changes only the routes of this unit: block, attention, mlp, keys or expert">];
}

def RouterLossPass : Mod_Pass<"mod-router-loss"> {
  let summary = "Adds the loss that teaches causal selection to follow top-k";
  let description = [{
    A token's logit is its predictor's if there is one, and else its score. The
    output `mod.router_loss` is the binary cross-entropy of the logits against
    membership of the top k, averaged over real tokens and then over routers.
    `mod.confusion.<block>` counts the true positives, false positives, false
    negatives and true negatives of logit > 0.
    See `test/Dialect/Mod/router-loss.mlir`.
  }];
  let options = [
    Mod_Option<"select", "select", "What selects meanwhile; by default what the model uses">];
}

def DropCachePass : Mod_Pass<"mod-drop-cache"> {
  let summary = "Removes a decoder's inputs and outputs of cached keys and values";
  let description = [{
    The result is the model with an empty cache: it takes whole sequences, and
    its mask covers just those. Other inputs, such as positions, stay. A model
    without a cache is unchanged. See `test/Dialect/Mod/drop-cache.mlir`.
  }];
}

def OutputsPass : Mod_Pass<"mod-outputs"> {
  let summary = "Keeps only some outputs, and what they need";
  let description = [{
    The outputs come in the order given. An input that only the others read is
    removed too. Use it on a file that outputs attention maps, which can be
    neither routed nor decoded. See `test/Dialect/Mod/outputs.mlir`.
  }];
  let options = [
    Mod_Option<"names", "names", "The outputs to keep, separated by commas">,
    Mod_Option<"last", "last", "Keeps only so many last tokens of each B x S x ... output">];
}

def GroupExpertsPass : Mod_Pass<"mod-group-experts"> {
  let summary = "Runs each expert of a mixture on its own tokens only";
  let description = [{
    Rewrites a product with a matrix that a top-k picks for each row, and an MLP
    whose rows a top-k masks, as one route per expert over the whole batch.
    Compiling and `--mod-grad` do this themselves, after any other routing.
    See `test/Dialect/Mod/group-experts.mlir`.
  }];
}

def SkipPaddingPass : Mod_Pass<"mod-skip-padding"> {
  let summary = "Runs a routed model's dense blocks on real tokens only";
  let description = [{
    Routing does not compute the padded tokens that nothing reads, so each dense block
    can go behind a route that takes all the others. Blocks with a cache or experts stay
    as they are, and so does a model that is not routed or keeps its padding. One that has
    gradients, or a block that cannot be routed, does too, with a remark that says
    why. Compiling does this itself. See `test/Dialect/Mod/skip-padding.mlir`.
  }];
}

def SkipUnreadPass : Mod_Pass<"mod-skip-unread"> {
  let summary = "Runs the last block on the tokens that the outputs read";
  let description = [{
    Where the outputs depend on a few rows of the last block, such as a class
    token's, its queries and its MLP go behind a route that takes those. If it is
    routed, its last unit takes those of its tokens that are read. Results change
    only by rounding. Compiling does this itself, unless the model has gradients.
    See `test/Dialect/Mod/skip-unread.mlir`.
  }];
}

def LoadWeightsPass : Mod_Pass<"mod-load-weights"> {
  let summary = "Replaces parameters by name";
  let description = [{
    Every tensor in the file must name a weight of the same shape. Floats are
    converted to the weight's type. See `test/Dialect/Mod/load-weights.mlir`.
  }];
  let options = [Mod_Option<"file", "file", "A safetensors file">];
}

def SaveWeightsPass : Mod_Pass<"mod-save-weights"> {
  let summary = "Writes parameters to a safetensors file";
  let description = [{
    The inverse of `--mod-load-weights`. Each parameter keeps the shape and the
    type in which it is stored. See `test/Dialect/Mod/save-weights.mlir`.
  }];
  let options = [
    Mod_Option<"file", "file", "The file to write">,
    Mod_Option<"names", "names", "Globs, separated by commas; by default every parameter">];
}

def DecodePass : Mod_Pass<"mod-decode"> {
  let summary = "Makes a causal model continue sequences from their caches";
  let description = [{
    The model's sequence length now counts the new tokens, and activations have
    only those. Whatever is a function of position keeps its formula, over the
    symbol `mod.total`, and is read at the positions of the new tokens and of
    the cached keys. So inputs of B x S, such as masks, hold every token so far.

    The runtime supplies five more inputs: `mod.new`, the new tokens' positions;
    `mod.wanted`, those of them whose outputs to compute; `mod.places`, each
    cache's base and length; `mod.taken`, the positions that each route took
    earlier; and `mod.memory`. It reads the routes' counts and rows from the
    output `mod.routes`. See `test/Dialect/Mod/decode.mlir`.

    Cross-attention's keys and values move to a function `@source`, which takes
    the inputs without tokens and fills caches. Both functions find those through
    `mod.source.places` and `mod.source.memory`. An input that only `@source`
    reads keeps its sizes, and gains an axis of 0.
    See `test/Dialect/Mod/decode-source.mlir`.
  }];
  let options = [
    Mod_Option<"cacheType", "cache-type", "f32, the default, or f16 or bf16">,
    Option<"skipsUnwanted", "skip-unwanted", "bool", "false",
           "Run a dense last block on the wanted tokens only">];
}

def ExposePass : Mod_Pass<"mod-expose"> {
  let summary = "Adds each routed block's rows, scores and output as outputs";
  let description = [{
    They are `mod.rows.<block>`, which is -1 past a sequence's count,
    `mod.scores.<block>` and `mod.output.<block>`, and a predictor's
    `mod.logits.<block>`. `what=blocks` adds `mod.block.<block>`, the output of
    every block, routed or not. `input` adds `mod.input.<block>`, which a router
    reads, and `projected` adds `mod.projected.<block>`, which the projections of
    `keys=separate` read.
    See `test/Dialect/Mod/expose.mlir`.
  }];
  let options = [
    Mod_Option<"what", "what", "Some of rows, scores, logits and output, the default; and of blocks, input and projected">];
}

def ProbePass : Mod_Pass<"mod-probe"> {
  let summary = "Opens each routed unit to measurement";
  let description = [{
    The outputs `mod.input.<block>` and `mod.update.<block>` are what a unit's
    router reads and what the unit adds to the stream. They pass no gradient.
    The input `mod.nudge.<block>` is added to the stream after the unit. So the
    gradient of a nudge is the stream's, and minus the update undoes the unit.
    For a unit that `--mod-prune` can narrow, `mod.hidden.<block>` is its heads or
    columns, and `mod.nudge.hidden.<block>` is added to their projection.
    See `test/Dialect/Mod/probe.mlir`.
  }];
}

def PrunePass : Mod_Pass<"mod-prune"> {
  let summary = "Removes attention heads and MLP columns";
  let description = [{
    Each unit keeps its first heads or columns, or the first in `order`. Queries
    that share a key and a value count as one head. The result has ordinary, smaller
    matrices, and computes what the model would with the others' outputs at zero.
    `mod.pruned.<block>.<unit>.output` projects what is left to the stream, so
    `--mod-load-weights` can replace it by a repaired one. Prune before converting.
    See `test/Dialect/Mod/prune.mlir`.
  }];
  let options = [
    ListOption<"heads", "heads", "int64_t", "How many to keep: one value, or one per block; 0 leaves a block alone">,
    ListOption<"columns", "columns", "int64_t", "The same, for the MLPs">,
    Mod_Option<"order", "order", "A safetensors file whose vectors, such as 3.attention or 3.mlp, rank them">];
}

def AddAdaptersPass : Mod_Pass<"mod-add-adapters"> {
  let summary = "Gives the blocks' weight matrices low-rank adapters";
  let description = [{
    `x . W` becomes `x . W + (x . down) . up`, with the new f32 parameters
    `mod.adapter.<W>.down`, drawn from N(0, 1/D), and `mod.adapter.<W>.up`, which
    is zero. A matrix with any other use, such as a tied embedding, gets none.
    Add them before converting. See `test/Dialect/Mod/adapters.mlir`.
  }];
  let options = [
    Mod_Option<"rank", "rank", "The width between down and up; 16 by default">,
    Mod_Option<"seed", "seed", "Seeds the adapters; 0 by default">];
}

def MergeAdaptersPass : Mod_Pass<"mod-merge-adapters"> {
  let summary = "Adds each adapter to its weight matrix, and removes it";
  let description = [{
    An adapter is the second term of any `x . W + (x . down) . up`, whatever its
    names. The model computes the same up to rounding, at its original cost.
    See `test/Dialect/Mod/adapters.mlir`.
  }];
}

def ReportPass : Mod_Pass<"mod-report"> {
  let summary = "Prints each block's FLOPs and KV bytes, dense and routed";
  let description = [{
    Counts matrix products, at two FLOPs per multiply-add, and half of the
    attention of a causal block. Causal selection is counted at its capacity,
    and a predictor only where it selects.
    See `test/Dialect/Mod/report.mlir`.
  }];
  let options = [
    Mod_Option<"format", "format", "table, the default, or json">,
    Mod_Option<"batch", "batch", "The number of sequences; 1 by default">,
    Mod_Option<"sequence", "sequence",
               "Their length; by default 1024, or the model's limit if lower">];
}

def DescribePass : Mod_Pass<"mod-describe"> {
  let summary = "Prints the inputs, outputs, blocks, routers and parameters as JSON";
  let description = [{
    The object has a `version`, which is 1, and five lists in the model's order.
    A `type` is an element type such as `f32` or `i1`. A `shape` holds numbers,
    and strings such as `past + sequence` for the sizes that vary.

    | List | Each has |
    |---|---|
    | `inputs`, `outputs` | `name`, `type`, `shape` and `role` |
    | `blocks` | `block`, its number; `heads`; `causal`; how many heads and columns are `prunable`; and the names of its `routers` |
    | `routers` | `name`, `block`, `unit`, `select`, `capacity`, `keep_first`, `keep_last`, whether it has a `predictor`, and the names of its `parameters` |
    | `parameters` | `name`, `type`, `shape`, and how many `norms` it scales or shifts |

    A role comes from what the model does with a tensor, and never from its name.
    An output's is `cache`, `gradient` or `other`. An input's is one of these:

    | Role | The input |
    |---|---|
    | `tokens` | Looks up the embeddings |
    | `token_types` | Looks up what is added to those, in the same table or in one of at most 16 rows |
    | `positions` | Does so in a longer table, or decides the angles of RoPE |
    | `mask` | Hides keys or tokens where it is 0 |
    | `inverted_mask` | Hides none where it is 0: it marks padding, or is added to the scores |
    | `features` | Holds other floats, such as pixels |
    | `cache`, `condition` | Holds earlier keys or values, or picks a merged decoder's graph |
    | `controls`, `seed`, `gradient` | Holds capacities and thresholds, seeds dropout, or is an output's gradient |
    | `unused`, `other` | Is not read, or is none of these |

    See `test/Dialect/Mod/describe.mlir`.
  }];
}
