// The fixture of the emulator's tests: a fresh context, and small kernels.

#ifndef MOD_EMULATOR_TESTS_HARNESS_H
#define MOD_EMULATOR_TESTS_HARNESS_H

#include "DriverApi.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

struct Shape {
  unsigned blocks = 1, threads = 32, sharedBytes = 0;
};

/// A status, and what the emulator printed along with it.
struct Outcome {
  CUresult status;
  std::string message;
};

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
std::string moduleAround(const std::string &body);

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
  /// Resets, loads and launches.
  Outcome run(const std::string &body, Shape shape = {});
  Outcome check(const std::string &body) { return load(moduleAround(body)); }

  std::vector<uint32_t> output(size_t count) const;
  /// The counters' file, and one number from it.
  std::string counters();
  uint64_t counter(const std::string &name);

  CUcontext context = nullptr;
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  CUdeviceptr in = 0, out = 0;
};

#endif // MOD_EMULATOR_TESTS_HARNESS_H
