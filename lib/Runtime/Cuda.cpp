//===- Cuda.cpp - Running launches on a GPU -------------------------------===//
//
// Grids depend only on the inputs' shapes, so a run is queued without asking
// the device anything, and the second run with the same shapes and addresses
// records a graph that later ones replay.
//
//===----------------------------------------------------------------------===//

#include "CudaDriver.h"
#include "Model.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

using namespace mod::runtime;
using namespace mod::runtime::cuda;

/// For each entry.
static constexpr size_t mostGraphs = 16;

namespace {
struct Gpu final : Device {
  explicit Gpu(const Model &model);
  std::unique_ptr<Executor> createExecutor(int threads) const override;
  void checkCapability() const;
  void loadKernels();
  void findFunctions(const Entry &entry);

  const Program &program;
  const Driver &driver = getDriver();
  Context context;
  int multiprocessors;
  Module module;
  /// By kernel, and then by variant.
  std::vector<std::vector<CUfunc_st *>> functions;
  Buffer weights{context};
};

struct GpuStorage final : Storage {
  explicit GpuStorage(const Context &context) : buffer(context) {}
  uint64_t getAddress() const override { return buffer.data(); }
  Buffer buffer;
};

/// Where kernels find one of the caller's tensors.
struct Place {
  Address address;
  size_t bytes;
  /// It is a copy, of a tensor that is on the host or is not aligned.
  bool isStaged;
};

/// The launches of a run, if it has been repeated.
struct Recording {
  /// Every size and address that they depend on.
  std::vector<int64_t> key;
  Executable graph;
};

class GpuExecutor final : public Executor {
public:
  explicit GpuExecutor(const Gpu &gpu);
  uint64_t run(const Run &run) override;
  void setStream(void *next) override;
  uint64_t synchronize() override;
  std::unique_ptr<Storage> allocate(size_t bytes, uint64_t from,
                                    size_t kept) override;
  size_t getWorkspaceBytes() const override { return workspace.size(); }

private:
  Event createEvent() const;
  void checkOnDevice(const mod_tensor &tensor, const std::string &name) const;
  void placeTensors(const Run &run);
  void copyInputs(const Run &run);
  void copyOutputs(const Run &run);
  int64_t resolve(const Argument &argument, const Run &run) const;
  size_t chooseVariant(const Launch &launch, const Run &run) const;
  void launch(const Launch &launch, const Run &run, CUstream_st *queue);
  void launchAll(const Run &run, CUstream_st *queue);
  void launchTimed(const Run &run);
  Executable record(const Run &run);
  void launchOrReplay(const Run &run);

  const Gpu &gpu;
  const Driver &driver = gpu.driver;
  /// The variant that MOD_GPU_TILES asks for, or -1.
  int forcedVariant = -1;
  CUstream_st *stream = nullptr;
  /// Graphs are recorded here, since the default stream cannot be captured.
  Stream recorder;
  /// The most recently used is first.
  std::vector<Recording> recordings;
  std::vector<Event> times;
  Buffer workspace{gpu.context}, status{gpu.context};

  // These are members so that a warm run allocates nothing.
  std::vector<Place> places;
  std::vector<int64_t> key, arguments;
  std::vector<void *> pointers;
};
} // namespace

//===----------------------------------------------------------------------===//
// Loading
//===----------------------------------------------------------------------===//

Gpu::Gpu(const Model &model)
    : program(model.program), multiprocessors(context.getAttribute(
                                  CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)) {
  checkCapability();
  Scope scope(context);
  loadKernels();
  weights.reserve(model.weights.size(), "weights");
  driver.copyToDevice(weights.data(), model.weights.data(), weights.size(),
                      nullptr);
  driver.synchronizeStream(nullptr);
}

void Gpu::checkCapability() const {
  int major =
      context.getAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  int minor =
      context.getAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  int found = 10 * major + minor, needed = std::stoi(program.target.substr(3));
  bool isExact = program.target.ends_with('a');
  if (isExact ? found != needed : found < needed)
    fail(MOD_UNSUPPORTED_DEVICE, "the library needs ", program.target,
         isExact ? "" : " or later", ", but the GPU is sm_", major, minor);
}

