//===- Translate.cpp - From the llvm dialect to machine code --------------===//

#include "mod/Codegen/Translate.h"

#include "mlir/Target/LLVMIR/Export.h"
#include "mod/Codegen/Passes.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

using namespace mod;
using kernel::Architecture;
using Machine = std::unique_ptr<llvm::TargetMachine>;

static Machine lookUpMachine(StringRef triple, StringRef cpu,
                             StringRef features) {
  std::string error;
  const llvm::Target *target =
      llvm::TargetRegistry::lookupTarget(llvm::Triple(triple), error);
  require(target, error);
  return Machine(target->createTargetMachine(
      llvm::Triple(triple), cpu, features, {}, llvm::Reloc::PIC_, std::nullopt,
      llvm::CodeGenOptLevel::Aggressive));
}

static Machine createX86Machine(StringRef level) {
  llvm::InitializeNativeTarget();
  llvm::InitializeNativeTargetAsmPrinter();
  return lookUpMachine("x86_64-unknown-linux-gnu", level, "");
}

Machine codegen::createBaselineMachine() { return createX86Machine("x86-64"); }

Machine codegen::createMachine(Architecture architecture) {
  if (architecture < Architecture::Sm80)
    return createX86Machine(
        "x86-64-v3"); // Each function says what more it has.
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  // Addresses in shared memory need only 32 bits. LLVM has no other way to say.
  if (llvm::cl::Option *option =
          llvm::cl::getRegisteredOptions().lookup("nvptx-short-ptr"))
    static_cast<llvm::cl::opt<bool> *>(option)->setValue(true);
  return lookUpMachine(gpuTriple, stringifyEnum(architecture), ptxVersion);
}

/// Emitters choose their own vectors and unrolling.
static void optimize(llvm::Module &module, llvm::TargetMachine &machine) {
  llvm::PipelineTuningOptions tuning;
  tuning.LoopVectorization = tuning.LoopInterleaving = false;
  tuning.SLPVectorization = tuning.LoopUnrolling = false;
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager calls;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder passes(&machine, tuning);
  passes.registerModuleAnalyses(modules);
  passes.registerCGSCCAnalyses(calls);
  passes.registerFunctionAnalyses(functions);
  passes.registerLoopAnalyses(loops);
  passes.crossRegisterProxies(loops, functions, calls, modules);
  passes.buildPerModuleDefaultPipeline(llvm::OptimizationLevel::O2)
      .run(module, modules);
}

std::unique_ptr<llvm::Module> codegen::translate(mlir::ModuleOp module,
                                                 llvm::TargetMachine &machine,
                                                 llvm::LLVMContext &context) {
  mlir::Operation *code = findCodeModule(module);
  std::unique_ptr<llvm::Module> result =
      code ? mlir::translateModuleToLLVMIR(code, context, "kernels") : nullptr;
  if (!result)
    return nullptr;
  result->setTargetTriple(machine.getTargetTriple());
  result->setDataLayout(machine.createDataLayout());
  optimize(*result, machine);
  // A dependent launch begins while the kernel before it still writes, and
  // ptxas may move ld.global.nc ahead of the wait for that.
  if (machine.getTargetCPU() == stringifyEnum(Architecture::Sm90a))
    for (llvm::Function &function : *result)
      for (llvm::Instruction &instruction : llvm::instructions(function))
        instruction.setMetadata(llvm::LLVMContext::MD_invariant_load, nullptr);
  return result;
}

std::string codegen::generateCode(llvm::Module &module,
                                  llvm::TargetMachine &machine, bool asText) {
  llvm::SmallString<0> code;
  llvm::raw_svector_ostream stream(code);
  llvm::legacy::PassManager passes;
  require(!machine.addPassesToEmitFile(passes, stream, nullptr,
                                       asText
                                           ? llvm::CodeGenFileType::AssemblyFile
                                           : llvm::CodeGenFileType::ObjectFile),
          "LLVM cannot generate code for ", machine.getTargetTriple().str());
  passes.run(module);
  return std::string(code);
}
