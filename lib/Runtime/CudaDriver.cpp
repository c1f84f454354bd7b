//===- CudaDriver.cpp - NVIDIA's driver, found at run time ----------------===//

#include "CudaDriver.h"

#include "Failure.h"

#include <cstdlib>
#include <dlfcn.h>

using namespace mod::runtime;
using namespace mod::runtime::cuda;

/// The driver starts threads of its own, so it is never closed.
static void *openDriver() {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library)
    fail(MOD_UNSUPPORTED_DEVICE,
         "the library needs NVIDIA's driver, or else compile it with "
         "--target=cpu: ",
         dlerror());
  return library;
}

void *cuda::findSymbol(const char *name) {
  static void *const library = openDriver();
  void *address = dlsym(library, name);
  if (!address)
    fail(MOD_UNSUPPORTED_DEVICE, "NVIDIA's driver is too old: it lacks ", name);
  return address;
}

const Driver &cuda::getDriver() {
  static const Driver driver;
  return driver;
}

static std::string getErrorName(int result) {
  const char *name = nullptr;
  getDriver().getErrorName.unchecked(result, &name);
  return name ? name : "error " + std::to_string(result);
}

bool cuda::isFault(int result) {
  return result == CUDA_ERROR_ILLEGAL_ADDRESS ||
         result == CUDA_ERROR_LAUNCH_TIMEOUT ||
         (CUDA_ERROR_HARDWARE_STACK_ERROR <= result &&
          result <= CUDA_ERROR_LAUNCH_FAILED);
}

bool cuda::areLaunchesBlocking() {
  const char *setting = std::getenv("CUDA_LAUNCH_BLOCKING");
  return setting && std::string_view(setting) == "1";
}

void cuda::check(int result, std::string_view what, std::string_view log) {
  if (isFault(result) && !areLaunchesBlocking())
    log = "set CUDA_LAUNCH_BLOCKING=1 to learn which kernel";
  if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
    fail(MOD_UNSUPPORTED_DEVICE,
         "NVIDIA's driver is too old: the library needs one for CUDA 12.0");
  if (result != CUDA_SUCCESS)
    fail(result == CUDA_ERROR_OUT_OF_MEMORY ? MOD_OUT_OF_MEMORY
                                            : MOD_DEVICE_ERROR,
         what, " failed with ", getErrorName(result), log.empty() ? "" : ": ",
         log);
}

Context::Context() {
  if (int result = driver.init.unchecked(0); result != CUDA_SUCCESS)
    fail(MOD_UNSUPPORTED_DEVICE,
         "NVIDIA's driver finds no usable GPU: ", getErrorName(result));
  CUctx_st *current = nullptr;
  driver.getCurrentContext(&current);
  if (current)
    driver.getCurrentDevice(&device);
  else
    driver.getDevice(&device, 0);
  driver.retainContext(&handle, device);
}

Context::~Context() { driver.releaseContext.unchecked(device); }

int Context::getAttribute(int attribute) const {
  int value = 0;
  driver.getDeviceAttribute(&value, attribute, device);
  return value;
}

Scope::~Scope() {
  CUctx_st *popped = nullptr;
  if (result == CUDA_SUCCESS)
    driver.popContext.unchecked(&popped);
}

void Buffer::release() {
  if (!address)
    return;
  Scope scope(context);
  context.driver.synchronizeContext.unchecked();
  context.driver.free.unchecked(address);
  address = 0;
  length = 0;
}

void Buffer::reserve(size_t bytes, const char *purpose) {
  if (bytes <= length)
    return;
  release();
  Address allocated = 0;
  int result = context.driver.allocate.unchecked(&allocated, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    fail(MOD_OUT_OF_MEMORY, "cannot allocate ", bytes, " bytes of ", purpose,
         " on the GPU");
  check(result, context.driver.allocate.name);
  address = allocated;
  length = bytes;
}
