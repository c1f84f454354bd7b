//===- Lower.h - The pipeline --mod-lower -----------------------*- C++ -*-===//

#ifndef MOD_LIB_PIPELINES_LOWER_H
#define MOD_LIB_PIPELINES_LOWER_H

#include "mod/Pipelines/Pipelines.h"

namespace mod {

void registerLowerPipeline();
/// The end of the lowering pipeline, from the stage `vector` on.
void buildConversionPipeline(mlir::OpPassManager &passes);

/// The stage that `module` has reached, or is on its way to.
Stage getStage(mlir::ModuleOp module);

} // namespace mod

#endif // MOD_LIB_PIPELINES_LOWER_H
