//===- Cpu.cpp - Running launches on the CPU ------------------------------===//

#include "Instructions.h"
#include "Model.h"
#include "ThreadPool.h"

#include <algorithm>
#include <bit>
#include <chrono>

using namespace mod::runtime;

namespace {
/// The variant of a kernel that this processor runs.
struct Choice {
  size_t variant;
  CpuKernel code;
};

class CpuExecutor final : public Executor {
public:
  CpuExecutor(const Model &model, const std::vector<Choice> &choices,
              int threads)
      : model(model), choices(choices), pool(threads) {}
  uint64_t run(const Run &run) override;
  std::unique_ptr<Storage> allocate(size_t bytes, uint64_t from,
                                    size_t kept) override;
  size_t getWorkspaceBytes() const override {
    return workspace.size() + scratch.size();
  }

private:
  int64_t resolve(const Argument &argument, const Run &run);
  int64_t launch(const Launch &launch, const Run &run);
  const CpuShares &getShares(const Launch &launch) const {
    return launch.shares[choices[launch.kernel].variant];
  }

  const Model &model;
  const std::vector<Choice> &choices;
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
  explicit Cpu(const Model &model);
  std::unique_ptr<Executor> createExecutor(int threads) const override {
    return std::make_unique<CpuExecutor>(model, choices, threads);
  }
  const char *findTarget() const override {
    return isWide ? "avx512" : nullptr;
  }

  const Model &model;
  std::vector<Choice> choices;
  bool isWide = false;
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
  const CpuKernel &kernel = choices[launch.kernel].code;
  int64_t items = kernel.countItems(arguments.data());
  int64_t grain = run.sizes[getShares(launch).grain];
  for (int thread = 0; thread < pool.size(); ++thread)
    std::memset(scratch.data() + thread * scratchPerThread, 0, sizeof(int64_t));
  if (items <= run.sizes[getShares(launch).serialItems])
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
    scratchPerThread =
        std::max(scratchPerThread,
                 (run.sizes[getShares(launch).scratchBytes] / page + 1) * page);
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

Cpu::Cpu(const Model &model) : model(model) {
  std::vector<std::string> offered = findInstructions();
  auto choose = [&](const std::vector<std::string> &needs) {
    auto found = std::ranges::find_first_of(needs, offered);
    if (found == needs.end())
      fail(MOD_UNSUPPORTED_DEVICE, "the library needs ", needs.back(),
           ", which this processor lacks; compile it without --cpu");
    isWide |= found->starts_with("avx512");
    return size_t(found - needs.begin());
  };
  choose({model.program.target});
  const CpuKernel *variants = model.library.kernels;
  for (const std::vector<std::string> &needs : model.program.needs) {
    size_t variant = choose(needs);
    choices.push_back({variant, variants[variant]});
    variants += needs.size();
  }
}

std::unique_ptr<Device> mod::runtime::openCpu(const Model &model) {
  return std::make_unique<Cpu>(model);
}
