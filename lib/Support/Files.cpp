//===- Files.cpp - Reading files, and writing them atomically -------------===//

#include "mod/Support/Files.h"

#include "mod/Support/Error.h"
#include "llvm/Support/Signals.h"

using namespace mod;
namespace fs = llvm::sys::fs;

std::shared_ptr<llvm::MemoryBuffer> mod::readFile(llvm::StringRef path) {
  auto buffer = llvm::MemoryBuffer::getFileOrSTDIN(
      path, /*IsText=*/false, /*RequiresNullTerminator=*/false);
  if (!buffer)
    fail("cannot read ", path, ": ", buffer.getError().message());
  return std::move(*buffer);
}

void mod::checkNesting(llvm::StringRef text, llvm::StringRef path) {
  constexpr int deepest = 256;
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    llvm::StringRef rest = text.substr(i);
    if (rest.starts_with("//"))
      i += rest.take_until([](char c) { return c == '\n'; }).size();
    else if (rest.starts_with("->"))
      ++i;
    else if (rest[0] == '"')
      for (++i; i < text.size() && text[i] != '"'; ++i)
        i += text[i] == '\\';
    else if (llvm::StringRef("([{<").contains(rest[0]))
      require(++depth <= deepest, path, ": brackets nest more than ", deepest,
              " deep");
    else if (llvm::StringRef(")]}>").contains(rest[0]))
      depth = std::max(depth - 1, 0);
  }
}

bool OutputFiles::isRegular(llvm::StringRef path) {
  // These name open files, whatever kind the caller's shell has put there.
  bool isDescriptor =
      llvm::is_contained({"-", "/dev/stdout", "/dev/stderr"}, path) ||
      path.starts_with("/dev/fd/");
  return !isDescriptor && (!fs::exists(path) || fs::is_regular_file(path));
}

OutputFiles::~OutputFiles() {
  for (File &file : files) {
    if (file.stream) {
      file.stream->flush();
      file.stream->clear_error();
    }
    if (!file.temporary.empty())
      std::ignore = fs::remove(file.temporary);
  }
}

llvm::raw_fd_ostream &OutputFiles::open(llvm::StringRef path) {
  File &file = files.emplace_back(File{path.str()});
  std::error_code error;
  if (isRegular(path)) {
    int descriptor = -1;
    llvm::SmallString<128> temporary;
    error = fs::createUniqueFile(path + ".%%%%%%.tmp", descriptor, temporary);
    require(!error, "cannot write ", path, ": ", error.message());
    file.temporary = temporary.str();
    llvm::sys::RemoveFileOnSignal(temporary);
    file.stream = std::make_unique<llvm::raw_fd_ostream>(descriptor, true);
  } else {
    file.stream = std::make_unique<llvm::raw_fd_ostream>(path, error);
    require(!error, "cannot write ", path, ": ", error.message());
  }
  return *file.stream;
}

void OutputFiles::commit() {
  for (File &file : files) {
    file.stream->flush();
    require(!file.stream->has_error(), "cannot write ", file.path, ": ",
            file.stream->error().message());
  }
  for (File &file : files) {
    if (file.temporary.empty())
      continue;
    std::error_code error = fs::rename(file.temporary, file.path);
    require(!error, "cannot write ", file.path, ": ", error.message());
    llvm::sys::DontRemoveFileOnSignal(file.temporary);
    file.temporary.clear();
  }
}

TemporaryFolder::TemporaryFolder() {
  std::error_code error = fs::createUniqueDirectory("mod-mlir", folder);
  require(!error, "cannot create a temporary folder: ", error.message());
}

TemporaryFolder::~TemporaryFolder() {
  std::ignore = fs::remove_directories(folder);
}

std::string TemporaryFolder::getPath(llvm::StringRef name) const {
  return toText(folder, "/", name);
}

std::string TemporaryFolder::write(llvm::StringRef name,
                                   llvm::StringRef contents) const {
  OutputFiles files;
  files.open(getPath(name)) << contents;
  files.commit();
  return getPath(name);
}
