//===- Cpu.cpp - Running launches on the CPU ------------------------------===//

#include "Model.h"
#include "ThreadPool.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cpuid.h>

using namespace mod::runtime;

namespace {
class CpuExecutor final : public Executor {
public:
  CpuExecutor(const Model &model, int threads) : model(model), pool(threads) {}
  uint64_t run(const Run &run) override;
  std::unique_ptr<Storage> allocate(size_t bytes, uint64_t from,
                                    size_t kept) override;
  size_t getWorkspaceBytes() const override {
    return workspace.size() + scratch.size();
  }

private:
  int64_t resolve(const Argument &argument, const Run &run);
  int64_t launch(const Launch &launch, const Run &run);

  const Model &model;
  ThreadPool pool;
  Pages workspace, scratch;
  size_t scratchPerThread = 0;
  std::vector<int64_t> arguments;
  uint64_t status = 0;
};

struct CpuStorage final : Storage {
  struct alignas(256) Piece {
    char bytes[256];
  };
  uint64_t getAddress() const override {
    return reinterpret_cast<uint64_t>(data());
  }
  char *data() const { return pieces ? pieces[0].bytes : pages.data(); }

  /// One of the two. Huge pages are mapped several times as fast.
  std::unique_ptr<Piece[]> pieces;
  Pages pages;
};

struct Cpu final : Device {
  explicit Cpu(const Model &model) : model(model) {}
  std::unique_ptr<Executor> createExecutor(int threads) const override {
    return std::make_unique<CpuExecutor>(model, threads);
  }
  const Model &model;
};
} // namespace

int64_t CpuExecutor::resolve(const Argument &argument, const Run &run) {
  auto address = [](const void *pointer) {
    return reinterpret_cast<int64_t>(pointer);
  };
  switch (argument.kind) {
  case Argument::Size:
    return run.sizes[argument.value];
  case Argument::Workspace:
    return address(workspace.data()) + run.sizes[argument.value];
  case Argument::Weight:
    return address(model.weights.data()) + argument.value;
  case Argument::Input:
    return address(run.inputs[argument.value].data);
  case Argument::Output:
    return address(run.outputs[argument.value].data);
  case Argument::Status:
    return address(&status);
  }
  return 0;
}

int64_t CpuExecutor::launch(const Launch &launch, const Run &run) {
  arguments.clear();
  for (const Argument &argument : launch.arguments)
    arguments.push_back(resolve(argument, run));
  const CpuKernel &kernel = model.library.kernels[launch.kernel];
  int64_t items = kernel.countItems(arguments.data());
  int64_t grain = run.sizes[launch.geometry[CpuKernel::Grain]];
  if (items <= run.sizes[launch.geometry[CpuKernel::SerialItems]])
    return kernel.run(arguments.data(), 0, items, scratch.data());

  std::atomic<int64_t> work = 0;
  pool.forRanges(items, grain, [&](int thread, int64_t begin, int64_t end) {
    work += kernel.run(arguments.data(), begin, end,
                       scratch.data() + thread * scratchPerThread);
  });
  return work;
}

uint64_t CpuExecutor::run(const Run &run) {
  for (std::span<const mod_tensor> tensors : {run.inputs, run.outputs})
    if (std::ranges::any_of(tensors,
                            [](auto &t) { return t.memory != MOD_HOST; }))
      fail(MOD_INVALID_ARGUMENT,
           "a library for the CPU takes only host tensors");
  const std::vector<Launch> &launches = run.entry.launches;
  constexpr size_t page = 4096;
  scratchPerThread = page;
  for (const Launch &launch : launches)
    scratchPerThread = std::max(
        scratchPerThread,
        (run.sizes[launch.geometry[CpuKernel::ScratchBytes]] / page + 1) *
            page);
  workspace.reserve(run.sizes[run.entry.workspace]);
  pool.start();
  std::fill_n(workspace.data(), run.sizes[run.entry.zeroed], 0);
  scratch.reserve(scratchPerThread * pool.size());

  using Clock = std::chrono::steady_clock;
  status = 0;
  for (size_t i = 0; i < launches.size() && !status; ++i) {
    Clock::time_point start = Clock::now();
    int64_t work = launch(launches[i], run);
    if (run.profile.empty())
      continue;
    run.profile[i].seconds +=
        std::chrono::duration<double>(Clock::now() - start).count();
    run.profile[i].work += work;
  }
  return status;
}

std::unique_ptr<Storage> CpuExecutor::allocate(size_t bytes, uint64_t from,
                                               size_t kept) {
  using Piece = CpuStorage::Piece;
  auto storage = std::make_unique<CpuStorage>();
  constexpr size_t leastForPages = size_t(4) << 20;
  if (bytes >= leastForPages)
    storage->pages.reserve(bytes);
  else
    storage->pieces = std::make_unique_for_overwrite<Piece[]>(
        (bytes + sizeof(Piece) - 1) / sizeof(Piece));
  if (kept)
    std::memcpy(storage->data(), std::bit_cast<const void *>(from), kept);
  return storage;
}

/// Whether both the processor and the operating system support `target`.
static bool isSupported(const std::string &target) {
  auto hasAll = [](unsigned word, unsigned bits) {
    return (word & bits) == bits;
  };
  unsigned a = 0, b = 0, c = 0, d = 0, savedState = 0;
  if (!__get_cpuid(1, &a, &b, &c, &d) ||
      !hasAll(c, bit_OSXSAVE | bit_FMA | bit_F16C) ||
      !__get_cpuid_count(7, 0, &a, &b, &c, &d) ||
      !hasAll(b, bit_AVX2 | bit_BMI2))
    return false;
  if (target == "avx512vnni")
    return hasAll(c, bit_AVX512VNNI);
  if (target == "avx512bf16")
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && hasAll(a, bit_AVX512BF16);
  asm("xgetbv" : "=a"(savedState), "=d"(d) : "c"(0));
  constexpr unsigned ymmState = 0x06, zmmState = 0xe6;
  if (target == "avx2")
    return hasAll(savedState, ymmState);
  return hasAll(savedState, zmmState) &&
         hasAll(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW |
                       bit_AVX512VL);
}

std::unique_ptr<Device> mod::runtime::openCpu(const Model &model) {
  std::vector<std::string> needed = model.program.extensions;
  needed.insert(needed.begin(), model.program.target);
  for (const std::string &instructions : needed)
    if (!isSupported(instructions))
      fail(MOD_UNSUPPORTED_DEVICE, "the library needs ", instructions,
           ", which this processor lacks; compile it with another --cpu");
  return std::make_unique<Cpu>(model);
}
