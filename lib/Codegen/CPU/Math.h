//===- Math.h - Functions that the CPU has polynomials for ------*- C++ -*-===//

#ifndef MOD_LIB_CODEGEN_CPU_MATH_H
#define MOD_LIB_CODEGEN_CPU_MATH_H

#include "../Common/Emitter.h"

namespace mod::codegen::cpu {

/// 2^x for x <= 0, within 2e-7. It is exactly 0 from -127 down.
Val exp2OfNegative(Val x);

/// Replaces each erf that need only be accurate beside 1, as GELU's is.
void expandMath(mlir::Operation *code);

} // namespace mod::codegen::cpu

#endif // MOD_LIB_CODEGEN_CPU_MATH_H
