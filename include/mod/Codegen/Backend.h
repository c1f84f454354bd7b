//===- Backend.h - From kernels to a target's code --------------*- C++ -*-===//

#ifndef MOD_CODEGEN_BACKEND_H
#define MOD_CODEGEN_BACKEND_H

#include "mod/Dialect/Kernel/Passes.h"

namespace llvm {
class LLVMContext;
class Module;
class TargetMachine;
} // namespace llvm

namespace mod {

/// The precision of matrix products.
enum class Precision : uint8_t { F32, TF32, BF16, F16, Int8 };

class Backend {
public:
  virtual ~Backend() = default;

  /// What the runtime must find: avx2, avx512, sm_80 or sm_90a.
  virtual std::string getTarget() const = 0;
  /// And the further instructions, by LLVM's names, that `code` has.
  virtual std::vector<std::string>
  getExtensions(const llvm::Module &code) const {
    return {};
  }
  virtual bool isGpu() const = 0;
  /// How its matmuls want their operands stored.
  virtual kernel::FusePassOptions getLayout() const = 0;
  virtual llvm::TargetMachine &getMachine() const = 0;

  /// Adds the code of an outlined kernel to `module`. Returns the geometry of
  /// its launches, in terms of `getArgumentSymbol`.
  virtual Shape emit(mlir::func::FuncOp kernel,
                     mlir::ModuleOp module) const = 0;
  /// Rewrites what the target has its own way to do, ahead of the shared
  /// lowering to LLVM.
  virtual void legalize(mlir::ModuleOp module) const = 0;

  /// Lowers and optimises the emitted `module`.
  std::unique_ptr<llvm::Module> translate(mlir::ModuleOp module,
                                          llvm::LLVMContext &context) const;
};

/// Stands for the value of a kernel's size argument.
inline Dim getArgumentSymbol(unsigned number) {
  return Dim::symbol(toText(number));
}

/// A CPU kernel `name` is two functions, as runtime::CpuKernel describes.
inline std::string getCountFunctionName(StringRef name) {
  return toText(name, "_count");
}

/// `cpu` is native, avx2, avx512, or LLVM's name for a processor. Without a
/// `precision`, quantised weights keep their codes, and other products are f32.
std::unique_ptr<Backend> createCpuBackend(StringRef cpu,
                                          std::optional<Precision> precision);

/// `architecture` is sm_80 or sm_90a.
std::unique_ptr<Backend> createGpuBackend(StringRef architecture,
                                          Precision precision);
/// What a driver should try to load: a cubin if ptxas is found, and then `ptx`.
std::vector<std::string> buildGpuImages(StringRef ptx, StringRef target);

/// Replaces the `math` ops of these names by upstream's polynomials.
void approximateMath(mlir::ModuleOp module, ArrayRef<StringRef> names);
/// Throws if LLVM lacks the target.
std::unique_ptr<llvm::TargetMachine>
createMachine(StringRef triple, StringRef cpu, StringRef features);
/// Compiles `module` to an object file, or to assembly.
std::string generateCode(llvm::Module &module, llvm::TargetMachine &machine,
                         bool asText);

inline constexpr llvm::StringLiteral hostTriple = "x86_64-unknown-linux-gnu";

} // namespace mod

#endif // MOD_CODEGEN_BACKEND_H
