// A CUDA graph's share in the ownership of a communicator whose calls it has captured. The graph holds the share as a
// CUDA user object, so the communicator's memory and registered buffers live until the graph and all its executable
// instances have been destroyed and have stopped running.
#pragma once

#include <set>
#include <utility>

#include "executor/cuda/host/resources.hpp"

namespace braid::gpu {

class GraphShare {
 public:
  /// Makes a share that the graph owns. If the rank has a proxy, also sees to it that the proxy is awake in each
  /// replay.
  static std::shared_ptr<GraphShare> lendTo(CUgraph graph, std::shared_ptr<Resources> resources);
  GraphShare(std::shared_ptr<Resources> resources, bool holdsOnlyKernels)
      : resources_(std::move(resources)), holdsOnlyKernels_(holdsOnlyKernels) {}

  /// Whether the graph may be the body of a conditional node, which can have no event, host or memory-operation nodes.
  [[nodiscard]] bool holdsOnlyKernels() const { return holdsOnlyKernels_; }
  /// Dropping it must need no CUDA call.
  void keep(std::shared_ptr<void> used) { kept_.insert(std::move(used)); }
  /// Says whether the next captured launch follows other work than the communicator's own.
  void noteOtherWork(bool isBefore) { followsOtherWork_ = isBefore; }
  [[nodiscard]] bool takeOtherWork() { return std::exchange(followsOtherWork_, false); }
  /// Adds a captured launch's blocks to the number that each replay passes to Resources::tellProxy().
  void expect(int blocks) { blocks_.fetch_add(blocks, std::memory_order_relaxed); }

 private:
  std::shared_ptr<Resources> resources_;
  bool holdsOnlyKernels_;
  bool followsOtherWork_ = false;
  std::set<std::shared_ptr<void>> kept_;
  std::atomic<uint32_t> blocks_{0};
};

}  // namespace braid::gpu
