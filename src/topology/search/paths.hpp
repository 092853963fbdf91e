// The best path from each GPU to every other GPU, and to and from every net device, with NCCL's path types (NVL, PIX,
// PHB and so on). GPUs and net devices are named by their index in Graph::gpus and Graph::nets.
#pragma once

#include "base/settings/topology.hpp"
#include "topology/interconnect.hpp"
#include "topology/search/graph.hpp"

namespace braid::topology {

/// The settings that affect paths. An empty level means the default.
struct PathRules {
  std::optional<PathType> p2pLevel;  ///< NCCL_P2P_LEVEL: the farthest type over which GPUs access each other.
  std::optional<PathType> gdrLevel;  ///< NCCL_NET_GDR_LEVEL: the farthest type for GPUDirect RDMA.
  /// Whether the user insists on direct algorithms, which need one transport for all pairs.
  bool needsDirect = false;
};

struct Path {
  PathType type = PathType::dis;
  PathType distance = PathType::dis;  ///< The type that the hardware alone gives, before relays and PathRules.
  double bandwidth = 0;
  bool throughHost = false;  ///< Whether data passes through a buffer in host memory.
  std::vector<int> edges;
};

/// Selects one of two sets of paths.
///
///   nccl:  NCCL's paths, which may relay data through a third GPU (NVB, PXN) and never use the network inside a host.
///          The search and the graph files use these.
///   asRun: the paths that Braid's transports take. They relay through no GPU, and use the network inside a host where
///          it is faster than PCIe. Predicted times use these.
enum class PathView : uint8_t { nccl, asRun };

class Paths {
 public:
  Paths(const Graph& graph, const PathRules& rules);

  [[nodiscard]] const Path& between(int from, int to, PathView view = PathView::nccl) const {
    return (view == PathView::nccl ? between_ : asRunBetween_)[from][to];
  }
  [[nodiscard]] const Path& toNet(int gpu, int net, PathView view = PathView::nccl) const {
    return (view == PathView::nccl ? toNet_ : asRunToNet_)[gpu][net];
  }
  [[nodiscard]] const Path& fromNet(int net, int gpu) const { return fromNet_[gpu][net]; }

  /// How two GPUs exchange data. The answer is the same in both directions.
  [[nodiscard]] Medium medium(int left, int right) const;
  /// Whether a job would use the net device. A host that has RDMA devices does not use its socket interfaces.
  [[nodiscard]] bool isUsable(int net) const { return usable_[net]; }
  /// The usable net devices with the most bandwidth from this GPU, and among those the nearest.
  [[nodiscard]] std::vector<int> nearestNets(int gpu) const;

 private:
  using Table = std::vector<std::vector<Path>>;

  /// Adds NVB paths: two NVLink hops, through a third GPU.
  void addRelaysBetweenGpus(PathType p2pLevel);
  /// Adds PXN paths: over NVLink to a GPU that is near the net device.
  void addRelaysToNets();
  /// Sends a pair of GPUs that lacks NVLink through their NICs, if both have GPUDirect RDMA and that beats PCIe.
  void preferFasterNetwork();

  Table between_;
  Table asRunBetween_;
  Table toNet_;
  Table asRunToNet_;
  Table fromNet_;
  std::vector<bool> usable_;
};

}  // namespace braid::topology
