//===- Passes.h - Conversions to upstream dialects --------------*- C++ -*-===//

#ifndef MOD_CONVERSION_PASSES_H
#define MOD_CONVERSION_PASSES_H

#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassRegistry.h"

namespace mod {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "mod/Conversion/Passes.h.inc"

/// The patterns of `--convert-mod-to-linalg`. They and that pass are in the
/// library ModDialect; the rest of this header needs ModCompiler.
void populateModToLinalgPatterns(mlir::RewritePatternSet &patterns);

/// `--mod-to-linalg`: from a whole model to upstream dialects.
void buildLinalgPipeline(mlir::OpPassManager &passes);

/// Registers both passes and the pipeline, and the dialects that they write.
void registerLinalgConversions(mlir::DialectRegistry &registry);

} // namespace mod

#endif // MOD_CONVERSION_PASSES_H
