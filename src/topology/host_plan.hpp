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
  Channels rings;
  Channels trees;

  /// Searches for the rings and the trees, unless they are there already.
  void search();
  /// Where rings leave by another port than they came in by, every other host runs them backwards, so that each hop
  /// between hosts stays on one rail of the network. Does nothing if that would slow them.
  void mirrorRings();

  [[nodiscard]] const Channels& channels(Pattern pattern) const { return pattern == Pattern::ring ? rings : trees; }
  [[nodiscard]] Demand demand(Pattern pattern, View view = View::nccl) const {
    return {graph, paths, pattern, hosts, view};
  }
  [[nodiscard]] Limit limit(Pattern pattern, View view = View::nccl) const;
  /// Of all channels together, on the paths that Braid's transports take.
  [[nodiscard]] double takenBandwidth(Pattern pattern) const;
  /// In GB/s, by sender and then receiver, with the channels at full speed.
  [[nodiscard]] std::vector<std::vector<double>> traffic(Pattern pattern) const;
  [[nodiscard]] Interconnect interconnect() const;
  /// The port that a GPU uses on each ring.
  [[nodiscard]] std::vector<int> portsOf(int gpu) const;
  /// As in "mlx5_0 > 0 > 1 > mlx5_0", with the GPUs' device numbers.
  [[nodiscard]] std::string describe(const Channel& channel, Pattern pattern) const;
};

}  // namespace braid::topology
