//===- Runner.cpp - A compiled library, through its C API -----------------===//

#include "Runner.h"

#include "mod/Support/Error.h"
#include "mod/Support/Files.h"
#include "llvm/ADT/StringExtras.h"

#include <dlfcn.h>
#include <fcntl.h>

using namespace mod;
using llvm::ArrayRef;

/// The library's own definition of a function of the C API.
#define API(name) find<decltype(name)>(#name)

template <typename Function>
Function *Runner::find(const char *name) const {
  void *address = dlsym(library, name);
  require(address, path, " was not built by mod-compile");
  return reinterpret_cast<Function *>(address);
}

void Runner::check(mod_status status) const {
  if (status != MOD_OK)
    fail(API(mod_last_error)());
}

Runner::Runner(llvm::StringRef path, int threads) : path(path) {
  // dlopen maps a truncated file, and then faults on it.
  require(isWholeElf(readFile(path)->getBuffer()), path,
          " is truncated, or not a library, an .onnx or an .mlir file");
  std::string name = toText(path.contains('/') ? "" : "./", path);
  std::string weights = getWeightsPath(name);
  // It also expands $LIB and its like.
  if (path.contains('$'))
    name = toText("/proc/self/fd/", open(name.c_str(), O_RDONLY | O_CLOEXEC));
  library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library)
    fail("cannot load ", dlerror());

  mod_model *loaded = nullptr;
  check(API(mod_model_load)(API(mod_get_program)(), weights.c_str(), &loaded));
  model.reset(loaded, API(mod_model_free));
  mod_session *created = nullptr;
  check(API(mod_session_create)(loaded, threads, &created));
  session.reset(created, API(mod_session_free));
}

template <typename T, typename Owner>
static ArrayRef<T> getArray(const T *(*get)(const Owner *, size_t *),
                            const std::shared_ptr<Owner> &owner) {
  size_t count = 0;
  const T *first = get(owner.get(), &count);
  return {first, count};
}

ArrayRef<mod_port> Runner::getInputPorts() const {
  return getArray(API(mod_model_inputs), model);
}

ArrayRef<mod_port> Runner::getOutputPorts() const {
  return getArray(API(mod_model_outputs), model);
}

std::optional<HostTensor> Runner::findDefault(const mod_port &input) const {
  mod_tensor value;
  // The first release's libraries have none.
  if (!dlsym(library, "mod_model_default") ||
      !API(mod_model_default)(model.get(), input.name, &value))
    return std::nullopt;
  ArrayRef<int64_t> shape(value.shape, value.rank);
  auto dtype = DType(value.dtype);
  return HostTensor(dtype, shape,
                    std::string(static_cast<const char *>(value.data),
                                HostTensor::getByteSize(dtype, shape)));
}

ArrayRef<mod_launch_profile> Runner::getProfile() const {
  return getArray(API(mod_session_profile), session);
}

size_t Runner::getWorkspaceBytes() const {
  return API(mod_session_workspace_bytes)(session.get());
}

void Runner::startProfiling() {
  API(mod_session_set_profiling)(session.get(), 1);
}

/// A tensor of zeros that begins on a cache line.
static HostTensor allocate(DType dtype, ArrayRef<int64_t> shape) {
  std::shared_ptr<llvm::WritableMemoryBuffer> buffer =
      llvm::WritableMemoryBuffer::getNewUninitMemBuffer(
          HostTensor::getByteSize(dtype, shape), "", llvm::Align(64));
  require(bool(buffer), "out of memory");
  std::ranges::fill(buffer->getBuffer(), 0);
  return {dtype, shape, llvm::toStringRef(ArrayRef<char>(buffer->getBuffer())),
          buffer};
}

static std::vector<mod_tensor> getViews(ArrayRef<HostTensor> tensors) {
  std::vector<mod_tensor> views;
  for (const HostTensor &tensor : tensors)
    views.push_back({const_cast<char *>(tensor.getBytes().data()),
                     mod_dtype(tensor.getDType()),
                     int32_t(tensor.getShape().size()),
                     tensor.getShape().data(), MOD_HOST});
  return views;
}

void Runner::bind(ArrayRef<HostTensor> tensors) {
  inputs = tensors;
  inputViews = getViews(inputs);
  outputs.clear();
  for (auto [i, port] : llvm::enumerate(getOutputPorts())) {
    std::vector<int64_t> shape(port.rank);
    check(API(mod_session_output_shape)(session.get(), inputViews.data(), i,
                                        shape.data()));
    outputs.push_back(allocate(DType(port.dtype), shape));
  }
  outputViews = getViews(outputs);
}

void Runner::run() {
  check(API(mod_session_run)(session.get(), inputViews.data(),
                             outputViews.data()));
}

void Runner::tune() {
  require(dlsym(library, "mod_session_tune"), path,
          " is too old to tune; compile it again");
  check(API(mod_session_tune)(session.get(), inputViews.data(),
                              outputViews.data()));
}

/// Calls `copy` on where `part` lies in `whole`, and in itself, for each
/// sequence. `part` has the tokens from `start` on.
static void
forSequences(const mod_tensor &whole, const HostTensor &part, int64_t start,
             llvm::function_ref<void(char *, char *, size_t)> copy) {
  int64_t batch = whole.shape[0], bytes = std::ssize(part.getBytes()) / batch;
  int64_t token = bytes / part.getShape()[1];
  for (int64_t i = 0; i < batch; ++i)
    copy(static_cast<char *>(whole.data) + (i * whole.shape[1] + start) * token,
         const_cast<char *>(part.getBytes().data()) + i * bytes, bytes);
}

static HostTensor allocateTokens(const HostTensor &whole, int64_t count) {
  llvm::SmallVector<int64_t> shape(whole.getShape());
  shape[1] = count;
  return allocate(whole.getDType(), shape);
}

void Runner::runInSteps(int64_t step) {
  check(API(mod_session_rewind)(session.get(), 0, 0)); // Or it cannot decode.
  API(mod_session_reset)(session.get());
  int64_t length = outputs[0].getShape()[0] ? outputs[0].getShape()[1] : 0;
  for (int64_t start = 0; start < length; start += step) {
    int64_t count = std::min(step, length - start);
    std::vector<HostTensor> given = inputs, results;
    for (auto [i, part, whole, port] :
         llvm::enumerate(given, inputViews, getInputPorts())) {
      bool isSource = dlsym(library, "mod_model_input_info") &&
                      API(mod_model_input_info)(model.get(), i)->is_source;
      if (isSource || whole.rank < 2 || port.shape[1] >= 0 ||
          whole.shape[1] != length)
        continue;
      part = allocateTokens(part, count);
      forSequences(whole, part, start, [](char *all, char *own, size_t bytes) {
        std::memcpy(own, all, bytes);
      });
    }
    for (const HostTensor &whole : outputs)
      results.push_back(allocateTokens(whole, count));
    check(API(mod_session_append)(session.get(), nullptr,
                                  getViews(given).data(),
                                  getViews(results).data()));
    for (auto [part, whole] : llvm::zip(results, outputViews))
      forSequences(whole, part, start, [](char *all, char *own, size_t bytes) {
        std::memcpy(all, own, bytes);
      });
  }
}
