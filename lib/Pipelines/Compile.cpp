//===- Compile.cpp - Lowering, translating and linking a model ------------===//

#include "Library.h"
#include "Lower.h"
#include "mod/Codegen/Translate.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/Path.h"
#include "llvm/Target/TargetMachine.h"

using namespace mod;
using namespace mod::codegen;

static void writeLibrary(CompilerContext &context, mlir::ModuleOp module,
                         llvm::Module &code, llvm::TargetMachine &machine,
                         StringRef output, OutputFiles &files) {
  require(OutputFiles::isRegular(output), "cannot write a library to ", output,
          ": expected a file");
  llvm::SmallString<128> headerPath(output);
  llvm::sys::path::replace_extension(headerPath, "h");
  require(headerPath != output, "cannot write a library to ", output,
          ": that is its header's name");

  WeightsLayout weights =
      writeWeights(module, files.open(getWeightsPath(output)));
  runtime::Program program;
  context.check(diagnose(module.getLoc(),
                         [&] { program = buildProgram(module, weights); }));
  program.extensions = getExtensions(code);
  bool isGpu = kernel::getTarget(module).isGpu();
  std::string object = generateCode(code, machine, /*asText=*/isGpu);
  if (isGpu)
    program.images = buildGpuImages(std::exchange(object, {}), program.target);
  files.open(headerPath) << buildHeader(program, output);
  files.open(output) << linkLibrary(program, object, output);
}

/// Writes the stages that come after MLIR.
static void writeCode(CompilerContext &context, mlir::ModuleOp module,
                      Stage stage, StringRef output, OutputFiles &files) {
  if (stage == Stage::Library)
    context.check(verifyProgram(module));
  std::unique_ptr<llvm::TargetMachine> machine =
      createMachine(kernel::getTarget(module).getArchitecture());
  llvm::LLVMContext llvmContext;
  std::unique_ptr<llvm::Module> code = translate(module, *machine, llvmContext);
  context.check(mlir::success(bool(code)));
  if (stage == Stage::LLVM)
    files.open(output) << *code << "\n";
  else if (stage == Stage::Library)
    writeLibrary(context, module, *code, *machine, output, files);
  else
    files.open(output) << generateCode(*code, *machine, /*asText=*/true);
}

mlir::OwningOpRef<mlir::ModuleOp> mod::prepare(CompilerContext &context,
                                               StringRef input,
                                               const CompileOptions &options) {
  mlir::PassManager passes(&context);
  std::string complaint;
  llvm::raw_string_ostream complaints(complaint);
  bool parsed =
      succeeded(mlir::parsePassPipeline(options.passes, passes, complaints));
  require(parsed, "option '--passes': ", StringRef(complaint).rtrim());
  buildPreparationPipeline(passes, options);
  mlir::OwningOpRef<mlir::ModuleOp> module =
      context.load(input, options.shapes);
  context.check(passes.run(*module));
  require(getStage(*module) <= options.stage, "option '--emit': ", input,
          " is past that stage");
  require(options.stage != Stage::Ptx || kernel::getTarget(*module).isGpu(),
          "option '--emit': ptx needs --target=sm_80 or sm_90a");
  return module;
}

void mod::compileModule(CompilerContext &context, mlir::ModuleOp module,
                        CompileOptions options, StringRef output) {
  Stage stage = options.stage;
  // Converting what has been converted would only take time.
  if (getStage(module) == Stage::Lowered)
    options.stage = Stage::Vector;
  mlir::PassManager passes(&context);
  buildLoweringPipeline(passes, options);
  context.check(passes.run(module));
  // This stage is a stable format, which suits every target.
  if (stage == Stage::NN)
    module->removeAttr(kernel::targetAttr);

  OutputFiles files;
  if (stage <= Stage::Lowered)
    context.writeMlir(toText(module, "\n"), output, files);
  else
    writeCode(context, module, stage, output, files);
  files.commit();
}

void mod::compile(StringRef input, const CompileOptions &options,
                  StringRef output) {
  require(!llvm::sys::fs::equivalent(input, output), "the output ", output,
          " would replace the input");
  CompilerContext context;
  compileModule(context, *prepare(context, input, options), options, output);
}
