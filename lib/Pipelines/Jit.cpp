//===- Jit.cpp - A cache of compiled libraries ----------------------------===//
//
// There is no second way to run a model: compiling just in time builds the same
// library, under a name that hashes everything that it depends on. Files appear
// by renaming, so processes can share the cache.
//
//===----------------------------------------------------------------------===//

#include "Library.h"
#include "mod/Dialect/NN/Model.h"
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

static std::string getKey(mlir::ModuleOp module,
                          const CompileOptions &options) {
  std::string text;
  llvm::raw_string_ostream os(text);
  fs::file_status compiler;
  std::ignore = fs::status(fs::getMainExecutable(nullptr, nullptr), compiler);
  os << MOD_VERSION
     << compiler.getLastModificationTime().time_since_epoch().count() << ' '
     << compiler.getSize() << options.train.empty() << options.decode;
  module.print(os, mlir::OpPrintingFlags().enableDebugInfo().useLocalScope());
  for (const auto &[name, data] : nn::getWeights(module.getContext()))
    os << name << nn::getTensorType(data, module.getContext())
       << llvm::xxh3_64bits(data.getBytes()) << ' ';
  llvm::XXH128_hash_t hash =
      llvm::xxh3_128bits(llvm::arrayRefFromStringRef(text));
  return llvm::formatv("{0:x-16}{1:x-16}", hash.high64, hash.low64);
}

std::string mod::compileJustInTime(StringRef input,
                                   const CompileOptions &options) {
  CompilerContext context;
  mlir::OwningOpRef<mlir::ModuleOp> module = prepare(context, input, options);
  // llvm::pruneCache removes only files with this prefix.
  std::string folder = getCacheFolder();
  std::string library =
      toText(folder, "/llvmcache-", getKey(*module, options), ".so");
  if (fs::exists(library) && fs::exists(getWeightsPath(library)))
    return library;

  llvm::CachePruningPolicy policy;
  policy.Interval = std::chrono::seconds(0);
  policy.MaxSizeBytes = largestCache;
  llvm::pruneCache(folder, policy);
  compileModule(context, *module, options, library);
  return library;
}
