//===- Jit.cpp - A cache of compiled libraries ----------------------------===//
//
// There is no second way to run a model: compiling just in time builds the same
// library, under a name that hashes everything that it depends on. Files appear
// by renaming, so processes can share the cache. An entry's last file is its
// seal, which has the hashes of the others.
//
//===----------------------------------------------------------------------===//

#include "Library.h"
#include "mod/Dialect/NN/Model.h"
#include "mod/Support/TiedWeights.h"
#include "llvm/Support/CachePruning.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/xxhash.h"

using namespace mod;
namespace fs = llvm::sys::fs;

static constexpr uint64_t largestCache = uint64_t(16) << 30;

static std::string getCacheFolder() {
  llvm::SmallString<128> folder;
  if (const char *chosen = std::getenv("MOD_CACHE_DIR"); chosen && *chosen)
    folder = chosen;
  else if (llvm::sys::path::cache_directory(folder))
    llvm::sys::path::append(folder, "mod-mlir");
  require(!folder.empty() && !fs::create_directories(folder),
          "cannot create the cache folder '", folder,
          "'; set MOD_CACHE_DIR to another");
  return std::string(folder);
}

/// The tools in one folder are one build, and describe it alike.
static std::string describeBuild() {
  std::string self = fs::getMainExecutable(nullptr, nullptr), text;
  auto add = [&](const llvm::Twine &tool) {
    if (fs::file_status file; !fs::status(tool, file))
      text += toText(file.getLastModificationTime().time_since_epoch().count(),
                     ' ', file.getSize(), ' ');
  };
  StringRef tools[] = {"mod-compile", "mod-run"};
  for (StringRef tool : tools)
    add(llvm::sys::path::parent_path(self) + "/" + tool);
  if (!llvm::is_contained(tools, llvm::sys::path::filename(self)))
    add(self);
  return MOD_VERSION + text;
}

static std::string getKey(mlir::ModuleOp module,
                          const CompileOptions &options) {
  std::string text;
  llvm::raw_string_ostream os(text);
  os << describeBuild() << options.train.empty() << options.decode
     << options.allVariants << hashWeights(nn::getWeights(module.getContext()));
  module.print(os, mlir::OpPrintingFlags().useLocalScope());
  // Of the locations a library keeps the nodes' names, and not the file's.
  module.walk([&](mlir::Operation *op) { os << nn::describe(op); });
  llvm::XXH128_hash_t hash =
      llvm::xxh3_128bits(llvm::arrayRefFromStringRef(text));
  return llvm::formatv("{0:x-16}{1:x-16}", hash.high64, hash.low64);
}

static std::string hashFiles(const std::string &library) {
  std::string hashes;
  for (const std::string &file :
       {library, getHeaderPath(library), getWeightsPath(library)})
    hashes += toText(llvm::xxh3_64bits(readFile(file)->getBuffer()), '\n');
  return hashes;
}

static bool isIntact(const std::string &library, StringRef seal) try {
  return readFile(seal)->getBuffer() == hashFiles(library);
} catch (const Error &) {
  return false;
}

std::string mod::compileJustInTime(StringRef input,
                                   const CompileOptions &options) {
  CompilerContext context;
  mlir::OwningOpRef<mlir::ModuleOp> module =
      prepare(context, input, options, "native");
  // llvm::pruneCache removes only files with this prefix.
  std::string folder = getCacheFolder();
  std::string library =
      toText(folder, "/llvmcache-", getKey(*module, options), ".so");
  std::string seal = library + ".seal";
  if (isIntact(library, seal))
    return library;

  llvm::CachePruningPolicy policy;
  policy.Interval = std::chrono::seconds(0);
  policy.MaxSizeBytes = largestCache;
  llvm::pruneCache(folder, policy);
  OutputFiles files(OutputFiles::Place::Cache), last(OutputFiles::Place::Cache);
  compileModule(context, *module, options, library, files);
  files.commit();
  last.open(seal, FileKind::Code) << hashFiles(library);
  last.commit();
  return library;
}
