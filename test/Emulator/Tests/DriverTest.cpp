// The driver API: what it does, and what it refuses.

#include "Harness.h"

#include <bit>
#include <thread>

namespace {

constexpr CUresult ok = CUDA_SUCCESS, invalid = CUDA_ERROR_INVALID_VALUE;

class Driver : public Harness {
protected:
  static CUstream createStream(CUstream_flags flags = CU_STREAM_NON_BLOCKING) {
    CUstream stream = nullptr;
    EXPECT_EQ(cuStreamCreate(&stream, flags), ok);
    return stream;
  }
  static CUevent record(CUstream stream) {
    CUevent event = nullptr;
    EXPECT_EQ(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), ok);
    EXPECT_EQ(cuEventRecord(event, stream), ok);
    return event;
  }
  static CUstream
  capturingStream(CUstream_flags flags = CU_STREAM_NON_BLOCKING) {
    CUstream stream = createStream(flags);
    EXPECT_EQ(
        cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
        ok);
    return stream;
  }
};

TEST_F(Driver, ErrorTexts) {
  const char *text = nullptr;
  ASSERT_EQ(cuGetErrorName(CUDA_ERROR_OUT_OF_MEMORY, &text), ok);
  EXPECT_STREQ(text, "CUDA_ERROR_OUT_OF_MEMORY");
  ASSERT_EQ(cuGetErrorString(CUDA_ERROR_OUT_OF_MEMORY, &text), ok);
  EXPECT_STREQ(text, "out of memory");
}

TEST_F(Driver, ContextsBelongToThreads) {
  std::thread([&] {
    CUcontext current = context;
    EXPECT_EQ(cuCtxGetCurrent(&current), ok);
    EXPECT_EQ(current, nullptr);
    EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_EQ(cuCtxPopCurrent_v2(&current), CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_EQ(cuCtxSetCurrent(context), ok);
    EXPECT_EQ(cuCtxSynchronize(), ok);
  }).join();
}

TEST_F(Driver, LastReleaseDestroysTheContext) {
  ASSERT_EQ(cuDevicePrimaryCtxRelease_v2(0), ok);
  EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  ASSERT_EQ(cuDevicePrimaryCtxRetain(&context, 0), ok);
  EXPECT_EQ(cuMemFree_v2(in), invalid);
}

TEST_F(Driver, OldOrMissingDevice) {
  setenv("MOD_EMULATOR_SM", "75", 1);
  int major = 0;
  ASSERT_EQ(cuDeviceGetAttribute(
                &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0),
            ok);
  EXPECT_EQ(major, 7);
  EXPECT_TRUE(
      fails(check(""), CUDA_ERROR_INVALID_PTX, "newer than the device"));
  setenv("MOD_EMULATOR_SM", "7.5", 1);
  EXPECT_TRUE(fails(check(""), invalid, "MOD_EMULATOR_SM"));

  CUdevice device = 0;
  EXPECT_EQ(cuDeviceGet(&device, 1), CUDA_ERROR_INVALID_DEVICE);
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  EXPECT_EQ(cuInit(0), CUDA_ERROR_NO_DEVICE);
  unsetenv("CUDA_VISIBLE_DEVICES");
}

TEST_F(Driver, OutOfMemoryIsNotSticky) {
  setenv("MOD_EMULATOR_MEMORY", "10000", 1);
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemAlloc_v2(&address, 4096), CUDA_ERROR_OUT_OF_MEMORY);
  ASSERT_EQ(cuMemFree_v2(in), ok);
  EXPECT_EQ(cuMemAlloc_v2(&address, 4096), ok);
  EXPECT_EQ(address % 512, 256U);
}

TEST_F(Driver, CopiesAndFills) {
  ASSERT_EQ(cuMemsetD32_v2(out, 7, 4), ok);
  ASSERT_EQ(cuMemsetD8Async(out + 4, 1, 2, nullptr), ok);
  ASSERT_EQ(cuMemcpyAsync(out + 8, in + 36, 4, nullptr), ok);
  EXPECT_EQ(output(4), (std::vector<uint32_t>{7, 0x101, 9, 7}));

  uint32_t host[2] = {};
  EXPECT_EQ(cuMemcpyHtoD_v2(out + 4092, host, 8), invalid);
  EXPECT_EQ(cuMemcpyDtoH_v2(host, reinterpret_cast<CUdeviceptr>(host), 4),
            invalid);
  EXPECT_EQ(cuMemcpyDtoD_v2(in + 4, in, 8), invalid);
  EXPECT_EQ(cuMemsetD32_v2(out + 2, 0, 1), invalid);
  EXPECT_EQ(cuMemFree_v2(out + 4), invalid);
  EXPECT_EQ(cuMemAlloc_v2(&out, 0), invalid);
}

