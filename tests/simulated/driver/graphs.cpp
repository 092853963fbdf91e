// Capturing streams into graphs, and launching those.
#include <algorithm>
#include <set>
#include <thread>

#include "base/system.hpp"
#include "simulated/driver/objects.hpp"

// NOLINTBEGIN(readability-identifier-naming)
struct CUgraphNode_st {
  braid::simulated::MakeWork make;
  std::vector<CUgraphNode> dependencies;
  CUgraphNodeType type;
};

struct CUuserObject_st : braid::simulated::Object {
  std::shared_ptr<void> reference;  ///< Its maker's.
};

struct CUgraph_st : braid::simulated::Object {
  unsigned long long id = 0;
  cudaStream_t origin = nullptr;  ///< Null once the capture has ended.
  bool isBody = false;            ///< Of a conditional node.
  std::list<CUgraphNode_st> nodes;
  std::vector<std::shared_ptr<void>> userObjects;
};

struct CUgraphExec_st : braid::simulated::Object {
  struct Node {
    braid::simulated::MakeWork make;
    std::vector<size_t> dependencies;
  };

  std::vector<Node> nodes;
  std::vector<std::shared_ptr<void>> userObjects;
};
// NOLINTEND(readability-identifier-naming)

namespace braid::simulated {
namespace {

void requireNodes(CUgraph graph, std::span<const CUgraphNode> nodes) {
  for (CUgraphNode node : nodes) {
    require(std::ranges::any_of(live(graph).nodes, [&](const CUgraphNode_st& each) { return &each == node; }),
            "the node is not of that graph");
  }
}

CUgraphNode addNode(CUgraph graph, std::span<const CUgraphNode> dependencies, CUgraphNodeType type, MakeWork make) {
  requireNodes(graph, dependencies);
  return &live(graph).nodes.emplace_back(
      CUgraphNode_st{std::move(make), {dependencies.begin(), dependencies.end()}, type});
}

void addAncestors(std::span<const CUgraphNode> nodes, std::set<CUgraphNode>& found) {
  for (CUgraphNode node : nodes) {
    if (found.insert(node).second) addAncestors(node->dependencies, found);
  }
}

void describeCapture(cudaStream_t stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                     const CUgraphNode** nodes, size_t* count) {
  const CapturePoint& point = streamAt(stream).capture;
  *status = point.graph != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  if (point.graph == nullptr) return;
  if (id != nullptr) *id = point.graph->id;
  if (graph != nullptr) *graph = point.graph;
  if (nodes != nullptr) *nodes = point.nodes.data();
  if (count != nullptr) *count = point.nodes.size();
}

/// CUDA calls the destructor on a thread of its own.
void createUserObject(cudaUserObject_t* made, void* object, cudaHostFn_t destroy, unsigned references,
                      unsigned /*flags*/) {
  require(references == 1, "only one reference is simulated");
  *made = make<CUuserObject_st>();
  (*made)->reference = {object,
                        [destroy](void* last) { startThread("simulated-host", [=] { destroy(last); }).detach(); }};
}

/// One launch of a graph. Each node has a queue of its own, so nodes with no path between them run side by side.
class Replay {
 public:
  explicit Replay(const CUgraphExec_st& graph) : userObjects_(graph.userObjects) {
    for (const auto& node : graph.nodes) {
      nodes_.push_back({.dependencies = node.dependencies});
      runsKernels() ? nodes_.back().queue.append(node.make()) : nodes_.back().queue.submit(node.make());
    }
  }

  bool tryToEnd() {
    const auto hasEnded = [&](size_t node) { return nodes_[node].queue.isEmpty(); };
    for (Node& node : nodes_) {
      if (std::ranges::all_of(node.dependencies, hasEnded)) node.queue.advance();
    }
    return std::ranges::all_of(nodes_, &Queue::isEmpty, &Node::queue);
  }

 private:
  struct Node {
    Queue queue;
    std::vector<size_t> dependencies;
  };

