// Packs as many channels of one speed as it can into the links.
//
// A depth-first search finds one channel in what the others have left, nearest and roomiest hop first. When no more
// fit, a few are torn out at random and the gap is filled anew, which keeps any result that is no worse. Work is
// counted, never timed, and the random numbers are seeded, so the result is always the same.
#pragma once

#include <bitset>

#include "topology/search/channels.hpp"
#include "topology/search/random.hpp"

namespace braid::topology {

/// Where a channel may enter or leave the host.
struct NicEndpoint {
  int gpu;
  int net;  ///< -1 if there is only one host.
  PathLoad load;
  bool isNearest = true;  ///< False if the GPU has a nearer port that is as fast.
};

/// The legs that channels may use.
struct SearchSpace {
  int gpus = 0;
  bool isClosed = false;                      ///< Whether the last GPU leads back to the first.
  std::vector<std::optional<PathLoad>> hops;  ///< By sender, then receiver.
  std::vector<NicEndpoint> entries;           ///< Never empty.
  std::vector<NicEndpoint> exits;             ///< Empty if a channel may end at any GPU.
  std::vector<double> capacities;             ///< By link.

  [[nodiscard]] const std::optional<PathLoad>& hop(int from, int to) const { return hops[from * gpus + to]; }
};

class Packing {
 public:
  /// A ring that leaves by the port that it came in by stays on one rail of the network. One that leaves at the far
  /// side of the host saves the way back, which counts where that is PCIe.
  enum class ExitPolicy : uint8_t { sameRail, farSide };

  Packing(const SearchSpace& space, double speed, ExitPolicy exit = ExitPolicy::sameRail);

  /// Adds channels until there are `wanted` or none is found.
  void fill(size_t wanted);
  /// Tears out and refills until there are `wanted`, or until `work` more has been done.
  void improve(size_t wanted, int64_t work);

  [[nodiscard]] std::vector<GraphChannel> channels() const;
  /// In units of about one look at one hop.
  [[nodiscard]] int64_t workDone() const { return work_; }

 private:
  using GpuSet = std::bitset<kMaxGpus>;

  struct Placed {
    std::vector<int> gpus;
    const NicEndpoint* entry = nullptr;
    const NicEndpoint* exit = nullptr;
  };

  struct Ranked {
    double cost;
    int index;

    bool operator<(const Ranked& other) const {
      return cost < other.cost || (cost == other.cost && index < other.index);
    }
  };

  /// How many more channels the leg has room for, as a fraction.
  [[nodiscard]] double room(const PathLoad& load) const;
  void book(const PathLoad& load, double channels);
  void book(const Placed& placed, double channels);
  /// Less is better, and always between 0 and 1.
  double crowding(double room);

  bool addOne();
  void findOpenHops();
  std::vector<Ranked> rankEntries();
  std::vector<Ranked> rankExits();
  bool walk();
  bool extend();
  [[nodiscard]] bool canFinish(int here) const;

  const SearchSpace& space_;
  ExitPolicy exit_;
  std::vector<double> left_;  ///< By link, in channels.
  std::vector<Placed> placed_;
  bool shuffles_ = false;
  Random random_;
  int64_t work_ = 0;

  // The channel being sought.
  Placed current_;
  int last_ = -1;  ///< Where it must arrive in the end, if anywhere.
  GpuSet unvisited_;
  std::vector<GpuSet> successors_;
  std::vector<GpuSet> predecessors_;
  std::vector<std::vector<Ranked>> choices_;  ///< By depth.
  int stepsLeft_ = 0;
};

}  // namespace braid::topology
