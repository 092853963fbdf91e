// One host's part of the rings or of the trees, and the load that they put on each edge of the hardware graph.
#pragma once

#include "topology/search/paths.hpp"

namespace braid::topology {

enum class Pattern : uint8_t { ring, tree };

/// The order of a host's GPUs in one ring or tree, like <channel> in NCCL's graph file.
///
/// A ring's data flows from the first GPU to the last, and then to the next host, or back to the first GPU if there is
/// only one host. A tree is a chain inside a host: data flows both ways, and the first GPU talks to the other hosts.
struct GraphChannel {
  std::vector<int> gpus;
  int entry = -1;  ///< The net device by which data enters the host; -1 in a job on one host.
  int exit = -1;   ///< The net device by which data leaves the host.

  bool operator==(const GraphChannel&) const = default;
};

/// All the rings or all the trees of a host, like NCCL's ncclTopoGraph.
struct ChannelSet {
  std::vector<GraphChannel> list;
  double speed = 0;  ///< The speed of each channel, in GB/s.

  [[nodiscard]] double bandwidth() const { return speed * static_cast<double>(list.size()); }
  /// The number of channels after which the list repeats itself.
  [[nodiscard]] size_t period() const;
};

/// The edge carries `weight` times a channel's speed.
struct EdgeLoad {
  int edge;
  double weight;
};

/// The load that one hop of a channel, between two GPUs or between a GPU and a net device, puts on the edges of its
/// path.
struct PathLoad {
  PathType type = PathType::loc;
  std::vector<EdgeLoad> edges;  ///< No edge appears twice.

  /// Adds this load, `times` over, to `totals`, which is indexed by edge.
  void addTo(std::vector<double>& totals, double times = 1) const {
    for (const EdgeLoad& each : edges) totals[each.edge] += times * each.weight;
  }
};

struct Bottleneck {
  int edge = -1;              ///< The first edge to saturate; -1 if the channels use none.
  double speed = kUnlimited;  ///< Each channel's speed when that edge saturates.
};

/// Computes the loads of one pattern's channels, in a job of `hosts` hosts.
struct LoadModel {
  const Graph& graph;
  const Paths& paths;
  Pattern pattern;
  int hosts;
  PathView view = PathView::nccl;

  /// The load of a hop between two GPUs. For a tree, it includes the opposite direction.
  [[nodiscard]] PathLoad hop(int from, int to) const;
  /// The load of entering the host. For a tree it includes leaving by the same net device, and `exit` is empty.
  [[nodiscard]] PathLoad entry(int net, int gpu) const;
  [[nodiscard]] PathLoad exit(int gpu, int net) const;

  /// The pairs of GPUs between which a channel's data flows, each as sender and receiver.
  [[nodiscard]] std::vector<std::pair<int, int>> flows(const GraphChannel& channel) const;
  /// The total load on each edge, in GB/s, if each channel runs at 1 GB/s.
  [[nodiscard]] std::vector<double> loads(const std::vector<GraphChannel>& channels) const;
  /// The farthest type of path that the channels take between GPUs: `typeintra` in NCCL's graph file.
  [[nodiscard]] PathType worstInside(const std::vector<GraphChannel>& channels) const;
  /// The farthest type of path between a GPU and a net device: `typeinter`.
  [[nodiscard]] PathType worstToNets(const std::vector<GraphChannel>& channels) const;
};

/// `loads` is indexed by edge, as from LoadModel::loads.
Bottleneck findBottleneck(const Graph& graph, const std::vector<double>& loads);

}  // namespace braid::topology