TEST_F(Driver, KernelsReachPinnedMemoryButNotPageable) {
  void *pinned = nullptr;
  ASSERT_EQ(cuMemAllocHost_v2(&pinned, 128), ok);
  CUmemorytype type = CU_MEMORYTYPE_HOST;
  ASSERT_EQ(
      cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, in + 8),
      ok);
  EXPECT_EQ(type, CU_MEMORYTYPE_DEVICE);
  out = reinterpret_cast<CUdeviceptr>(pinned);
  ASSERT_EQ(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, out),
            ok);
  EXPECT_EQ(type, CU_MEMORYTYPE_HOST);
  ASSERT_TRUE(passes(check("st.global.b32 [%outT], %t;")));
  ASSERT_TRUE(passes(launch()));
  EXPECT_EQ(static_cast<uint32_t *>(pinned)[31], 31U);
  EXPECT_EQ(cuMemFreeHost(pinned), ok);

  uint32_t pageable[32];
  out = reinterpret_cast<CUdeviceptr>(pageable);
  EXPECT_EQ(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, out),
            invalid);
  EXPECT_EQ(launch().status, CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Driver, RefusedImages) {
  EXPECT_EQ(load("\177ELF\2\1\1").status, CUDA_ERROR_NO_BINARY_FOR_GPU);
  EXPECT_EQ(load("hello").status, CUDA_ERROR_INVALID_IMAGE);
  EXPECT_EQ(load(".version 9.1").status, CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
  EXPECT_TRUE(fails(
      load(".version 8.0 .target sm_80 .address_size 64 .extern .func f();"),
      CUDA_ERROR_INVALID_PTX, "device functions"));

  char log[100] = "";
  CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER,
                            CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  void *values[] = {log, std::bit_cast<void *>(sizeof log)};
  EXPECT_EQ(cuModuleLoadDataEx(&module, moduleAround("frob;").c_str(), 2,
                               options, values),
            CUDA_ERROR_INVALID_PTX);
  EXPECT_STREQ(log, "kernel test, PTX line 2: unknown instruction 'frob'");
}

TEST_F(Driver, RefusedLaunches) {
  ASSERT_TRUE(passes(check("")));
  void *parameters[] = {&in, &out};
  EXPECT_TRUE(fails(launch({.blocks = 0}), invalid, "blocks on axis 0"));
  EXPECT_TRUE(fails(launch({.threads = 1025}), invalid, "threads on axis 0"));
  EXPECT_EQ(cuLaunchKernel(function, 1, 65536, 1, 1, 1, 1, 0, nullptr,
                           parameters, nullptr),
            invalid);
  EXPECT_EQ(cuLaunchKernel(function, 1, 1, 1, 64, 32, 1, 0, nullptr, parameters,
                           nullptr),
            invalid);
  EXPECT_EQ(
      cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr),
      invalid);
  EXPECT_TRUE(passes(launch({.threads = 1024})));
  ASSERT_EQ(cuModuleUnload(module), ok);
  EXPECT_EQ(launch().status, CUDA_ERROR_INVALID_HANDLE);

  std::string start =
      ".version 8.0 .target sm_80 .address_size 64 .entry test() ";
  ASSERT_TRUE(passes(load(start + ".maxntid 64, 1, 1 { }")));
  EXPECT_TRUE(passes(launch({.threads = 32})));
  EXPECT_TRUE(fails(launch({.threads = 96}), invalid, "at most 64 threads"));
  ASSERT_TRUE(passes(load(start + ".reqntid 64 { }")));
  EXPECT_TRUE(fails(launch({.threads = 32}), invalid, ".reqntid"));
}