void Gpu::loadKernels() {
  // A cubin is refused by a later generation of GPU, and by an earlier driver.
  CUmod_st *loaded = nullptr;
  int result = CUDA_ERROR_NO_BINARY_FOR_GPU;
  for (size_t i = 0; i < program.images.size() && result != CUDA_SUCCESS; ++i)
    result = driver.loadModule.unchecked(&loaded, program.images[i].c_str());
  check(result, driver.loadModule.name);
  module = Module(loaded, {&context});

  functions.resize(program.kernels.size());
  for (const Entry &entry : program.entries)
    findFunctions(entry);
}

void Gpu::findFunctions(const Entry &entry) {
  for (const Launch &launch : entry.launches) {
    std::vector<CUfunc_st *> &variants = functions[launch.kernel];
    while (variants.size() * GpuKernel::GeometrySize < launch.geometry.size()) {
      size_t i = variants.size();
      std::string name = GpuKernel::getEntry(program.kernels[launch.kernel], i);
      driver.getFunction(&variants.emplace_back(), module.get(), name.c_str());
      SizeId bytes =
          launch.geometry[i * GpuKernel::GeometrySize + GpuKernel::SharedBytes];
      driver.setFunctionAttribute(
          variants.back(), CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
          int(entry.sizes[bytes].a));
    }
  }
}

std::unique_ptr<Executor> Gpu::createExecutor(int) const {
  return std::make_unique<GpuExecutor>(*this);
}

std::unique_ptr<Device> mod::runtime::openGpu(const Model &model) {
  return std::make_unique<Gpu>(model);
}

GpuExecutor::GpuExecutor(const Gpu &gpu) : gpu(gpu) {
  if (const char *tiles = std::getenv("MOD_GPU_TILES"); tiles && *tiles) {
    if (*tiles < '0' || *tiles > '9' || tiles[1])
      fail(MOD_INVALID_ARGUMENT, "MOD_GPU_TILES: expected a digit, got '",
           tiles, "'");
    forcedVariant = *tiles - '0';
  }
  Scope scope(gpu.context);
  CUstream_st *created = nullptr;
  driver.createStream(&created, CU_STREAM_NON_BLOCKING);
  recorder = Stream(created, {&gpu.context});
  status.reserve(sizeof(uint64_t), "status");
  driver.fill(status.data(), 0, status.size(), stream);
}

Event GpuExecutor::createEvent() const {
  CUevent_st *created = nullptr;
  driver.createEvent(&created, 0);
  return Event(created, {&gpu.context});
}

//===----------------------------------------------------------------------===//
// The caller's tensors
//===----------------------------------------------------------------------===//

static size_t getBytes(const mod_tensor &tensor) {
  size_t bytes = getElementBytes(tensor.dtype);
  for (int64_t size : std::span(tensor.shape, tensor.rank))
    if (__builtin_mul_overflow(bytes, size, &bytes))
      fail(MOD_INVALID_ARGUMENT, "the inputs are too large");
  return bytes;
}

static Address getAddress(const mod_tensor &tensor) {
  return reinterpret_cast<Address>(tensor.data);
}

/// A kernel that met a bad address would break the whole process's context.
void GpuExecutor::checkOnDevice(const mod_tensor &tensor,
                                const std::string &name) const {
  int device = -1;
  driver.getPointerAttribute.unchecked(
      &device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, getAddress(tensor));
  if (device != gpu.context.device)
    fail(MOD_INVALID_ARGUMENT, "tensor '", name,
         "' is marked MOD_DEVICE, but is not in the memory of GPU ",
         gpu.context.device);
}

