// The fixture of the emulator's tests.

#include "Harness.h"

#include <unistd.h>

#include <bit>
#include <fstream>
#include <numeric>

Outcome outcomeOf(const std::function<CUresult()> &call) {
  testing::internal::CaptureStderr();
  CUresult status = call();
  return {status, testing::internal::GetCapturedStderr()};
}

testing::AssertionResult passes(const Outcome &outcome) {
  return testing::AssertionResult(outcome.status == CUDA_SUCCESS &&
                                  outcome.message.empty())
         << "status " << outcome.status << ": " << outcome.message;
}

testing::AssertionResult fails(const Outcome &outcome, CUresult status,
                               const std::string &text) {
  return testing::AssertionResult(outcome.status == status &&
                                  outcome.message.find(text) !=
                                      std::string::npos)
         << "status " << outcome.status << ": " << outcome.message;
}

std::string moduleAround(const std::string &body, const std::string &target) {
  bool hasMap = target.starts_with("sm_9");
  return ".version 8.3 .target " + target +
         " .address_size 64 "
         ".extern .shared .align 16 .b8 dynamic[]; "
         ".const .align 4 .u32 table[4] = {5, 6, 7}; "
         ".visible .entry test(.param .u64 in, .param .u64 out" +
         (hasMap ? ", .param .align 64 .b8 map[128]) { .reg .b64 %map; "
                   "cvta.param.u64 %map, map; "
                 : ") { ") +
         ".reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<32>, %t, %b, %s, "
         "%sT; "
         ".reg .b64 %d<8>, %in, %out, %inT, %outT; "
         ".shared .align 16 .b8 tile[4096]; "
         "mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; "
         "ld.param.u64 %in, [in]; mad.wide.u32 %inT, %t, 4, %in; "
         "ld.param.u64 %out, [out]; mad.wide.u32 %outT, %t, 4, %out; "
         "mov.u32 %s, tile; mad.lo.u32 %sT, %t, 4, %s;\n" +
         body + "\nret; }";
}

void Harness::SetUp() {
  ASSERT_EQ(cuInit(0), CUDA_SUCCESS);
  ASSERT_EQ(cuDevicePrimaryCtxRetain(&context, 0), CUDA_SUCCESS);
  ASSERT_EQ(cuCtxPushCurrent_v2(context), CUDA_SUCCESS);
  reset();
}

void Harness::TearDown() {
  for (const char *name :
       {"MOD_EMULATOR_SM", "MOD_EMULATOR_MEMORY", "MOD_EMULATOR_STEP_LIMIT"})
    unsetenv(name);
  EXPECT_EQ(cuCtxPopCurrent_v2(nullptr), CUDA_SUCCESS);
  EXPECT_EQ(cuDevicePrimaryCtxRelease_v2(0), CUDA_SUCCESS);
}

void Harness::reset() {
  ASSERT_EQ(cuDevicePrimaryCtxReset_v2(0), CUDA_SUCCESS);
  std::vector<uint32_t> values(words);
  std::iota(values.begin(), values.end(), 0);
  ASSERT_EQ(cuMemAlloc_v2(&in, words * 4), CUDA_SUCCESS);
  ASSERT_EQ(cuMemAlloc_v2(&out, words * 4), CUDA_SUCCESS);
  ASSERT_EQ(cuMemcpyHtoD_v2(in, values.data(), words * 4), CUDA_SUCCESS);
}

Outcome Harness::load(const std::string &text) {
  return outcomeOf([&] {
    CUresult status = cuModuleLoadData(&module, text.c_str());
    return status == CUDA_SUCCESS
               ? cuModuleGetFunction(&function, module, "test")
               : status;
  });
}

Outcome Harness::launch(Shape shape, CUstream stream) {
  void *parameters[] = {&in, &out, &map};
  return outcomeOf([&] {
    return cuLaunchKernel(function, shape.blocks, 1, 1, shape.threads, 1, 1,
                          shape.sharedBytes, stream, parameters, nullptr);
  });
}

Outcome Harness::resume(const std::string &body, Shape shape) {
  Outcome loaded = check(body);
  return loaded.status == CUDA_SUCCESS ? launch(shape) : loaded;
}

Outcome Harness::run(const std::string &body, Shape shape) {
  reset();
  return resume(body, shape);
}

std::vector<uint32_t> Harness::output(size_t count) const {
  std::vector<uint32_t> values(count);
  EXPECT_EQ(cuMemcpyDtoH_v2(values.data(), out, count * 4), CUDA_SUCCESS);
  return values;
}

std::string Harness::counters() {
  std::string path = testing::TempDir() + "emulator-counters-" +
                     std::to_string(getpid()),
              text;
  setenv("MOD_EMULATOR_COUNTERS", path.c_str(), 1);
  EXPECT_EQ(cuCtxSynchronize(), CUDA_SUCCESS);
  unsetenv("MOD_EMULATOR_COUNTERS");
  std::getline(std::ifstream(path), text, '\0');
  std::remove(path.c_str());
  return text;
}

uint64_t Harness::counter(const std::string &name) {
  std::string text = counters(), key = '"' + name + "\": ";
  return std::stoull(text.substr(text.find(key)).substr(key.size()));
}

void HopperHarness::SetUp() {
  setenv("MOD_EMULATOR_SM", "90", 1);
  target = "sm_90a";
  Harness::SetUp();
}

Outcome HopperHarness::encode(const Tensor &tensor) {
  std::vector<cuuint32_t> steps(tensor.sizes.size(), tensor.elementStride);
  return outcomeOf([&] {
    return cuTensorMapEncodeTiled(
        &map, tensor.type, tensor.sizes.size(),
        std::bit_cast<void *>(tensor.base), tensor.sizes.data(),
        tensor.strides.data(), tensor.box.data(), steps.data(),
        tensor.interleave, tensor.swizzle, tensor.promotion, tensor.fill);
  });
}

std::string waitFor(const std::string &mbarrier, const std::string &parity) {
  return "{ .reg .pred %done; poll: mbarrier.try_wait.parity.shared.b64 %done, "
         "[" +
         mbarrier + "], " + parity + "; @!%done bra.uni poll; }";
}
