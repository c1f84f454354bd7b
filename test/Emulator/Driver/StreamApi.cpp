// Driver calls for streams, events and graphs.

#include "Driver/Device.h"

#include <ctime>

using namespace emu;

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  return call(Needs::Context, [&](Device &device) {
    require(flags <= CU_STREAM_NON_BLOCKING, "known flags");
    output(stream) =
        device.context.streams.add({.number = device.context.streamCount++,
                                    .blocking = flags == CU_STREAM_DEFAULT});
  });
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  return call(Needs::Context,
              [&](Device &device) { device.context.streams.remove(stream); });
}

static void await(Context &context, CUstream stream) {
  context.refuseIfCapturing(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  context.refuseDuringCapture();
  context.host = context.getClock(stream);
}

static void await(Context &context, CUevent handle) {
  const Event &event = context.events[handle];
  if (event.capturedOn)
    fail(CUDA_ERROR_CAPTURED_EVENT, "the event was recorded in a capture");
  context.refuseDuringCapture();
  context.host.merge(event.clock);
}

CUresult cuStreamQuery(CUstream stream) {
  return call(Needs::Context,
              [&](Device &device) { await(device.context, stream); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call(Needs::Context, [&](Device &device) {
    await(device.context, stream);
    device.noteSynchronization();
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent handle, unsigned flags) {
  return call(Needs::Context, [&](Device &device) {
    require(flags == 0, "no flags");
    Context &context = device.context;
    const Event &event = context.events[handle];
    Capture *capture = context.captureOn(stream);
    if (event.capturedOn && (!capture || event.capturedOn != stream))
      fail(CUDA_ERROR_NOT_SUPPORTED, "the event was recorded in a capture, "
                                     "which only its own stream may continue");
    if (capture && event.milliseconds) {
      capture->invalidated = true;
      fail(CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
           "a capturing stream would wait for work outside its capture");
    }
    context.getStream(stream).clock.merge(event.clock);
  });
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  return call(Needs::Context, [&](Device &device) {
    require(flags < 8, "known flags");
    output(event) = device.context.events.add(
        {.timed = !(flags & CU_EVENT_DISABLE_TIMING)});
  });
}

CUresult cuEventDestroy_v2(CUevent event) {
  return call(Needs::Context,
              [&](Device &device) { device.context.events.remove(event); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
  return call(Needs::Context, [&](Device &device) {
    Event &event = device.context.events[handle];
    if (device.context.captureOn(stream)) {
      event = {.timed = event.timed, .capturedOn = stream};
      return;
    }
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC, &now);
    event = {.timed = event.timed,
             .milliseconds = static_cast<double>(now.tv_sec) * 1e3 +
                             static_cast<double>(now.tv_nsec) / 1e6,
             .clock = device.context.getClock(stream)};
  });
}

CUresult cuEventQuery(CUevent event) {
  return call(Needs::Context,
              [&](Device &device) { await(device.context, event); });
}

CUresult cuEventSynchronize(CUevent event) {
  return call(Needs::Context, [&](Device &device) {
    await(device.context, event);
    device.noteSynchronization();
  });
}

CUresult cuEventElapsedTime_v2(float *milliseconds, CUevent start,
                               CUevent end) {
  return call(Needs::Context, [&](Device &device) {
    auto timeOf = [&](CUevent handle) {
      const Event &event = device.context.events[handle];
      if (!event.timed || !event.milliseconds)
        fail(CUDA_ERROR_INVALID_HANDLE,
             "expected a recorded event with timing");
      return *event.milliseconds;
    };
    output(milliseconds) = static_cast<float>(timeOf(end) - timeOf(start));
  });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
  return call(Needs::Context, [&](Device &device) {
    require(mode >= 0 && mode <= CU_STREAM_CAPTURE_MODE_RELAXED,
            "a capture mode");
    if (std::bit_cast<uintptr_t>(stream) <= 2)
      fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
           "a default stream cannot be captured");
    if (device.context.captureOn(stream))
      fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
    device.context.streams[stream].capture = Capture{mode, currentThread()};
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  return call(Needs::Context, [&](Device &device) {
    output(graph) = nullptr;
    Capture *active = device.context.captureOn(stream);
    if (!active)
      fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    Capture capture = std::move(*active);
    device.context.streams[stream].capture.reset();
    if (capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        capture.thread != currentThread())
      fail(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
           "another thread began the capture");
    if (capture.invalidated)
      fail(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    *graph = device.context.graphs.add(std::move(capture.graph));
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return call(Needs::Context, [&](Device &device) {
    const Capture *capture = device.context.captureOn(stream);
    output(status) = !capture ? CU_STREAM_CAPTURE_STATUS_NONE
                     : capture->invalidated
                         ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                         : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  return call(Needs::Init, [&](Device &) {
    require(mode && *mode >= 0 && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED,
            "a capture mode");
    std::swap(*mode, threadCaptureMode());
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags) {
  return call(Needs::Context, [&](Device &device) {
    require(flags == 0, "no flags");
    output(executable) =
        device.context.executables.add(device.context.graphs[graph]);
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return call(Needs::Context, [&](Device &device) {
    device.context.refuseIfCapturing(stream,
                                     CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    const Graph &graph = device.context.executables[executable];
    ++device.counters.graphLaunches;
    device.submit(stream, [&] {
      for (const Work &work : graph)
        work();
    });
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call(Needs::Context,
              [&](Device &device) { device.context.graphs.remove(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return call(Needs::Context, [&](Device &device) {
    device.context.executables.remove(executable);
  });
}
