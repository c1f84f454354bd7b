//===- Passes.td - Conversions to upstream dialects --------*- tablegen -*-===//

include "mlir/Pass/PassBase.td"

defvar Mod_UpstreamDialects = [
  "::mlir::arith::ArithDialect", "::mlir::linalg::LinalgDialect",
  "::mlir::scf::SCFDialect", "::mlir::tensor::TensorDialect"];

def ConvertModToLinalgPass : Pass<"convert-mod-to-linalg"> {
  let summary = "Lowers the routing ops on builtin tensors to linalg";
  let description = [{
    Every other op stays as it is. A route ranks each token by counting those
    ahead of it, which is parallel and takes S * S steps. A gather reads, and a
    scatter updates, only the slots in use.
    See `test/Conversion/mod-to-linalg.mlir`.
  }];
  let dependentDialects = Mod_UpstreamDialects;
}

def ConvertNNToLinalgPass : Pass<"convert-nn-to-linalg", "::mlir::ModuleOp"> {
  let summary = "Lowers a model's nn ops to linalg, around builtin routing ops";
  let description = [{
    Named dimensions become `?`, and what they promise becomes `cf.assert`, as
    does the range of an index. The weights move into the IR, as resources.
    Inputs and outputs keep their names in `ml_program.identifier`, and `ui8`
    becomes `i8`. Decoding and dropout have no lowering.

    The pipeline `--mod-to-linalg` is `--mod-group-experts`, this pass,
    `--convert-mod-to-linalg` and `--cse`.
    See `test/Conversion/nn-to-linalg.mlir`.
  }];
  let dependentDialects = Mod_UpstreamDialects # [
    "::mlir::cf::ControlFlowDialect", "::mlir::math::MathDialect"];
}
