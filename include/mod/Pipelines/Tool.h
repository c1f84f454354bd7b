//===- Tool.h - What the tools' mains share ---------------------*- C++ -*-===//

#ifndef MOD_PIPELINES_TOOL_H
#define MOD_PIPELINES_TOOL_H

#include "mod/Pipelines/Pipelines.h"
#include "llvm/Support/CommandLine.h"

namespace mod {

/// Parses the command line and runs `body`, which returns whether it succeeded.
/// Returns the exit status, after printing `error:` and whatever was thrown.
/// `--help` lists only `category`, if that is given.
int runTool(int argc, char **argv, StringRef overview,
            llvm::cl::OptionCategory *category, function_ref<bool()> body);

/// The flags that choose what to compile for.
class TargetFlags {
public:
  explicit TargetFlags(llvm::cl::OptionCategory &category);
  bool anyGiven() const;
  CompileOptions getOptions() const;

private:
  llvm::cl::opt<std::string> target, cpu, precision;
};

} // namespace mod

#endif // MOD_PIPELINES_TOOL_H
