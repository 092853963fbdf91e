// A host's part of the rings or of the trees, and what it asks of each link.
#pragma once

#include "topology/search/paths.hpp"

namespace braid::topology {

enum class Pattern : uint8_t { ring, tree };

/// A ring's data flows from the first GPU to the last, and then to the next host or back to the first. A tree is a
/// chain inside a host: data flows both ways, and the first GPU talks to the other hosts.
struct GraphChannel {
  std::vector<int> gpus;
  int entry = -1;  ///< Ports; -1 in a job on one host.
  int exit = -1;

  bool operator==(const GraphChannel&) const = default;
};

struct ChannelSet {
  std::vector<GraphChannel> list;
  double speed = 0;  ///< Of each, in GB/s.

  [[nodiscard]] double bandwidth() const { return speed * static_cast<double>(list.size()); }
  /// After how many channels the list repeats itself.
  [[nodiscard]] size_t period() const;
};

/// A link carries `weight` times a channel's speed.
struct EdgeLoad {
  int edge;
  double weight;
};

/// One step of a channel. It names no link twice.
struct PathLoad {
  PathType type = PathType::loc;
  std::vector<EdgeLoad> edges;
};

struct Bottleneck {
  int edge = -1;              ///< The first link to fill up; -1 if the channels use none.
  double speed = kUnlimited;  ///< Each channel's, at that point.
};

/// The legs that channels of one pattern are made of.
struct LoadModel {
  const Graph& graph;
  const Paths& paths;
  Pattern pattern;
  int hosts;
  PathView view = PathView::nccl;

  [[nodiscard]] PathLoad hop(int from, int to) const;
  /// For a tree, this includes the way out.
  [[nodiscard]] PathLoad entry(int net, int gpu) const;
  [[nodiscard]] PathLoad exit(int gpu, int net) const;

  /// The pairs of GPUs between which a channel's data flows, as from and to.
  [[nodiscard]] std::vector<std::pair<int, int>> flows(const GraphChannel& channel) const;
  /// By link, if each channel runs at 1 GB/s.
  [[nodiscard]] std::vector<double> loads(const std::vector<GraphChannel>& channels) const;
  [[nodiscard]] PathType worstInside(const std::vector<GraphChannel>& channels) const;
  [[nodiscard]] PathType worstToNets(const std::vector<GraphChannel>& channels) const;
};

Bottleneck findBottleneck(const Graph& graph, const std::vector<double>& loads);

}  // namespace braid::topology