/// Staged tensors follow the model's own buffers in the workspace.
void GpuExecutor::placeTensors(const Run &run) {
  constexpr size_t alignment = 256;
  size_t end = run.sizes[run.entry.workspace];
  places.clear();
  auto place = [&](const mod_tensor &tensor, const Tensor &port) {
    size_t bytes = getBytes(tensor);
    bool isOnDevice = tensor.memory == MOD_DEVICE;
    if (isOnDevice && bytes)
      checkOnDevice(tensor, port.name);
    if (!bytes ||
        (isOnDevice && getAddress(tensor) % GpuKernel::alignment == 0))
      return places.push_back({getAddress(tensor), bytes, false});
    end = (end + alignment - 1) / alignment * alignment;
    places.push_back({std::exchange(end, end + bytes), bytes, true});
  };
  for (size_t i = 0; i < run.inputs.size(); ++i)
    place(run.inputs[i], run.entry.inputs[i]);
  for (size_t i = 0; i < run.outputs.size(); ++i)
    place(run.outputs[i], run.entry.outputs[i]);
  workspace.reserve(end, "workspace");
  for (Place &staged : places)
    staged.address += staged.isStaged ? workspace.data() : 0;
}

void GpuExecutor::copyInputs(const Run &run) {
  const Place *place = places.data();
  for (const mod_tensor &input : run.inputs) {
    auto [address, bytes, isStaged] = *place++;
    if (isStaged && input.memory == MOD_DEVICE)
      driver.copyOnDevice(address, getAddress(input), bytes, stream);
    else if (isStaged)
      driver.copyToDevice(address, input.data, bytes, stream);
  }
}

void GpuExecutor::copyOutputs(const Run &run) {
  const Place *place = places.data() + run.inputs.size();
  for (const mod_tensor &output : run.outputs) {
    auto [address, bytes, isStaged] = *place++;
    if (isStaged && output.memory == MOD_DEVICE)
      driver.copyOnDevice(getAddress(output), address, bytes, stream);
    else if (isStaged)
      driver.copyToHost(output.data, address, bytes, stream);
  }
}

//===----------------------------------------------------------------------===//
// Launching
//===----------------------------------------------------------------------===//

int64_t GpuExecutor::resolve(const Argument &argument, const Run &run) const {
  switch (argument.kind) {
  case Argument::Size:
    return run.sizes[argument.value];
  case Argument::Workspace:
    return int64_t(workspace.data()) + run.sizes[argument.value];
  case Argument::Weight:
    return int64_t(gpu.weights.data()) + argument.value;
  case Argument::Input:
    return int64_t(places[argument.value].address);
  case Argument::Output:
    return int64_t(places[run.inputs.size() + argument.value].address);
  case Argument::Status:
    return int64_t(status.data());
  }
  return 0;
}

/// The largest tiles that leave at most a quarter of the chip idle.
size_t GpuExecutor::chooseVariant(const Launch &launch, const Run &run) const {
  size_t last = gpu.functions[launch.kernel].size() - 1;
  if (forcedVariant >= 0)
    return std::min<size_t>(forcedVariant, last);
  size_t i = 0;
  while (i < last && run.sizes[launch.geometry[i * GpuKernel::GeometrySize]] <
                         gpu.multiprocessors * 3 / 4)
    ++i;
  return i;
}

void GpuExecutor::launch(const Launch &launch, const Run &run,
                         CUstream_st *queue) {
  size_t variant = chooseVariant(launch, run);
  auto get = [&](GpuKernel::Geometry part) {
    return run.sizes[launch.geometry[variant * GpuKernel::GeometrySize + part]];
  };
  int64_t blocks = get(GpuKernel::Blocks);
  if (blocks > INT32_MAX)
    fail(MOD_INVALID_ARGUMENT, "the inputs are too large: node '", launch.label,
         "' would take ", blocks, " blocks");
  if (blocks <= 0)
    return;
  if (int64_t resident = get(GpuKernel::Resident))
    blocks = std::min(blocks, resident * gpu.multiprocessors);
  arguments.clear();
  for (const Argument &argument : launch.arguments)
    arguments.push_back(resolve(argument, run));
  pointers.clear();
  for (int64_t &argument : arguments)
    pointers.push_back(&argument);
  driver.launch(gpu.functions[launch.kernel][variant], blocks, 1, 1,
                get(GpuKernel::Threads), 1, 1, get(GpuKernel::SharedBytes),
                queue, pointers.data(), nullptr);
}

void GpuExecutor::launchAll(const Run &run, CUstream_st *queue) {
  for (const Launch &each : run.entry.launches)
    launch(each, run, queue);
}

