//===- InputRoles.h - What each input is for --------------------*- C++ -*-===//

#ifndef MOD_DIALECT_MOD_INPUTROLES_H
#define MOD_DIALECT_MOD_INPUTROLES_H

#include "mod/Dialect/Mod/ModOps.h"

namespace mod {

/// `--mod-describe` says what they mean. An input with several has the last:
/// tokens may also decide a mask, but a mask looks up no embedding.
enum class InputRole : uint8_t {
  Unused,
  Other,
  Features,
  Mask,
  InvertedMask,
  Positions,
  TokenTypes,
  Tokens,
  Controls,
  Seed,
  Gradient,
  Cache,
  Condition,
};

StringRef getName(InputRole role);

/// A lowered module's dictionary of the roles' names, by the inputs' names.
inline constexpr llvm::StringLiteral rolesAttr = "nn.roles";

/// One for each input, from dataflow alone.
SmallVector<InputRole> findInputRoles(mlir::func::FuncOp model);

/// Whether the first position is known to be 0. Decoders agree on that, but
/// nothing in RoBERTa's graph says that its own is 2.
bool countsFromZero(mlir::func::FuncOp model);

} // namespace mod

#endif // MOD_DIALECT_MOD_INPUTROLES_H
