//===- Pages.cpp - Mapped memory ------------------------------------------===//

#include "Pages.h"

#include "Failure.h"

#include <cerrno>
#include <cstring>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

using namespace mod::runtime;

Pages::Pages(const std::string &path) {
  int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  struct stat info = {};
  void *mapped = MAP_FAILED;
  if (file >= 0 && fstat(file, &info) == 0)
    mapped = info.st_size
                 ? mmap(nullptr, info.st_size, PROT_READ, MAP_PRIVATE, file, 0)
                 : nullptr;
  int error = errno;
  if (file >= 0)
    close(file);
  if (mapped == MAP_FAILED)
    fail(MOD_BAD_WEIGHTS, "cannot read ", path, ": ", std::strerror(error));
  address = static_cast<char *>(mapped);
  length = info.st_size;
}

Pages::~Pages() { release(); }

void Pages::release() {
  if (address)
    munmap(address, length);
  address = nullptr;
  length = 0;
}

void Pages::reserve(size_t bytes) {
  if (bytes <= length)
    return;
  release();
  // Whole huge pages also make L2 conflicts the same from run to run.
  constexpr size_t hugePage = size_t(2) << 20;
  bytes = (bytes + hugePage - 1) / hugePage * hugePage;
  void *mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED)
    fail(MOD_OUT_OF_MEMORY, "cannot allocate ", bytes, " bytes");
  madvise(mapped, bytes, MADV_HUGEPAGE);
  address = static_cast<char *>(mapped);
  length = bytes;
}
