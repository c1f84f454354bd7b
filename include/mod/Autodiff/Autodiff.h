//===- Autodiff.h - Reverse mode --------------------------------*- C++ -*-===//

#ifndef MOD_AUTODIFF_AUTODIFF_H
#define MOD_AUTODIFF_AUTODIFF_H

#include "mlir/Pass/Pass.h"
#include "mod/Dialect/Mod/ModOps.h"

namespace mod::autodiff {
class Backward;
} // namespace mod::autodiff

#include "mod/Autodiff/Differentiable.h.inc"

namespace mod::autodiff {

/// Makes the `nn` and `mod` ops Differentiable.
void registerRules(mlir::DialectRegistry &registry);

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "mod/Autodiff/Passes.h.inc"

} // namespace mod::autodiff

#endif // MOD_AUTODIFF_AUTODIFF_H