void GpuExecutor::launchTimed(const Run &run) {
  const std::vector<Launch> &launches = run.entry.launches;
  while (times.size() <= launches.size())
    times.push_back(createEvent());
  driver.recordEvent(times[0].get(), stream);
  for (size_t i = 0; i < launches.size(); ++i) {
    launch(launches[i], run, stream);
    driver.recordEvent(times[i + 1].get(), stream);
  }
  driver.synchronizeStream(stream);
  for (size_t i = 0; i < launches.size(); ++i) {
    float milliseconds = 0;
    driver.getElapsedTime(&milliseconds, times[i].get(), times[i + 1].get());
    run.profile[i].seconds += milliseconds * 1e-3;
  }
}

Executable GpuExecutor::record(const Run &run) {
  CUgraph_st *captured = nullptr;
  driver.beginCapture(recorder.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  try {
    launchAll(run, recorder.get());
  } catch (...) {
    driver.endCapture.unchecked(recorder.get(), &captured);
    Graph discarded(captured, {&gpu.context});
    throw;
  }
  driver.endCapture(recorder.get(), &captured);
  Graph graph(captured, {&gpu.context});
  CUgraphExec_st *executable = nullptr;
  driver.instantiateGraph(&executable, captured, 0);
  return Executable(executable, {&gpu.context});
}

void GpuExecutor::launchOrReplay(const Run &run) {
  int capture = CU_STREAM_CAPTURE_STATUS_NONE;
  driver.getCaptureStatus(stream, &capture);
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) // Into the caller's own graph.
    return launchAll(run, stream);

  key.assign(run.sizes.begin(), run.sizes.end());
  key.push_back(&run.entry - gpu.program.entries.data());
  key.push_back(int64_t(workspace.data()));
  for (const Place &place : places)
    key.push_back(int64_t(place.address));
  auto found = std::ranges::find(recordings, key, &Recording::key);
  bool isRepeat = found != recordings.end();
  if (!isRepeat) {
    if (recordings.size() < mostGraphs * gpu.program.entries.size())
      recordings.emplace_back();
    found = recordings.end() - 1;
    found->key = key;
    found->graph.reset();
  }
  std::rotate(recordings.begin(), found, found + 1);
  if (!isRepeat)
    return launchAll(run, stream);
  Executable &graph = recordings.front().graph;
  if (!graph)
    graph = record(run);
  driver.launchGraph(graph.get(), stream);
}

uint64_t GpuExecutor::run(const Run &run) {
  Scope scope(gpu.context);
  placeTensors(run);
  copyInputs(run);
  if (run.profile.empty())
    launchOrReplay(run);
  else
    launchTimed(run);
  copyOutputs(run);
  auto isOnHost = [](const mod_tensor &t) { return t.memory != MOD_DEVICE; };
  bool waits = std::ranges::any_of(run.inputs, isOnHost) ||
               std::ranges::any_of(run.outputs, isOnHost);
  return waits ? synchronize() : 0;
}

uint64_t GpuExecutor::synchronize() {
  Scope scope(gpu.context);
  uint64_t word = 0;
  if (!gpu.program.checks.empty())
    driver.copyToHost(&word, status.data(), sizeof word, stream);
  driver.synchronizeStream(stream);
  if (word)
    driver.fill(status.data(), 0, sizeof word, stream);
  return word;
}

/// Runs share the workspace, so the new stream waits for the old.
void GpuExecutor::setStream(void *next) {
  if (next == stream)
    return;
  Scope scope(gpu.context);
  Event done = createEvent();
  driver.recordEvent(done.get(), stream);
  driver.waitForEvent(static_cast<CUstream_st *>(next), done.get(), 0);
  stream = static_cast<CUstream_st *>(next);
}

std::unique_ptr<Storage> GpuExecutor::allocate(size_t bytes, uint64_t from,
                                               size_t kept) {
  Scope scope(gpu.context);
  auto storage = std::make_unique<GpuStorage>(gpu.context);
  storage->buffer.reserve(bytes, "cache");
  if (kept) {
    driver.copyOnDevice(storage->getAddress(), from, kept, stream);
    driver.synchronizeStream(stream);
  }
  return storage;
}
