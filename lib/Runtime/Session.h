//===- Session.h - Checking and sizing a run --------------------*- C++ -*-===//

#ifndef MOD_LIB_RUNTIME_SESSION_H
#define MOD_LIB_RUNTIME_SESSION_H

#include "Model.h"

namespace mod::runtime {

/// Throws unless `found` has the type and the rank of the port.
void checkType(const char *role, const Tensor &expected,
               const mod_tensor &found);
/// Throws if `found` has elements but no data.
void checkData(const char *role, const Tensor &expected,
               const mod_tensor &found);

class Session {
public:
  Session(const Model &model, int threads);

  void setEntry(std::string_view name);
  void getOutputShape(const mod_tensor *inputs, size_t output, int64_t *shape);
  void run(const mod_tensor *inputs, const mod_tensor *outputs);
  /// Runs `other` in place of the entry that the caller chose.
  void run(const Entry &other, const mod_tensor *inputs,
           const mod_tensor *outputs);
  /// The sizes of such a run. They last until the next call.
  std::span<const int64_t> findSizes(const Entry &other,
                                     const mod_tensor *inputs);
  void tune(const mod_tensor *inputs, const mod_tensor *outputs);
  void synchronize() { checkStatus(executor->synchronize()); }
  void setProfiling(bool enabled);

  const Program &program;
  std::unique_ptr<Executor> executor;
  std::vector<mod_launch_profile> profile;

private:
  /// Switches to the graph of a merged decoder that the inputs ask for.
  void pickBranch(const mod_tensor *inputs);
  /// Computes every size from the inputs' shapes, and checks those.
  void bind(const mod_tensor *inputs);
  void checkShape(const char *role, const Tensor &expected,
                  const mod_tensor &found) const;
  void checkStatus(uint64_t status) const;

  /// The entry that the caller chose, and the one that runs for it.
  const Entry *chosen = program.entries.data(), *entry = chosen;
  bool isProfiling = false;
  std::vector<int64_t> sizes;
};

} // namespace mod::runtime

#endif // MOD_LIB_RUNTIME_SESSION_H
