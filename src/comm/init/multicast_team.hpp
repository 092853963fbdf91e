// Takes all of a communicator's ranks through the making of a multicast object for each host. CUDA blocks a rank that
// binds its memory until all have joined, so they compare outcomes after each step, and none goes on unless all can.
#pragma once

#include <algorithm>

#include "bootstrap/control_ring.hpp"
#include "memory/multicast.hpp"

namespace braid {

/// All ranks must make the same calls. Each returns the same on all of them.
class MulticastTeam {
 public:
  MulticastTeam(ControlRing& ring, int rank, std::span<const int32_t> hostOfRank, const Deadline& deadline)
      : ring_(ring),
        rank_(rank),
        first_(static_cast<int32_t>(std::ranges::find(hostOfRank, hostOfRank[rank]) - hostOfRank.begin())),
        neighbours_(std::ranges::count(hostOfRank, hostOfRank[rank]) - 1),
        deadline_(deadline) {}

  /// Runs `step`, and returns whether it has thrown on no rank. It is also a barrier.
  [[nodiscard]] bool succeeds(const std::function<void()>& step);
  [[nodiscard]] bool connect(Multicast& multicast);

  /// Why a step has failed. It is empty on all but the first rank on which it did.
  [[nodiscard]] const std::string& cause() const { return cause_; }

 private:
  /// Gives all ranks of a host the first one's handle.
  MemoryHandle broadcast(MemoryHandle own);

  ControlRing& ring_;
  int32_t rank_;
  int32_t first_;  ///< The first rank of this one's host.
  ptrdiff_t neighbours_;
  const Deadline& deadline_;
  std::string cause_;
};

}  // namespace braid
