// Which ranks map each other's parts of a window. NCCL calls them an LSA team.
#pragma once

#include <cstdint>
#include <span>

namespace braid {

/// The GPUs of the largest NVLink domain.
constexpr int kMaxTeamRanks = 72;

/// Consecutive ranks.
struct WindowTeam {
  int first = 0;
  int size = 1;

  /// As in NCCL, all teams are equal in size. That is the largest size, up to `most`, at which no team spans two hosts.
  /// An empty `hostOfRank` stands for one host.
  static WindowTeam of(int rank, int ranks, std::span<const int32_t> hostOfRank, int most);

  [[nodiscard]] bool contains(int rank) const { return rank >= first && rank < first + size; }
  [[nodiscard]] int placeOf(int rank) const { return rank - first; }
};

}  // namespace braid
