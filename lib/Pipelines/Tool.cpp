//===- Tool.cpp - What the tools' mains share -----------------------------===//

#include "mod/Pipelines/Tool.h"

#include "llvm/Support/InitLLVM.h"

#include <csignal>

using namespace mod;
namespace cl = llvm::cl;

int mod::runTool(int argc, char **argv, StringRef overview,
                 cl::OptionCategory *category, function_ref<bool()> body) {
  llvm::InitLLVM init(argc, argv, /*InstallPipeSignalExitHandler=*/false);
  // A closed pipe or a full quota then fails a write, which is reported.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  cl::SetVersionPrinter(
      [](llvm::raw_ostream &os) { os << "mod-mlir " MOD_VERSION "\n"; });
  if (category)
    cl::HideUnrelatedOptions(*category);
  try {
    std::string complaint;
    llvm::raw_string_ostream complaints(complaint);
    bool parsed =
        cl::ParseCommandLineOptions(argc, argv, overview, &complaints);
    require(parsed, complaint.empty() ? "an option is not valid; see --help"
                                      : StringRef(complaint).rtrim());
    bool succeeded = body();
    llvm::outs().flush();
    require(!llvm::outs().has_error(), "cannot write to standard output: ",
            llvm::outs().error().message());
    return succeeded ? 0 : 1;
  } catch (const std::bad_alloc &) {
    llvm::errs() << "error: out of memory\n";
  } catch (const std::exception &error) {
    llvm::errs() << "error: " << error.what() << "\n";
  }
  llvm::outs().flush();
  llvm::outs().clear_error(); // Or LLVM would abort at exit.
  return 1;
}

TargetFlags::TargetFlags(cl::OptionCategory &category)
    : target("target", cl::desc("cpu (the default), sm_80 or sm_90a"),
             cl::cat(category)),
      cpu("cpu",
          cl::desc("native (the default), avx2, avx512, or a processor such as "
                   "znver4"),
          cl::cat(category)),
      precision("precision",
                cl::desc("Of the matrix products: f32 or bf16; int8 on the "
                         "CPU; tf32 or f16 on a GPU"),
                cl::cat(category)) {}

bool TargetFlags::anyGiven() const {
  return target.getNumOccurrences() || cpu.getNumOccurrences() ||
         precision.getNumOccurrences();
}

CompileOptions TargetFlags::getOptions() const {
  for (const cl::opt<std::string> *flag : {&target, &cpu, &precision})
    require(!flag->getNumOccurrences() || !flag->empty(), "option '--",
            flag->ArgStr, "': expected a value");
  return {target, cpu, precision};
}
