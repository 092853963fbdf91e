// Orders a communicator's kernels when the user issues its calls on different streams. The kernels share the
// communicator's links, so they must run one after another, in the order of the calls. There are two modes:
//
// - At first, each block adds one to a completion counter in GPU memory as it ends. While the stream stays the same,
//   nothing is added to it. A new stream first waits, with cuStreamWaitValue32, until the counter has reached the
//   number of blocks launched so far. The old stream is never touched again, since the user may have destroyed it.
// - The host cannot count the blocks of graph replays. So once a call has been captured, every graph and every
//   uncaptured call waits for one event before its kernels, and records it after them. NCCL_GRAPH_MIXING_SUPPORT=0
//   turns this off, and leaves the order of replays to the user.
//
// The body of a conditional node may hold no event node, so there too the order of replays is left to the user.
//
// Within one capture, graph edges order the calls.
#pragma once

#include <deque>
#include <memory>

#include "driver/driver.hpp"
#include "executor/cuda/host/enqueue_lock.hpp"

namespace braid::gpu {

/// The state of a stream's graph capture. It is false if the stream is not being captured.
struct Capture {
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  CUgraphNode last = nullptr;  ///< The node on which the stream's next node will depend, if that is known.

  static Capture of(cudaStream_t stream);
  explicit operator bool() const { return graph != nullptr; }
};

/// All functions need the rank's context to be current.
class StreamOrder {
 public:
  StreamOrder(const Context& context, EnqueueLock& enqueueLock, uint32_t* completedBlocks, bool graphMixing);

  /// Hold the result from enter() to leave(). A capture puts no work on the GPU, and so takes no lock.
  [[nodiscard]] std::unique_lock<std::timed_mutex> lockUnless(const Capture& capture) const {
    return capture ? std::unique_lock<std::timed_mutex>() : enqueueLock_.acquire();
  }

  /// Makes the stream wait for the communicator's earlier kernels. Returns whether the kernels that follow must add to
  /// the completion counter.
  bool enter(cudaStream_t stream, const Capture& capture, bool holdsOnlyKernels);
  /// Whether the captured stream's last node is that of the communicator's last call.
  [[nodiscard]] bool isLastIn(const Capture& capture) {
    const Graph* graph = find(capture);
    return graph != nullptr && graph->last == capture.last;
  }
  /// Call it after each launch whose blocks add to the completion counter.
  void expect(int blocks) { expectedBlocks_ += blocks; }
  /// Call it after the last launch that follows an enter().
  void leave(cudaStream_t stream, const Capture& capture);

  /// Sleeps until all kernels so far have ended, or CUDA has failed.
  void awaitIdle();

 private:
  struct Graph {
    cuuint64_t id;
    cudaStream_t stream;
    bool hasEvents;
    CUgraphNode last = nullptr;    ///< The last node of the communicator's latest call in this graph.
    CUgraphNode record = nullptr;  ///< The node that records `idle_`.
  };

  void awaitCounter(cudaStream_t stream) const;
  void switchToEvent();
  Graph* find(const Capture& capture);

  Context context_;
  EnqueueLock& enqueueLock_;
  uint32_t* completedBlocks_;  ///< The completion counter, in GPU memory.
  bool graphMixing_;
  uint32_t expectedBlocks_ = 0;
  unsigned long long lastStream_ = 0;
  bool hasLaunched_ = false;
  bool usesEvent_ = false;
  Event idle_;                ///< In the second mode, it completes when all of the communicator's kernels have ended.
  std::deque<Graph> graphs_;  ///< The latest captures, newest first, since CUDA does not say when one ends.
};

}  // namespace braid::gpu
