// Streams and events. The default stream is taken to be non-blocking, like the others.
#include <atomic>
#include <thread>

#include "base/system.hpp"
#include "simulated/driver/objects.hpp"

namespace braid::simulated {
namespace {

cudaStream_t makeStream() {
  auto* stream = make<CUstream_st>();
  stream->serial = lasting<Objects<CUstream_st>>().size();
  return stream;
}

Queue& queueOf(cudaStream_t handle) {
  CUstream_st& stream = streamAt(handle);
  require(stream.capture.graph == nullptr, "the stream is being captured", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return stream.queue;
}

void recordEvent(cudaEvent_t event, cudaStream_t handle) {
  CUstream_st& stream = streamAt(handle);
  owned(event).capture = stream.capture;
  if (stream.capture.graph == nullptr) stream.queue.submit(recordOf(event));
}

/// A stream may wait for an event of another context.
void waitForEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
  CapturePoint& point = streamAt(handle).capture;
  const CapturePoint& recorded = live(event).capture;
  const bool isExternal = flags == cudaEventWaitExternal;
  require(!isExternal || point.graph != nullptr, "only a capture has external events", CUDA_ERROR_ILLEGAL_STATE);
  require(isExternal || point.graph == nullptr || point.graph == recorded.graph, "the event is not of this capture",
          CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  if (!isExternal && recorded.graph != nullptr) {
    point.graph = recorded.graph;
    return addDependencies(point, recorded.nodes);
  }
  enqueue(handle, CU_GRAPH_NODE_TYPE_WAIT_EVENT,
          [event] { return Work{[isReached = event->isReached] { return *isReached; }}; });
}

void waitForValue(cudaStream_t stream, CUdeviceptr address, uint32_t value, unsigned flags) {
  requireStream(stream);
  require(flags == CU_STREAM_WAIT_VALUE_GEQ, "that comparison is not simulated");
  const auto read = readerOf(reinterpret_cast<const uint32_t*>(address));  // NOLINT(*-int-to-ptr)
  enqueue(stream, CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
          [=] { return Work{[=] { return static_cast<int32_t>(read() - value) >= 0; }}; });
}

}  // namespace

CUstream_st& streamAt(cudaStream_t stream) {
  if (stream != nullptr) return owned(stream);
  cudaStream_t& byDefault = lasting<std::map<unsigned long long, cudaStream_t>>()[currentContext().id];
  if (byDefault == nullptr) byDefault = makeStream();
  return *byDefault;
}

void requireStream(cudaStream_t stream) { streamAt(stream); }

void enqueue(cudaStream_t stream, CUgraphNodeType type, MakeWork make) {
  CUstream_st& own = streamAt(stream);
  own.capture.graph != nullptr ? capture(own.capture, type, std::move(make)) : own.queue.submit(make());
}

void enqueueAction(cudaStream_t stream, std::function<void()> action) {
  enqueue(stream, CU_GRAPH_NODE_TYPE_MEMCPY, [action = std::move(action)] {
    return Work{[action] {
      action();
      return true;
    }};
  });
}

void awaitStream(cudaStream_t stream) {
  if (streamAt(stream).capture.graph == nullptr) queueOf(stream).await();
}

Work recordOf(cudaEvent_t event) {
  event->isReached = std::make_shared<bool>(false);
  return {[isReached = event->isReached] { return *isReached = true; }};
}

/// The function may block, so it gets a thread of its own unless kernels are only recorded.
Work callOnHost(cudaHostFn_t function, void* argument) {
  return {[=, hasReturned = std::shared_ptr<std::atomic<bool>>()]() mutable {
    if (!runsKernels()) {
      function(argument);
      return true;
    }
    if (!hasReturned) {
      hasReturned = std::make_shared<std::atomic<bool>>(false);
      startThread("simulated-host", [=] {
        function(argument);
        hasReturned->store(true, std::memory_order_release);
      }).detach();
    }
    return hasReturned->load(std::memory_order_acquire);
  }};
}

void addStreamFunctions(gpu::Driver& table) {
  SIMULATE(cudaStreamCreateWithFlags, [](cudaStream_t* stream, unsigned) { *stream = makeStream(); });
  SIMULATE(cudaStreamDestroy, [](cudaStream_t stream) { owned(stream).isDestroyed = true; });
  SIMULATE(cudaStreamQuery, [](cudaStream_t stream) {
    if (!queueOf(stream).isEmpty()) throw Refusal{cudaErrorNotReady};
  });
  SIMULATE(cudaStreamSynchronize, [](cudaStream_t stream) { queueOf(stream).await(); });
  SIMULATE(cudaDeviceSynchronize, [] { awaitContext(currentContext()); });
  SIMULATE(cuStreamGetId, [](cudaStream_t stream, unsigned long long* id) { *id = streamAt(stream).serial; });
  SIMULATE(cuStreamWaitValue32, [](auto... arguments) { waitForValue(arguments...); });
  SIMULATE(cudaLaunchHostFunc, [](cudaStream_t stream, cudaHostFn_t function, void* argument) {
    enqueue(stream, CU_GRAPH_NODE_TYPE_HOST, [=] { return callOnHost(function, argument); });
  });

  SIMULATE(cudaEventCreateWithFlags, [](cudaEvent_t* event, unsigned) { *event = make<CUevent_st>(); });
  SIMULATE(cudaEventDestroy, [](cudaEvent_t event) { owned(event).isDestroyed = true; });
  SIMULATE(cudaEventQuery, [](cudaEvent_t event) {
    require(owned(event).capture.graph == nullptr, "its latest record was captured", CUDA_ERROR_CAPTURED_EVENT);
    if (!*event->isReached) throw Refusal{cudaErrorNotReady};
  });
  SIMULATE(cudaEventRecord, [](auto... arguments) { recordEvent(arguments...); });
  SIMULATE(cudaStreamWaitEvent, [](auto... arguments) { waitForEvent(arguments...); });
}

}  // namespace braid::simulated
