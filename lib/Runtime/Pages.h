//===- Pages.h - Mapped memory ----------------------------------*- C++ -*-===//

#ifndef MOD_LIB_RUNTIME_PAGES_H
#define MOD_LIB_RUNTIME_PAGES_H

#include <cstddef>
#include <string>

namespace mod::runtime {

class Pages {
public:
  Pages() = default;
  /// Maps a file of weights, read-only.
  explicit Pages(const std::string &path);
  Pages(const Pages &) = delete;
  Pages &operator=(const Pages &) = delete;
  ~Pages();

  /// Ensures at least `bytes`. Growing replaces the contents by zeros.
  void reserve(size_t bytes);
  char *data() const { return address; }
  size_t size() const { return length; }

private:
  void release();

  char *address = nullptr;
  size_t length = 0;
};

} // namespace mod::runtime

#endif // MOD_LIB_RUNTIME_PAGES_H
