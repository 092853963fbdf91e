#include "executor/cuda/host/graph_share.hpp"

namespace braid::gpu {

std::shared_ptr<GraphShare> GraphShare::lendTo(CUgraph graph, std::shared_ptr<Resources> resources) {
  using Held = std::shared_ptr<GraphShare>;
  Held share = std::make_shared<GraphShare>(std::move(resources));
  auto held = std::make_unique<Held>(share);
  cudaUserObject_t object = nullptr;
  const auto drop = [](void* given) { delete static_cast<Held*>(given); };
  check(driver().cudaUserObjectCreate(&object, held.get(), drop, 1, cudaUserObjectNoDestructorSync),
        "create a user object");
  std::ignore = held.release();
  const cudaError_t result = driver().cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
  if (result != cudaSuccess) driver().cudaUserObjectRelease(object, 1);
  check(result, "tie the communicator to the graph");

  if (share->resources_->connections().proxy) {
    // The host node has no edge to any other node, so that no kernel waits for the host.
    const auto wake = [](void* given) {
      const auto* self = static_cast<GraphShare*>(given);
      self->resources_->tellProxy(self->blocks_.load(std::memory_order_relaxed));
    };
    const cudaHostNodeParams call{wake, share.get()};
    cudaGraphNode_t node = nullptr;
    check(driver().cudaGraphAddHostNode(&node, graph, nullptr, 0, &call), "make the graph wake the proxy");
  }
  return share;
}

}  // namespace braid::gpu
