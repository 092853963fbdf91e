#include "executor/cuda/host/stream_order.hpp"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

namespace braid::gpu {
namespace {

constexpr size_t kRememberedGraphs = 64;

}  // namespace

Capture Capture::of(cudaStream_t stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  Capture capture;
  const CUgraphNode* nodes = nullptr;
  size_t count = 0;
  CUresult result = driver().cuStreamGetCaptureInfo(stream, &status, &capture.id, &capture.graph, &nodes, &count);
  // This version of the function, which older drivers have too, cannot list a programmatic edge that the user has made.
  if (result == CUDA_ERROR_LOSSY_QUERY) {
    count = 0;
    result = driver().cuStreamGetCaptureInfo(stream, &status, &capture.id, &capture.graph, nullptr, nullptr);
  }
  check(result, "use the stream");
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return {};
  if (count > 0) capture.last = nodes[0];
  return capture;
}

StreamOrder::StreamOrder(const Context& context, EnqueueLock& enqueueLock, uint32_t* completedBlocks, bool graphMixing)
    : context_(context),
      enqueueLock_(enqueueLock),
      completedBlocks_(completedBlocks),
      graphMixing_(graphMixing),
      idle_(makeEvent()) {}

StreamOrder::Graph* StreamOrder::find(const Capture& capture) {
  const auto found = std::ranges::find(graphs_, capture.id, &Graph::id);
  return found == graphs_.end() ? nullptr : &*found;
}

bool StreamOrder::enter(cudaStream_t stream, const Capture& capture, bool holdsOnlyKernels) {
  if (!capture && usesEvent_) {
    check(driver().cudaStreamWaitEvent(stream, idle_.get(), cudaEventWaitDefault), "order the stream");
    return false;
  }
  if (!capture) {
    unsigned long long id = 0;
    check(driver().cuStreamGetId(stream, &id), "identify the stream");
    if (hasLaunched_ && id != lastStream_) awaitCounter(stream);
    lastStream_ = id;
    hasLaunched_ = true;
    return true;
  }
  if (Graph* graph = find(capture)) {
    if (graph->stream != stream && graph->last != nullptr && graph->last != capture.last) {
      check(driver().cuStreamUpdateCaptureDependencies(stream, &graph->last, 1, CU_STREAM_ADD_CAPTURE_DEPENDENCIES),
            "order the captured stream");
    }
    graph->stream = stream;
    return false;
  }
  const bool hasEvents = graphMixing_ && !holdsOnlyKernels;
  if (hasEvents) {
    switchToEvent();
    check(driver().cudaStreamWaitEvent(stream, idle_.get(), cudaEventWaitExternal), "order the graph");
  }
  if (graphs_.size() == kRememberedGraphs) graphs_.pop_back();
  graphs_.push_front({capture.id, stream, hasEvents});
  return false;
}

void StreamOrder::leave(cudaStream_t stream, const Capture& capture) {
  if (!capture) {
    if (usesEvent_) check(driver().cudaEventRecord(idle_.get(), stream), "order the stream");
    return;
  }
  Graph& graph = *find(capture);
  CUgraphNode before = std::exchange(graph.last, Capture::of(stream).last);
  if (!graph.hasEvents || graph.last == before) return;
  // The graph has one node that records the event, which moves behind each new call. That node is on a side branch, so
  // the user's next kernel does not wait for it.
  if (graph.record == nullptr) {
    check(driver().cudaGraphAddEventRecordNode(&graph.record, capture.graph, &graph.last, 1, idle_.get()),
          "order the graph");
  } else {
    check(driver().cuGraphAddDependencies(capture.graph, &graph.last, &graph.record, 1), "order the graph");
    check(driver().cuGraphRemoveDependencies(capture.graph, &before, &graph.record, 1), "order the graph");
  }
}

void StreamOrder::awaitCounter(cudaStream_t stream) const {
  // CU_STREAM_WAIT_VALUE_GEQ compares cyclically, so the counter may wrap around.
  check(driver().cuStreamWaitValue32(stream, reinterpret_cast<CUdeviceptr>(completedBlocks_), expectedBlocks_,
                                     CU_STREAM_WAIT_VALUE_GEQ),
        "order the stream");
}

void StreamOrder::switchToEvent() {
  if (usesEvent_) return;
  const SetupScope scope(context_);
  const Stream stream = makeStream();
  const auto lock = enqueueLock_.acquire();
  if (hasLaunched_) awaitCounter(stream.get());
  check(driver().cudaEventRecord(idle_.get(), stream.get()), "record an event");
  usesEvent_ = true;
}

void StreamOrder::awaitIdle() {
  if (!hasLaunched_ && !usesEvent_) return;
  switchToEvent();
  while (driver().cudaEventQuery(idle_.get()) == cudaErrorNotReady)
    std::this_thread::sleep_for(std::chrono::microseconds(200));
}

}  // namespace braid::gpu
