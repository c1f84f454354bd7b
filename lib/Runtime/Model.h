//===- Model.h - A program and its weights ----------------------*- C++ -*-===//

#ifndef MOD_LIB_RUNTIME_MODEL_H
#define MOD_LIB_RUNTIME_MODEL_H

#include "Failure.h"
#include "Pages.h"
#include "mod/Runtime/Program.h"

#include <list>
#include <memory>
#include <optional>
#include <span>

namespace mod::runtime {

/// One run, as a device sees it. The tensors have been checked.
struct Run {
  const Entry &entry;
  std::span<const int64_t> sizes;
  std::span<const mod_tensor> inputs, outputs;
  /// One entry per launch to add to, or none.
  std::span<mod_launch_profile> profile;
};

/// Memory on a device, at an address that 256 divides.
struct Storage {
  virtual ~Storage() = default;
  virtual uint64_t getAddress() const = 0;
};

/// A session's state on a device.
class Executor {
public:
  virtual ~Executor() = default;
  /// Runs every launch, and returns the status word; or 0 if it only queued
  /// them.
  virtual uint64_t run(const Run &run) = 0;
  /// Waits for queued runs, and returns their status word.
  virtual uint64_t synchronize() { return 0; }
  virtual void setStream(void *stream) {
    if (stream)
      fail(MOD_INVALID_ARGUMENT, "a library for the CPU takes no stream");
  }
  /// Times the variants of a run that has just ended, and keeps the fastest.
  virtual void tune(const Run &) {
    fail(MOD_INVALID_ARGUMENT, "a library for the CPU has nothing to tune");
  }
  virtual size_t getWorkspaceBytes() const = 0;
  /// New memory that begins with `kept` bytes from the address `from`, which
  /// may then go.
  virtual std::unique_ptr<Storage> allocate(size_t bytes, uint64_t from,
                                            size_t kept) = 0;
};

/// A model's state on a device, which its sessions share.
class Device {
public:
  virtual ~Device() = default;
  virtual std::unique_ptr<Executor> createExecutor(int threads) const = 0;
  /// Which of the library's targets runs here, if it has several.
  virtual const char *findTarget() const { return nullptr; }
};

class Model {
public:
  Model(const Library &library, const std::string &weightsPath);

  const Library &library;
  Program program;
  std::string weightsPath;
  Pages weights;
  std::vector<mod_entry> entries;
  std::vector<mod_input_info> inputInfos;
  std::unique_ptr<Device> device;

private:
  void checkWeights(const std::string &path) const;
  const mod_port *describe(const Entry &entry,
                           const std::vector<Tensor> &tensors);

  std::list<std::vector<int64_t>> shapes;
  std::list<std::vector<mod_port>> portLists;
  std::list<std::vector<const char *>> axisLists;
};

/// The value of an input that a caller may leave out.
std::optional<mod_tensor> findDefault(const Program &program,
                                      std::string_view input);

/// The size of one element of a mod_dtype that a port can have.
inline size_t getElementBytes(int64_t dtype) {
  constexpr uint8_t sizes[] = {0, 4, 1, 1, 0, 2, 4, 8, 0,
                               1, 2, 8, 0, 0, 0, 0, 2};
  return sizes[dtype];
}

/// Where `storage` is, as `nn.append` counts it.
inline int64_t getCacheBase(const Storage &storage, int64_t dtype) {
  return int64_t(storage.getAddress() / (cacheUnit * getElementBytes(dtype)));
}

/// These throw if this machine cannot run the model.
std::unique_ptr<Device> openCpu(const Model &model);
std::unique_ptr<Device> openGpu(const Model &model);

} // namespace mod::runtime

#endif // MOD_LIB_RUNTIME_MODEL_H
