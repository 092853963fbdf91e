// Packs as many channels of one speed as it can into the edges of the hardware graph.
//
// A depth-first search finds one channel in the bandwidth that the others have left, trying the nearest and least
// loaded hop first. When no more fit, a few channels are removed at random and the gap is filled again; any result that
// is no worse is kept. Work is counted, never timed, and the random numbers are seeded, so the result is always the
// same.
#pragma once

#include <bitset>

#include "topology/search/channels.hpp"
#include "topology/search/random.hpp"

namespace braid::topology {

/// A GPU and a net device by which a channel may enter or leave the host.
struct NicEndpoint {
  int gpu;
  int net;  ///< -1 in a job on one host, where an endpoint only names the GPU that starts a channel.
  PathLoad load;
  bool isNearest = true;  ///< False if the GPU has a nearer net device that is at least as fast.
};

/// The hops and NIC endpoints that channels may use.
struct SearchSpace {
  int gpus = 0;
  bool isClosed = false;  ///< Whether the last GPU leads back to the first.
  /// Indexed by sender, then receiver. Empty for a hop that is not allowed.
  std::vector<std::optional<PathLoad>> hops;
  std::vector<NicEndpoint> entries;  ///< Never empty.
  std::vector<NicEndpoint> exits;    ///< Empty if a channel may end at any GPU.
  std::vector<double> capacities;    ///< The bandwidth of each edge.

  [[nodiscard]] const std::optional<PathLoad>& hop(int from, int to) const { return hops[from * gpus + to]; }
};

class Packing {
 public:
  /// Where a ring prefers to leave the host. With sameRail, it leaves by the net device that it entered by, and so
  /// stays on one rail of the network. With farSide, it leaves far from where it entered, which saves the way back
  /// across the host. That saving matters where the way back is PCIe.
  enum class ExitPolicy : uint8_t { sameRail, farSide };

  Packing(const SearchSpace& space, double speed, ExitPolicy exit = ExitPolicy::sameRail);

  /// Adds channels until there are `wanted` of them, or no further one is found.
  void fill(size_t wanted);
  /// Removes and refills channels at random until there are `wanted` of them, or `work` more units are spent.
  void improve(size_t wanted, int64_t work);

  [[nodiscard]] std::vector<GraphChannel> channels() const;
  /// One unit of work is about one look at one hop.
  [[nodiscard]] int64_t workDone() const { return work_; }

 private:
  using GpuSet = std::bitset<kMaxGpus>;

  /// A channel whose load has been booked on the edges.
  struct Placed {
    std::vector<int> gpus;
    const NicEndpoint* entry = nullptr;
    const NicEndpoint* exit = nullptr;
  };

  /// The cost and the index of a GPU or an endpoint to try. The lowest cost is tried first.
  using Ranked = std::pair<double, int>;

  /// How many more channels fit on the path. The result may be fractional.
  [[nodiscard]] double room(const PathLoad& load) const;
  /// Takes the bandwidth of so many channels from the edges, or gives it back if `channels` is negative.
  void book(const PathLoad& load, double channels);
  void book(const Placed& placed, double channels);
  /// A cost between 0 and 1 that falls as `room` grows. It breaks ties between equally near choices, and is randomised
  /// during improve().
  double crowding(double room);

  /// Finds and books one more channel, by trying the best few entries and exits. Returns false if none is found.
  bool addOne();
  /// Fills `successors_` and `predecessors_` with the hops that have room for one more channel.
  void findOpenHops();
  std::vector<Ranked> rankEntries();
  std::vector<Ranked> rankExits();
  /// Searches for an order of all GPUs between the endpoints of `current_`, and places the channel if there is one.
  bool walk();
  /// One level of the depth-first search: appends a GPU to `current_`, and recurses.
  bool extend();
  /// Prunes the search: false if some unvisited GPU has no hop left to be entered by or to be left by.
  [[nodiscard]] bool canFinish(int here) const;

  const SearchSpace& space_;
  ExitPolicy exit_;
  std::vector<double> left_;  ///< The unbooked bandwidth of each edge, in channels.
  std::vector<Placed> placed_;
  bool shuffles_ = false;
  Random random_;
  int64_t work_ = 0;

  // The state of the search for one channel.
  Placed current_;
  int last_ = -1;  ///< The GPU that the channel must reach last, or -1 for any.
  GpuSet unvisited_;
  std::vector<GpuSet> successors_;
  std::vector<GpuSet> predecessors_;
  std::vector<std::vector<Ranked>> choices_;  ///< The GPUs to try at each depth of the search.
  int stepsLeft_ = 0;
};

}  // namespace braid::topology
