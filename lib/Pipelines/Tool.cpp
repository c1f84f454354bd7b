//===- Tool.cpp - What the tools' mains share -----------------------------===//

#include "mod/Pipelines/Tool.h"

#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/VirtualFileSystem.h"

#include <csignal>

using namespace mod;
namespace cl = llvm::cl;

/// LLVM handles even a signal that the caller ignores, as nohup does, by
/// removing the unfinished outputs. One that is blocked never reaches it.
static void blockIgnoredSignals() {
  std::signal(SIGCHLD, SIG_DFL); // Or there would be no waiting for ptxas.
  sigset_t ignored;
  sigemptyset(&ignored);
  for (int number = 1; number < NSIG; ++number)
    if (struct sigaction action = {};
        sigaction(number, nullptr, &action) == 0 &&
        action.sa_handler == SIG_IGN)
      sigaddset(&ignored, number);
  sigprocmask(SIG_BLOCK, &ignored, nullptr);
}

int mod::runTool(int argc, char **argv, StringRef overview,
                 cl::OptionCategory *category, function_ref<bool()> body) {
  blockIgnoredSignals();
  std::ignore = llvm::sys::Process::FixupStandardFileDescriptors();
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
    // With no files to find, @NAME is a name and not a file of more options.
    llvm::vfs::InMemoryFileSystem noFiles;
    bool parsed = cl::ParseCommandLineOptions(argc, argv, overview, &complaints,
                                              &noFiles);
    require(parsed, complaint.empty() ? "an option is not valid; see --help"
                                      : StringRef(complaint).rtrim());
    trackInputs();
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
          cl::desc("any (the default), native (just in time), avx2, avx512, or "
                   "a processor such as "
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
