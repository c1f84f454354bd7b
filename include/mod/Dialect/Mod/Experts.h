//===- Experts.h - Running each expert on its own tokens --------*- C++ -*-===//

#ifndef MOD_DIALECT_MOD_EXPERTS_H
#define MOD_DIALECT_MOD_EXPERTS_H

#include "mod/Dialect/Mod/ModOps.h"

namespace mod {

/// What `--mod-group-experts` does.
void groupExperts(mlir::func::FuncOp model);

} // namespace mod

#endif // MOD_DIALECT_MOD_EXPERTS_H