TEST_F(Driver, ParametersInOneBuffer) {
  ASSERT_TRUE(passes(check("st.global.b32 [%out], 5;")));
  CUdeviceptr buffer[] = {in, out};
  size_t size = sizeof buffer;
  void *extra[] = {std::bit_cast<void *>(uintptr_t{1}), buffer,
                   std::bit_cast<void *>(uintptr_t{2}), &size, nullptr};
  ASSERT_EQ(
      cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, extra),
      ok);
  EXPECT_EQ(output(1)[0], 5U);
}

TEST_F(Driver, SharedMemoryOptIn) {
  constexpr int fixed = 4096, plain = 49152 - fixed, most = 101376 - fixed;
  ASSERT_TRUE(passes(check("")));
  EXPECT_TRUE(passes(launch({.sharedBytes = plain})));
  EXPECT_TRUE(
      fails(launch({.sharedBytes = plain + 1}), invalid, "cuFuncSetAttribute"));
  EXPECT_EQ(cuFuncSetAttribute(function,
                               CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                               most + 1),
            invalid);
  EXPECT_EQ(cuFuncSetAttribute(function,
                               CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                               most),
            ok);
  EXPECT_TRUE(passes(launch({.sharedBytes = most})));
}

TEST_F(Driver, Events) {
  CUevent start = nullptr, end = nullptr;
  ASSERT_EQ(cuEventCreate(&start, 0), ok);
  ASSERT_EQ(cuEventCreate(&end, 0), ok);
  ASSERT_EQ(cuEventRecord(start, nullptr), ok);
  float elapsed = -1;
  EXPECT_EQ(cuEventElapsedTime(&elapsed, start, end),
            CUDA_ERROR_INVALID_HANDLE);
  ASSERT_EQ(cuEventRecord(end, nullptr), ok);
  EXPECT_EQ(cuEventElapsedTime(&elapsed, start, end), ok);
  EXPECT_GE(elapsed, 0);
  EXPECT_EQ(cuEventDestroy_v2(end), ok);
  EXPECT_EQ(cuEventQuery(end), CUDA_ERROR_INVALID_HANDLE);
}

