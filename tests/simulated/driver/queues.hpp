// The work that streams hold, and the thread that runs it for all of the process's GPUs.
#pragma once

#include <deque>
#include <optional>

#include "simulated/driver/state.hpp"
#include "simulated/gpu/grid.hpp"

namespace braid::simulated {

/// One entry of a stream: a kernel, or else something that `tryToEnd` does.
struct Work {
  /// Is called under the driver's lock, from when all earlier work has ended until it returns true.
  std::function<bool()> tryToEnd;
  std::optional<device::Launch> kernel;
  std::shared_ptr<device::Execution> grid;  ///< Once the kernel has started.
  bool mayEndInCaller = true;               ///< False for a graph, since only the GPU's thread may start kernels.
};

/// A graph makes its nodes' work anew for each launch.
using MakeWork = std::function<Work()>;

/// Work that runs in order.
class Queue {
 public:
  /// Hands the work to the GPU. Where kernels are only recorded it ends at once, whatever it waits for.
  void submit(Work work);
  /// For a queue that another's work advances.
  void append(Work work) { work_.push_back(std::move(work)); }
  /// Ends and starts what it can. Returns whether that was anything.
  bool advance();
  [[nodiscard]] bool isEmpty() const { return work_.empty(); }
  /// Lets go of the driver's lock until all that the queue holds now has ended.
  void await();

 private:
  friend struct Engine;

  void start(Work& work, const device::Execution* previous) const;

  const Context* context_ = &currentContext();
  unsigned long long contextId_ = context_->id;
  std::deque<Work> work_;
  uint64_t ended_ = 0;
};

/// Puts the work on a stream, or into the graph that the stream captures. It is in streams.cpp.
void enqueue(cudaStream_t stream, CUgraphNodeType type, MakeWork make);
/// The same for work on memory, which ends as soon as it is reached.
void enqueueAction(cudaStream_t stream, std::function<void()> action);
/// As cudaStreamSynchronize, but does nothing during a capture.
void awaitStream(cudaStream_t stream);

/// Lets go of the driver's lock until the context's work has ended. That of a context that has ended is dropped.
void awaitContext(const Context& context);

}  // namespace braid::simulated
