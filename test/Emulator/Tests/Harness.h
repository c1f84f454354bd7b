// The fixture of the emulator's tests: a fresh context, and small kernels.

#ifndef MOD_EMULATOR_TESTS_HARNESS_H
#define MOD_EMULATOR_TESTS_HARNESS_H

#include "DriverApi.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

struct Shape {
  unsigned blocks = 1, threads = 32, sharedBytes = 0;
};

constexpr Shape oneThread = {.threads = 1}, twoWarps = {.threads = 64},
                twoBlocks = {.blocks = 2};

/// The arguments of cuTensorMapEncodeTiled. The rank is that of `sizes`.
struct Tensor {
  CUdeviceptr base = 0;
  std::vector<cuuint64_t> sizes, strides;
  std::vector<cuuint32_t> box;
  CUtensorMapDataType type = CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMapFloatOOBfill fill = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  CUtensorMapInterleave interleave = CU_TENSOR_MAP_INTERLEAVE_NONE;
  CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  cuuint32_t elementStride = 1;
};

/// A status, and what the emulator printed along with it.
struct Outcome {
  CUresult status;
  std::string message;
};

/// The status of most faults.
constexpr CUresult failed = CUDA_ERROR_LAUNCH_FAILED;

Outcome outcomeOf(const std::function<CUresult()> &call);
testing::AssertionResult passes(const Outcome &outcome);
testing::AssertionResult fails(const Outcome &outcome, CUresult status,
                               const std::string &text);

/// Wraps `body`, which starts on line 2, as the kernel `test`. It finds:
///
///   %t, %b         the thread's and the block's index
///   %in, %out      two buffers of `Harness::words` words
///   %inT, %outT    the same, plus 4 * %t
///   %s, %sT        4,096 bytes of shared memory, and the same plus 4 * %t
///   %p<8>, %h<8>, %r<32>, %d<8>    registers of 1, 16, 32 and 64 bits
///
/// From sm_90 on, %map is the generic address of a third parameter, `map`.
std::string moduleAround(const std::string &body,
                         const std::string &target = "sm_80");

class Harness : public testing::Test {
protected:
  static constexpr size_t words = 1024;

  void SetUp() override;
  void TearDown() override;

  /// Clears any fault and the counters. Afterwards in[i] is i, and `out` is
  /// uninitialised.
  void reset();
  Outcome load(const std::string &text);
  Outcome launch(Shape shape = {}, CUstream stream = nullptr);
  /// Loads the module around `body`.
  Outcome check(const std::string &body) {
    return load(moduleAround(body, target));
  }
  /// Also launches it.
  Outcome resume(const std::string &body, Shape shape = {});
  /// The same after a reset.
  Outcome run(const std::string &body, Shape shape = {});

  std::vector<uint32_t> output(size_t count) const;
  /// The counters' file, and one number from it.
  std::string counters();
  uint64_t counter(const std::string &name);

  CUcontext context = nullptr;
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  CUdeviceptr in = 0, out = 0;
  std::string target = "sm_80";
  CUtensorMap map = {};
};

/// The same on an sm_90 device, with kernels for sm_90a.
class HopperHarness : public Harness {
protected:
  void SetUp() override;

  /// Resets, and then replaces `in` by these values and `out` by this many
  /// uninitialised bytes.
  template <typename T>
  void resetTo(const std::vector<T> &values, size_t outBytes) {
    reset();
    size_t bytes = values.size() * sizeof(T);
    ASSERT_EQ(cuMemAlloc_v2(&in, bytes), CUDA_SUCCESS);
    ASSERT_EQ(cuMemAlloc_v2(&out, outBytes), CUDA_SUCCESS);
    ASSERT_EQ(cuMemcpyHtoD_v2(in, values.data(), bytes), CUDA_SUCCESS);
  }
  /// Sets `map`.
  Outcome encode(const Tensor &tensor);
};

/// PTX that polls the mbarrier until the phase of that parity is complete.
std::string waitFor(const std::string &mbarrier, const std::string &parity);

#endif // MOD_EMULATOR_TESTS_HARNESS_H
