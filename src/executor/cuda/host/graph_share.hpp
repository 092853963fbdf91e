// What a CUDA graph owns of a communicator whose calls it has captured. It lives until the graph, and every instance
// of it, is gone and has stopped running.
#pragma once

#include <set>

#include "executor/cuda/host/resources.hpp"

namespace braid::gpu {

class GraphShare {
 public:
  static std::shared_ptr<GraphShare> lendTo(CUgraph graph, std::shared_ptr<Resources> resources);
  explicit GraphShare(std::shared_ptr<Resources> resources) : resources_(std::move(resources)) {}

  void keep(std::shared_ptr<Registration> registration) { registrations_.insert(std::move(registration)); }
  /// Each replay will tell the proxy of so many more blocks.
  void expect(int blocks) { blocks_.fetch_add(blocks, std::memory_order_relaxed); }

 private:
  std::shared_ptr<Resources> resources_;
  std::set<std::shared_ptr<Registration>> registrations_;
  std::atomic<uint32_t> blocks_{0};
};

}  // namespace braid::gpu
