// Keeps a communicator's kernels from overlapping when they are issued on different streams; they share links.
//
// While the stream stays the same this costs no CUDA call. Blocks count themselves out in GPU memory, and a new stream
// waits for that count; the old stream is never touched again, for it may be gone. The host cannot see graph replays,
// so once a communicator has been captured, graphs and eager calls all wait for one event and record it.
#pragma once

#include <deque>
#include <memory>

#include "driver/driver.hpp"

namespace braid::gpu {

/// What a stream is being captured into.
struct Capture {
  cuuint64_t id = 0;
  CUgraph graph = nullptr;  ///< Null if it is not.
  CUgraphNode last = nullptr;

  static Capture of(cudaStream_t stream);
  explicit operator bool() const { return graph != nullptr; }
};

/// All calls need the context to be current.
class StreamOrder {
 public:
  StreamOrder(const Context& context, uint32_t* completedBlocks, bool graphMixing);

  /// Makes the stream wait for the communicator's earlier kernels. Returns whether the next ones must count their
  /// blocks.
  bool enter(cudaStream_t stream, const Capture& capture);
  /// After each launch that counts.
  void expect(int blocks) { expectedBlocks_ += blocks; }
  /// After the last launch that enter() admitted.
  void leave(cudaStream_t stream, const Capture& capture);

  /// Sleeps until all kernels so far have ended, or CUDA has failed.
  void awaitIdle();

 private:
  struct Graph {
    cuuint64_t id;
    cudaStream_t stream;
    CUgraphNode last = nullptr;
    CUgraphNode record = nullptr;
  };

  void awaitCount(cudaStream_t stream) const;
  void switchToEvent();
  Graph* find(const Capture& capture);

  Context context_;
  uint32_t* completedBlocks_;
  bool graphMixing_;
  uint32_t expectedBlocks_ = 0;
  unsigned long long lastStream_ = 0;
  bool hasLaunched_ = false;
  bool usesEvent_ = false;
  Event idle_;
  std::deque<Graph> graphs_;  ///< The latest captures; CUDA does not say when one ends.
};

}  // namespace braid::gpu