  std::deque<Node> nodes_;
  std::vector<std::shared_ptr<void>> userObjects_;
};

}  // namespace

void capture(CapturePoint& point, CUgraphNodeType type, MakeWork make) {
  point.nodes = {addNode(point.graph, point.nodes, type, std::move(make))};
}

void addDependencies(CapturePoint& point, std::span<const CUgraphNode> nodes) {
  require(point.graph != nullptr && point.graph->origin != nullptr, "no capture is under way",
          CUDA_ERROR_ILLEGAL_STATE);
  requireNodes(point.graph, nodes);
  for (CUgraphNode node : nodes) {
    if (std::ranges::count(point.nodes, node) == 0) point.nodes.push_back(node);
  }
}

void beginCapture(cudaStream_t stream) {
  require(owned(stream).capture.graph == nullptr, "the stream is being captured", CUDA_ERROR_ILLEGAL_STATE);
  CUgraph graph = stream->capture.graph = make<CUgraph_st>();
  graph->id = lasting<Objects<CUgraph_st>>().size();
  graph->origin = stream;
}

CUgraph endCapture(cudaStream_t origin) {
  CUgraph graph = owned(origin).capture.graph;
  require(graph != nullptr && graph->origin == origin, "it began no capture", CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  graph->origin = nullptr;
  std::set<CUgraphNode> joined;
  addAncestors(origin->capture.nodes, joined);
  bool areAllJoined = true;
  for (const auto& [handle, stream] : lasting<Objects<CUstream_st>>()) {
    if (stream->capture.graph != graph) continue;
    for (CUgraphNode node : std::exchange(stream->capture, {}).nodes) areAllJoined &= joined.contains(node);
  }
  require(areAllJoined, "a stream has not joined the first", CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  return graph;
}

size_t nodeCount(cudaGraph_t graph) {
  const auto lock = lockDriver();
  return live(graph).nodes.size();
}

void captureAsBody(cudaStream_t stream) {
  const auto lock = lockDriver();
  live(owned(stream).capture.graph).isBody = true;
}

CUgraphExec instantiate(CUgraph graph) {
  std::map<const CUgraphNode_st*, size_t> indices;
  for (const CUgraphNode_st& node : live(graph).nodes) indices.emplace(&node, indices.size());
  for (const CUgraphNode_st& node : graph->nodes) {
    // The first three types are kernels, copies and fills.
    require(!graph->isBody || node.type <= CU_GRAPH_NODE_TYPE_MEMSET,
            "a conditional node's body cannot hold that node");
  }
  auto* made = make<CUgraphExec_st>();
  made->userObjects = graph->userObjects;
  for (const CUgraphNode_st& node : graph->nodes) {
    made->nodes.push_back({node.make});
    for (CUgraphNode earlier : node.dependencies) made->nodes.back().dependencies.push_back(indices.at(earlier));
  }
  return made;
}

void launchGraph(CUgraphExec graph, cudaStream_t stream) {
  owned(graph);
  enqueue(stream, CU_GRAPH_NODE_TYPE_GRAPH, [graph] {
    return Work{.tryToEnd = [replay = std::make_shared<Replay>(*graph)] { return replay->tryToEnd(); },
                .mayEndInCaller = false};
  });
}

void destroy(CUgraph graph) {
  live(graph).isDestroyed = true;
  graph->userObjects.clear();
}

void destroy(CUgraphExec graph) {
  live(graph).isDestroyed = true;
  graph->userObjects.clear();
}

void addGraphFunctions(gpu::Driver& table) {
  using Nodes = const CUgraphNode*;
  SIMULATE(cuStreamGetCaptureInfo, [](auto... arguments) { describeCapture(arguments...); });
  SIMULATE(cuStreamUpdateCaptureDependencies, [](cudaStream_t stream, Nodes nodes, size_t count, unsigned flags) {
    CapturePoint& point = streamAt(stream).capture;
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES) point.nodes.clear();
    addDependencies(point, {nodes, count});
  });
  SIMULATE(
      cudaGraphAddEventRecordNode, [](CUgraphNode* made, CUgraph graph, Nodes after, size_t count, cudaEvent_t event) {
        live(event);
        *made = addNode(graph, {after, count}, CU_GRAPH_NODE_TYPE_EVENT_RECORD, [event] { return recordOf(event); });
      });
  SIMULATE(cudaGraphAddHostNode,
           [](CUgraphNode* made, CUgraph graph, Nodes after, size_t count, const cudaHostNodeParams* call) {
             *made = addNode(graph, {after, count}, CU_GRAPH_NODE_TYPE_HOST,
                             [call = *call] { return callOnHost(call.fn, call.userData); });
           });
  SIMULATE(cuGraphGetNodes, [](CUgraph graph, CUgraphNode* nodes, size_t* count) {
    require(nodes == nullptr || (*count > 0 && *count == live(graph).nodes.size()), "only a whole list is simulated");
    *count = live(graph).nodes.size();
    if (nodes != nullptr) std::ranges::transform(graph->nodes, nodes, [](CUgraphNode_st& node) { return &node; });
  });
  SIMULATE(cuGraphNodeGetType, [](CUgraphNode node, CUgraphNodeType* type) { *type = node->type; });
  // Braid only asks whether it can, so the clone is empty.
  SIMULATE(cuGraphClone, [](CUgraph* clone, CUgraph graph) {
    if (live(graph).isBody) throw Refusal{CUDA_ERROR_NOT_SUPPORTED};
    *clone = make<CUgraph_st>();
  });
  SIMULATE(cuGraphInstantiateWithParams, [](CUgraphExec*, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS*) {
    require(live(graph).isBody, "only the refusal of a body is simulated");
    throw Refusal{CUDA_ERROR_NOT_SUPPORTED};
  });
  SIMULATE(cuGraphExecDestroy, [](CUgraphExec) { require(false, "no such graph was made"); });
  SIMULATE(cuGraphDestroy, [](CUgraph graph) { destroy(graph); });
  SIMULATE(cuGraphAddDependencies, [](CUgraph graph, Nodes from, Nodes to, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      requireNodes(graph, std::array{from[i], to[i]});
      require(std::ranges::count(to[i]->dependencies, from[i]) == 0, "the edge exists");
      to[i]->dependencies.push_back(from[i]);
    }
  });
  SIMULATE(cuGraphRemoveDependencies, [](CUgraph graph, Nodes from, Nodes to, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      requireNodes(graph, std::array{from[i], to[i]});
      require(std::erase(to[i]->dependencies, from[i]) == 1, "there is no such edge");
    }
  });
  SIMULATE(cudaUserObjectCreate, [](auto... arguments) { createUserObject(arguments...); });
  SIMULATE(cudaUserObjectRelease, [](cudaUserObject_t object, unsigned) { live(object).reference.reset(); });
  SIMULATE(cudaGraphRetainUserObject, [](CUgraph graph, cudaUserObject_t object, unsigned, unsigned flags) {
    live(graph).userObjects.push_back(live(object).reference);
    if (flags == cudaGraphUserObjectMove) object->reference.reset();
  });
}

}  // namespace braid::simulated
