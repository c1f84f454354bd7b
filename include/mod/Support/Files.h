//===- Files.h - Reading files, and writing them atomically -----*- C++ -*-===//

#ifndef MOD_SUPPORT_FILES_H
#define MOD_SUPPORT_FILES_H

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/raw_ostream.h"

#include <list>
#include <memory>

namespace mod {

/// Maps a file, or reads standard input for "-". Throws if that fails.
std::shared_ptr<llvm::MemoryBuffer> readFile(llvm::StringRef path);

/// Throws if the brackets of JSON or MLIR nest so deeply that its parser could
/// run out of stack.
void checkNesting(llvm::StringRef text, llvm::StringRef path);

/// Files that appear together and whole, or not at all. Each is written beside
/// its destination, and renamed by `commit`.
class OutputFiles {
public:
  OutputFiles() = default;
  OutputFiles(const OutputFiles &) = delete;
  ~OutputFiles();

  /// "-" is standard output. Devices and pipes are written in place.
  llvm::raw_fd_ostream &open(llvm::StringRef path);
  void commit();

  /// Whether `path` is a file, so that others can be written beside it.
  static bool isRegular(llvm::StringRef path);

private:
  struct File {
    std::string path, temporary;
    std::unique_ptr<llvm::raw_fd_ostream> stream;
  };
  std::list<File> files;
};

/// A new folder, which is removed with what it holds.
class TemporaryFolder {
public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder &) = delete;
  ~TemporaryFolder();

  std::string getPath(llvm::StringRef name) const;
  /// Returns the file's path.
  std::string write(llvm::StringRef name, llvm::StringRef contents) const;

private:
  llvm::SmallString<128> folder;
};

} // namespace mod

#endif // MOD_SUPPORT_FILES_H
