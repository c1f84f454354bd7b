//===- Source.h - What one sequence's cross-attention reads -----*- C++ -*-===//
//
// The device keeps the keys and values. The host keeps the inputs, both for the
// masks among them and to know the same source when it is given again.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_LIB_RUNTIME_SOURCE_H
#define MOD_LIB_RUNTIME_SOURCE_H

#include "Session.h"

namespace mod::runtime {

/// One sequence's part of the model's inputs, any of which may be left out.
struct InputRow {
  const mod_tensor *inputs;
  int64_t row, rows;
};

class Source {
public:
  struct Input {
    /// It begins with a batch of 1.
    std::vector<int64_t> shape;
    /// Empty if they were in a device's memory.
    std::vector<char> bytes;
    bool wasLeftOut = false;
  };
  struct Cache {
    std::unique_ptr<Storage> storage;
    int64_t rows = 0;
  };

  /// Fills the caches.
  Source(Session &session, const InputRow &given);

  /// Whether it was made from `given`. If that `isPartial`, whatever it leaves
  /// out agrees.
  bool equals(const InputRow &given, bool isPartial) const;
  size_t getCacheBytes() const;

  /// As Decoding::sources and Decoding::sourceCaches list them.
  std::vector<Input> inputs;
  std::vector<Cache> caches;

private:
  mod_tensor keep(size_t number, const InputRow &given);
  mod_tensor make(size_t number);

  const Program &program;
  const Entry &entry = program.entries[1];
};

} // namespace mod::runtime

#endif // MOD_LIB_RUNTIME_SOURCE_H
