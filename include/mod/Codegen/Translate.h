//===- Translate.h - From the llvm dialect to machine code ------*- C++ -*-===//
//
// Everything here throws on bad input.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_CODEGEN_TRANSLATE_H
#define MOD_CODEGEN_TRANSLATE_H

#include "mod/Dialect/Kernel/KernelOps.h"

namespace llvm {
class LLVMContext;
class Module;
class TargetMachine;
} // namespace llvm

namespace mod::codegen {

inline constexpr llvm::StringLiteral gpuTriple = "nvptx64-nvidia-cuda";
/// The first that has sm_90a, and that of CUDA 12.0.
inline constexpr llvm::StringLiteral ptxVersion = "+ptx80";

std::unique_ptr<llvm::TargetMachine>
createMachine(kernel::Architecture architecture);
/// For code that any x86-64 processor runs.
std::unique_ptr<llvm::TargetMachine> createBaselineMachine();

/// The kernels of a lowered `module`, as optimised LLVM IR. Null after a
/// diagnostic.
std::unique_ptr<llvm::Module> translate(mlir::ModuleOp module,
                                        llvm::TargetMachine &machine,
                                        llvm::LLVMContext &context);
/// Compiles `module` to an object file, or to assembly.
std::string generateCode(llvm::Module &module, llvm::TargetMachine &machine,
                         bool asText);

/// What a driver should try to load: a cubin if ptxas is found, and then `ptx`.
std::vector<std::string> buildGpuImages(StringRef ptx, StringRef target);

} // namespace mod::codegen

#endif // MOD_CODEGEN_TRANSLATE_H
