//===- Compile.cpp - Lowering, translating and linking a model ------------===//

#include "Library.h"
#include "Lower.h"
#include "mod/Codegen/Translate.h"
#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"

using namespace mod;
using namespace mod::codegen;

static void writeLibrary(CompilerContext &context, mlir::ModuleOp module,
                         llvm::Module &code, llvm::TargetMachine &machine,
                         StringRef output, OutputFiles &files) {
  WeightsLayout weights = writeWeights(
      module, files.open(getWeightsPath(output), FileKind::LibraryWeights));
  runtime::Program program;
  context.check(diagnose(module.getLoc(),
                         [&] { program = buildProgram(module, weights); }));
  bool isGpu = kernel::getTarget(module).isGpu();
  std::string object = generateCode(code, machine, /*asText=*/isGpu);
  if (isGpu)
    program.images = buildGpuImages(std::exchange(object, {}), program.target);
  files.open(getHeaderPath(output), FileKind::Header)
      << buildHeader(program, output);
  std::string library = linkLibrary(program, object, output);
  files.open(output, FileKind::Library) << library;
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
    files.open(output, FileKind::Code) << *code << "\n";
  else if (stage == Stage::Library)
    writeLibrary(context, module, *code, *machine, output, files);
  else
    files.open(output, FileKind::Code)
        << generateCode(*code, *machine, /*asText=*/true);
}

mlir::OwningOpRef<mlir::ModuleOp> mod::prepare(CompilerContext &context,
                                               StringRef input,
                                               CompileOptions options,
                                               StringRef usualCpu) {
  mlir::PassManager passes(&context);
  std::string complaint;
  llvm::raw_string_ostream complaints(complaint);
  bool parsed =
      succeeded(mlir::parsePassPipeline(options.passes, passes, complaints));
  require(parsed, "option '--passes': ", StringRef(complaint).rtrim());
  mlir::OwningOpRef<mlir::ModuleOp> module =
      context.load(input, options.shapes);
  if (options.cpu.empty() && !(*module)->hasAttr(kernel::targetAttr))
    options.cpu = usualCpu;
  buildPreparationPipeline(passes, options);
  context.check(passes.run(*module));
  require(getStage(*module) <= options.stage, "option '--emit': ", input,
          " is past that stage");
  require(options.stage != Stage::Ptx || kernel::getTarget(*module).isGpu(),
          "option '--emit': ptx needs --target=sm_80 or sm_90a");
  return module;
}

void mod::compileModule(CompilerContext &context, mlir::ModuleOp module,
                        CompileOptions options, StringRef output,
                        OutputFiles &files) {
  Stage stage = options.stage;
  options.stage = std::min(stage, Stage::Vector);
  mlir::PassManager passes(&context);
  buildLoweringPipeline(passes, options);
  context.check(passes.run(module));
  if (stage > Stage::Vector && getStage(module) != Stage::Lowered) {
    // The IR is at its largest here, and LLVM verifies what comes of it.
    mlir::PassManager conversions(&context);
    conversions.enableVerifier(false);
    buildConversionPipeline(conversions);
    context.check(conversions.run(module));
  }
  // This stage is a stable format, which suits every target.
  if (stage == Stage::NN)
    module->removeAttr(kernel::targetAttr);

  if (stage > Stage::Lowered)
    return writeCode(context, module, stage, output, files);
  tieToWeights(module);
  context.writeMlir(toText(module, "\n"), output, files);
}

/// Now, rather than once the time is spent.
static void checkOutputs(StringRef output, Stage stage) {
  if (stage != Stage::Library)
    return checkOutput(output, stage <= Stage::Lowered ? FileKind::Mlir
                                                       : FileKind::Code);
  require(getHeaderPath(output) != output, "cannot write a library to ", output,
          ": that is its header's name");
  checkOutput(output, FileKind::Library);
  checkOutput(getHeaderPath(output), FileKind::Header);
  checkOutput(getWeightsPath(output), FileKind::LibraryWeights);
}

void mod::compile(StringRef input, const CompileOptions &options,
                  StringRef output) {
  require(!llvm::sys::fs::equivalent(input, output), "the output ", output,
          " would replace the input");
  CompilerContext context;
  mlir::OwningOpRef<mlir::ModuleOp> module = prepare(context, input, options);
  checkOutputs(output, options.stage);
  OutputFiles files;
  compileModule(context, *module, options, output, files);
  files.commit();
}
