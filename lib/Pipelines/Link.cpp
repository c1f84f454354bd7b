//===- Link.cpp - Linking a library ---------------------------------------===//

#include "Library.h"
#include "lld/Common/Driver.h"
#include "mod/Codegen/Passes.h"
#include "mod/Codegen/Translate.h"
#include "mod/Support/Files.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/Path.h"
#include "llvm/Target/TargetMachine.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

LLD_HAS_DRIVER(elf)

// Defined in Embedded.s.
extern "C" const char modRuntimeObjectBegin[], modRuntimeObjectEnd[];

using namespace mod;
using namespace mod::codegen;
namespace path = llvm::sys::path;

/// An object file that holds the runtime::Library, and returns its address.
static std::string buildTableObject(runtime::Program &program,
                                    StringRef library) {
  llvm::LLVMContext context;
  llvm::Module module("program", context);
  std::unique_ptr<llvm::TargetMachine> machine = createBaselineMachine();
  module.setTargetTriple(machine->getTargetTriple());
  module.setDataLayout(machine->createDataLayout());
  llvm::IRBuilder<> builder(context);
  auto define = [&](llvm::Constant *value) {
    return new llvm::GlobalVariable(module, value->getType(),
                                    /*isConstant=*/true,
                                    llvm::GlobalValue::PrivateLinkage, value);
  };
  auto declare = [&](StringRef name) {
    return llvm::cast<llvm::Function>(
        module.getOrInsertFunction(name, builder.getPtrTy()).getCallee());
  };

  SmallVector<llvm::Constant *> functions;
  for (auto [kernel, needs] : llvm::zip(program.kernels, program.needs))
    for (size_t i = 0; i < needs.size(); ++i)
      for (const std::string &name : getCpuFunctionNames(kernel, i))
        functions.push_back(declare(name));
  std::string bytes;
  runtime::serialize(program, bytes);
  llvm::Constant *table = define(llvm::ConstantStruct::getAnon(
      {builder.getInt64(runtime::Library::currentVersion),
       define(llvm::ConstantDataArray::getString(context, bytes)),
       define(llvm::ConstantStruct::getAnon(context, functions))}));
  for (const std::string &name :
       std::set<std::string>{"mod_get_program", getEntryName(library)}) {
    builder.SetInsertPoint(
        llvm::BasicBlock::Create(context, "", declare(name)));
    builder.CreateRet(table);
  }
  return generateCode(module, *machine, /*asText=*/false);
}

/// glibc's libraries, found where this process loaded them, so that
/// compiling needs no development packages.
static std::vector<std::string> findSystemLibraries() {
  std::vector<std::string> found;
  dl_iterate_phdr(
      [](dl_phdr_info *info, size_t, void *list) {
        StringRef stem = path::filename(info->dlpi_name).split(".so").first;
        if (llvm::is_contained({"libm", "libc", "ld-linux-x86-64"}, stem))
          static_cast<std::vector<std::string> *>(list)->emplace_back(
              info->dlpi_name);
        return 0;
      },
      &found);
  return found;
}

/// What `action` prints. Given a file, lld would map it and crash on a full
/// disk, and it cannot write to a folder with a % in its path.
static std::string captureOutput(function_ref<void()> action) {
  llvm::outs().flush();
  int memory = memfd_create("library", MFD_CLOEXEC), real = dup(STDOUT_FILENO);
  llvm::scope_exit restore([&] {
    dup2(real, STDOUT_FILENO);
    close(real);
    close(memory);
  });
  if (memory < 0 || real < 0 || dup2(memory, STDOUT_FILENO) < 0)
    fail("cannot start the linker: ", std::strerror(errno));
  action();
  llvm::outs().flush();
  auto printed = llvm::MemoryBuffer::getOpenFile(memory, "library", -1);
  std::error_code error = printed ? llvm::outs().error() : printed.getError();
  llvm::outs().clear_error();
  require(!error, "cannot write the linker's output: ", error.message());
  return (*printed)->getBuffer().str();
}

std::string mod::linkLibrary(runtime::Program &program, StringRef kernelObject,
                             StringRef library) {
  std::vector<std::string> arguments = {
      "ld.lld",
      "-shared",
      "-Bsymbolic",
      "--no-undefined",
      "--gc-sections",
      "--eh-frame-hdr",
      "--as-needed",
      "--threads=1",
      toText("--soname=", path::filename(library)),
      "--output=-"};
  std::list<TemporaryFile> files;
  auto add = [&](StringRef suffix, StringRef contents) {
    arguments.push_back(files.emplace_back(suffix, contents).getPath());
  };
  arguments.emplace_back("--version-script");
  add(".map",
      toText("{ global: mod_*; \"", getEntryName(library), "\"; local: *; };"));
  add(".o", buildTableObject(program, library));
  add(".o", StringRef(modRuntimeObjectBegin,
                      modRuntimeObjectEnd - modRuntimeObjectBegin));
  if (!kernelObject.empty())
    add(".o", kernelObject);
  llvm::append_range(arguments, findSystemLibraries());

  return captureOutput([&] {
    std::string log;
    llvm::raw_string_ostream stream(log);
    lld::Result result = lld::lldMain(
        llvm::map_to_vector(arguments, [](auto &a) { return a.c_str(); }),
        stream, stream, {{lld::Gnu, &lld::elf::link}});
    require(result.retCode == 0, "cannot link ", library, ": ", log);
  });
}
