// One host of a job: its devices, their paths, and its part of the rings and trees.
#pragma once

#include "topology/search/channels.hpp"

namespace braid {
struct Settings;
}

namespace braid::topology {

PathRules rulesOf(const Settings& settings);

struct HostPlan {
  /// Leaves the channels empty.
  HostPlan(Graph machine, const PathRules& rules, int hostCount);

  Graph graph;
  Paths paths;
  int hosts;
  bool needsDirect;
  ChannelSet rings;
  ChannelSet trees;

  /// Searches for the rings and the trees, unless they are there already.
  void search();
  /// Where rings leave by another port than they came in by, every other host runs them backwards, so that each hop
  /// between hosts stays on one rail of the network. Does nothing if that would slow them.
  void mirrorRings();

  [[nodiscard]] const ChannelSet& channels(Pattern pattern) const { return pattern == Pattern::ring ? rings : trees; }
  [[nodiscard]] LoadModel loadModel(Pattern pattern, PathView view = PathView::nccl) const {
    return {graph, paths, pattern, hosts, view};
  }
  [[nodiscard]] Bottleneck bottleneck(Pattern pattern, PathView view = PathView::nccl) const;
  /// Of all channels together, on the paths that Braid's transports take.
  [[nodiscard]] double bandwidthAsRun(Pattern pattern) const;
  /// In GB/s, by sender and then receiver, with the channels at full speed.
  [[nodiscard]] std::vector<std::vector<double>> traffic(Pattern pattern) const;
  [[nodiscard]] Interconnect interconnect() const;
  /// The port that a GPU uses on each ring.
  [[nodiscard]] std::vector<int> netsOf(int gpu) const;
  /// As in "mlx5_0 > 0 > 1 > mlx5_0", with the GPUs' device numbers.
  [[nodiscard]] std::string describe(const GraphChannel& channel, Pattern pattern) const;
};

}  // namespace braid::topology
