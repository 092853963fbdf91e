// The way from each GPU to every other, and to and from every network port.
#pragma once

#include "base/settings/topology.hpp"
#include "topology/interconnect.hpp"
#include "topology/search/graph.hpp"

namespace braid::topology {

struct PathRules {
  std::optional<PathType> p2pLevel;
  std::optional<PathType> gdrLevel;
  /// Whether the user insists on direct algorithms, which need one transport for all pairs.
  bool needsDirect = false;
};

struct Path {
  PathType type = PathType::dis;
  PathType distance = PathType::dis;  ///< The type that the wiring alone gives, with no relay and no setting.
  double bandwidth = 0;
  bool throughHost = false;  ///< Whether data is staged in host memory.
  std::vector<int> edges;
};

/// NCCL's paths may relay data through a third GPU (NVB, PXN), and never use the network inside a host. The search and
/// the graph files use those. Braid's transports do the opposite in both; its predictions use the paths that they take.
enum class PathView : uint8_t { nccl, asRun };

/// GPUs and ports go by their index in the graph.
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

  /// The same for both directions.
  [[nodiscard]] Medium medium(int left, int right) const;
  /// Whether a job would use the port: one with RDMA ports leaves the others alone.
  [[nodiscard]] bool isUsable(int net) const { return usable_[net]; }
  /// The usable ports with the most bandwidth from this GPU, and among those the nearest.
  [[nodiscard]] std::vector<int> nearestNets(int gpu) const;

 private:
  using Table = std::vector<std::vector<Path>>;

  void addRelaysBetweenGpus(PathType p2pLevel);
  void addRelaysToNets();
  void preferFasterNetwork();

  Table between_;
  Table asRunBetween_;
  Table toNet_;
  Table asRunToNet_;
  Table fromNet_;
  std::vector<bool> usable_;
};

}  // namespace braid::topology
