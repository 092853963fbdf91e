#include "executor/cuda/host/graph_share.hpp"

namespace braid::gpu {
namespace {

/// A body may hold a conditional node too. But CUDA answers for a whole graph with such a node as it does for a body,
/// if that graph has an instance, and the mistake would lose the order of its replays unnoticed.
bool isRuledOutByItsNodes(CUgraph graph) {
  size_t count = 0;
  check(driver().cuGraphGetNodes(graph, nullptr, &count), "inspect the graph");
  std::vector<CUgraphNode> nodes(count);
  if (count > 0) check(driver().cuGraphGetNodes(graph, nodes.data(), &count), "inspect the graph");
  return std::ranges::any_of(nodes, [](CUgraphNode node) {
    constexpr std::array kAllowed{CU_GRAPH_NODE_TYPE_KERNEL, CU_GRAPH_NODE_TYPE_MEMCPY, CU_GRAPH_NODE_TYPE_MEMSET,
                                  CU_GRAPH_NODE_TYPE_EMPTY, CU_GRAPH_NODE_TYPE_GRAPH};
    CUgraphNodeType type{};
    check(driver().cuGraphNodeGetType(node, &type), "inspect the graph");
    return std::ranges::count(kAllowed, type) == 0;
  });
}

bool canClone(CUgraph graph) {
  CUgraph clone = nullptr;
  if (driver().cuGraphClone(&clone, graph) != CUDA_SUCCESS) return false;
  driver().cuGraphDestroy(clone);
  return true;
}

/// CUDA has no query for whether a graph is the body of a conditional node. But it answers that instantiating a
/// body is not supported, and asking leaves the capture as it was. That is slow, so most graphs are ruled out first: by
/// their nodes, or because they can be cloned, which a body cannot.
bool isConditionalBody(const Context& context, CUgraph graph) {
  if (isRuledOutByItsNodes(graph) || canClone(graph)) return false;
  const SetupScope scope(context);
  CUDA_GRAPH_INSTANTIATE_PARAMS plain{};
  CUgraphExec executable = nullptr;
  const CUresult result = driver().cuGraphInstantiateWithParams(&executable, graph, &plain);
  if (result == CUDA_SUCCESS) driver().cuGraphExecDestroy(executable);
  return result == CUDA_ERROR_NOT_SUPPORTED;
}

}  // namespace

std::shared_ptr<GraphShare> GraphShare::lendTo(CUgraph graph, std::shared_ptr<Resources> resources) {
  using Held = std::shared_ptr<GraphShare>;
  const bool holdsOnlyKernels = resources->capturesOnlyKernels() || isConditionalBody(resources->context(), graph);
  Held share = std::make_shared<GraphShare>(std::move(resources), holdsOnlyKernels);
  auto held = std::make_unique<Held>(share);
  cudaUserObject_t object = nullptr;
  const auto drop = [](void* given) { delete static_cast<Held*>(given); };
  check(driver().cudaUserObjectCreate(&object, held.get(), drop, 1, cudaUserObjectNoDestructorSync),
        "create a user object");
  std::ignore = held.release();
  const cudaError_t result = driver().cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
  if (result != cudaSuccess) driver().cudaUserObjectRelease(object, 1);
  check(result, "tie the communicator to the graph");

  if (!share->resources_->connections().proxy) return share;
  if (holdsOnlyKernels) {
    share->resources_->keepProxyAwake();
  } else {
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
