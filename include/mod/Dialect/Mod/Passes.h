//===- Passes.h - Passes on the mod dialect ---------------------*- C++ -*-===//

#ifndef MOD_DIALECT_MOD_PASSES_H
#define MOD_DIALECT_MOD_PASSES_H

#include "mlir/Pass/Pass.h"
#include "mod/Dialect/Mod/ModOps.h"

namespace mod {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "mod/Dialect/Mod/Passes.h.inc"

} // namespace mod

#endif // MOD_DIALECT_MOD_PASSES_H
