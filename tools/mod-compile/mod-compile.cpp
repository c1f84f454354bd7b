//===- mod-compile.cpp - Compiles a model ahead of time -------------------===//

#include "mod/Pipelines/Tool.h"

using namespace mod;
namespace cl = llvm::cl;

int main(int argc, char **argv) {
  cl::OptionCategory category("mod-compile options");
  cl::opt<std::string> input(cl::Positional, cl::Required,
                             cl::desc("<model.onnx or model.mlir>"),
                             cl::cat(category));
  cl::opt<std::string> output(
      "o", cl::desc("F.so; F.h and F.so.weights go beside it"),
      cl::value_desc("file"), cl::init("-"), cl::cat(category));
  cl::opt<Stage> stage(
      "emit", cl::desc("Where to stop"), cl::init(Stage::Library),
      cl::cat(category),
      cl::values(
          clEnumValN(Stage::NN, "nn", "The model, as nn and mod ops"),
          clEnumValN(Stage::Kernel, "kernel",
                     "Fused kernels and the memory plan"),
          clEnumValN(Stage::Vector, "vector", "The kernels' loops, in MLIR"),
          clEnumValN(Stage::LLVM, "llvm", "LLVM IR"),
          clEnumValN(Stage::Assembly, "asm", "A CPU's assembly"),
          clEnumValN(Stage::Ptx, "ptx", "A GPU's PTX"),
          clEnumValN(Stage::Library, "library",
                     "A shared library (the default)")));
  TargetFlags target(category);

  return runTool(argc, argv,
                 "Compiles an ONNX or MLIR model to a shared library\n",
                 &category, [&] {
                   CompileOptions options = target.getOptions();
                   options.stage = stage;
                   require(stage != Stage::Library || output != "-",
                           "expected -o and the library's name");
                   // Copies, since linking resets every flag.
                   compile(std::string(input), options, std::string(output));
                   return true;
                 });
}
