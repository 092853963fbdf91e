// A host's part of the rings or of the trees, and what it asks of each link.
#pragma once

#include "topology/search/paths.hpp"

namespace braid::topology {

enum class Pattern : uint8_t { ring, tree };

/// A ring's data flows from the first GPU to the last, and then to the next host or back to the first. A tree is a
/// chain inside a host: data flows both ways, and the first GPU talks to the other hosts.
struct Channel {
  std::vector<int> gpus;
  int entry = -1;  ///< Ports; -1 in a job on one host.
  int exit = -1;

  bool operator==(const Channel&) const = default;
};

struct Channels {
  std::vector<Channel> list;
  double speed = 0;  ///< Of each, in GB/s.

  [[nodiscard]] double bandwidth() const { return speed * static_cast<double>(list.size()); }
  /// After how many channels the list repeats itself.
  [[nodiscard]] size_t period() const;
};

/// A link carries `weight` times a channel's speed.
struct Use {
  int link;
  double weight;
};

/// One step of a channel. It names no link twice.
struct Leg {
  PathType type = PathType::loc;
  std::vector<Use> uses;
};

struct Limit {
  int link = -1;              ///< The first link to fill up; -1 if the channels use none.
  double speed = kUnlimited;  ///< Each channel's, at that point.
};

/// The legs that channels of one pattern are made of.
struct Demand {
  const Graph& graph;
  const Paths& paths;
  Pattern pattern;
  int hosts;
  View view = View::nccl;

  [[nodiscard]] Leg hop(int from, int to) const;
  /// For a tree, this includes the way out.
  [[nodiscard]] Leg entry(int port, int gpu) const;
  [[nodiscard]] Leg exit(int gpu, int port) const;

  /// The pairs of GPUs between which a channel's data flows, as from and to.
  [[nodiscard]] std::vector<std::pair<int, int>> flows(const Channel& channel) const;
  /// By link, if each channel runs at 1 GB/s.
  [[nodiscard]] std::vector<double> loads(const std::vector<Channel>& channels) const;
  [[nodiscard]] PathType worstInside(const std::vector<Channel>& channels) const;
  [[nodiscard]] PathType worstToPorts(const std::vector<Channel>& channels) const;
};

Limit findLimit(const Graph& graph, const std::vector<double>& loads);

}  // namespace braid::topology