TEST_F(Driver, GraphsReplayWhatWasCaptured) {
  ASSERT_TRUE(passes(check("red.global.add.u32 [%in], 1;")));
  CUstream stream = capturingStream();
  ASSERT_TRUE(passes(launch({}, stream)));
  ASSERT_EQ(cuMemcpyDtoDAsync_v2(out, in, 4, stream), ok);
  in = 0; // The graph holds the parameters' values, not their addresses.
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  ASSERT_EQ(cuStreamEndCapture(stream, &graph), ok);
  ASSERT_EQ(cuGraphInstantiateWithFlags(&executable, graph, 0), ok);
  ASSERT_EQ(cuGraphDestroy(graph), ok);
  ASSERT_EQ(cuCtxSynchronize(), ok);
  ASSERT_EQ(cuGraphLaunch(executable, stream), ok);
  ASSERT_EQ(cuStreamSynchronize(stream), ok);
  ASSERT_EQ(cuGraphLaunch(executable, nullptr), ok);
  EXPECT_EQ(output(1)[0], 64U);
  EXPECT_EQ(counter("graph_launches"), 2U);
  ASSERT_EQ(cuModuleUnload(module), ok);
  EXPECT_EQ(cuGraphLaunch(executable, stream), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_EQ(cuGraphExecDestroy(executable), ok);
}

TEST_F(Driver, IllegalCallsInvalidateACapture) {
  constexpr CUresult unsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                     invalidated = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  CUgraph graph = nullptr;
  EXPECT_EQ(cuStreamBeginCapture_v2(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL),
            unsupported);

  CUstream stream = capturingStream();
  EXPECT_EQ(cuStreamSynchronize(stream), unsupported);
  EXPECT_EQ(cuMemsetD8Async(out, 0, 1, stream), invalidated);
  EXPECT_EQ(cuStreamEndCapture(stream, &graph), invalidated);
  EXPECT_EQ(cuStreamEndCapture(stream, &graph), CUDA_ERROR_ILLEGAL_STATE);

  stream = capturingStream();
  EXPECT_EQ(cuMemFree_v2(in), unsupported);
  EXPECT_EQ(cuStreamEndCapture(stream, &graph), invalidated);

  stream = capturingStream(CU_STREAM_DEFAULT);
  EXPECT_EQ(cuMemsetD8_v2(out, 0, 1), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  EXPECT_EQ(cuStreamEndCapture(stream, &graph), invalidated);

  CUevent outside = record(nullptr);
  stream = capturingStream();
  EXPECT_EQ(cuStreamWaitEvent(stream, outside, 0),
            CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  EXPECT_EQ(cuStreamEndCapture(stream, &graph), invalidated);

  stream = capturingStream();
  EXPECT_EQ(cuEventSynchronize(outside), unsupported);
  EXPECT_EQ(cuStreamEndCapture(stream, &graph), invalidated);
}

TEST_F(Driver, LegalCallsLeaveACapture) {
  CUstream stream = capturingStream();
  CUevent inside = record(stream);
  EXPECT_EQ(cuStreamWaitEvent(stream, inside, 0), ok);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  ASSERT_EQ(cuThreadExchangeStreamCaptureMode(&mode), ok);
  EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_EQ(cuMemAlloc_v2(&out, 4), ok);
  ASSERT_EQ(cuThreadExchangeStreamCaptureMode(&mode), ok);
  CUgraph graph = nullptr;
  EXPECT_EQ(cuStreamEndCapture(stream, &graph), ok);
  EXPECT_EQ(cuEventQuery(inside), CUDA_ERROR_CAPTURED_EVENT);
}

TEST_F(Driver, GraphsHoldRawAddresses) {
  ASSERT_TRUE(passes(check("st.global.b32 [%outT], 1;")));
  CUstream stream = capturingStream();
  ASSERT_TRUE(passes(launch({}, stream)));
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  ASSERT_EQ(cuStreamEndCapture(stream, &graph), ok);
  ASSERT_EQ(cuGraphInstantiateWithFlags(&executable, graph, 0), ok);
  ASSERT_EQ(cuMemFree_v2(out), ok);
  ASSERT_EQ(cuMemAlloc_v2(&out, words * 4), ok);
  EXPECT_TRUE(
      fails(outcomeOf([&] { return cuGraphLaunch(executable, stream); }),
            CUDA_ERROR_ILLEGAL_ADDRESS, "the allocation was freed"));
}

TEST_F(Driver, UploadsFromPageableMemoryOutlastTheCall) {
  auto read = [&](CUstream_flags flags, bool waits) {
    reset();
    EXPECT_TRUE(passes(check("ld.global.b32 %r0, [%inT];")));
    EXPECT_EQ(waits ? cuStreamSynchronize(nullptr) : ok, ok);
    return launch({}, createStream(flags));
  };
  EXPECT_TRUE(passes(read(CU_STREAM_DEFAULT, false)));
  EXPECT_TRUE(passes(read(CU_STREAM_NON_BLOCKING, true)));
  EXPECT_TRUE(fails(read(CU_STREAM_NON_BLOCKING, false), failed,
                    "race on a global read"));
}

TEST_F(Driver, StreamsThatShareMemoryNeedAnOrder) {
  auto write = [&](CUstream stream) {
    return outcomeOf([&] { return cuMemsetD8Async(in, 0, 4, stream); });
  };
  CUstream first = createStream(), second = createStream();
  ASSERT_TRUE(passes(check("ld.global.b32 %r0, [%inT];")));
  ASSERT_EQ(cuCtxSynchronize(), ok);
  EXPECT_TRUE(passes(launch({}, first)));
  EXPECT_TRUE(passes(launch({}, second)));
  EXPECT_TRUE(fails(write(second), failed, "race on a write"));

  CUevent event = record(first);
  ASSERT_EQ(cuStreamDestroy_v2(first), ok);
  EXPECT_EQ(cuEventRecord(event, first), CUDA_ERROR_INVALID_HANDLE);
  ASSERT_EQ(cuStreamWaitEvent(second, event, 0), ok);
  EXPECT_TRUE(passes(write(second)));
  EXPECT_TRUE(fails(write(nullptr), failed, "race on a write"));
  ASSERT_EQ(cuEventSynchronize(record(second)), ok);
  EXPECT_TRUE(passes(write(nullptr)));
}

} // namespace
