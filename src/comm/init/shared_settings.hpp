// The settings that shape a schedule, and that must therefore mean the same on all ranks. Ranks compare what follows
// from a setting and not its text, so each comparison comes at the stage of init that knows enough for it.
#pragma once

#include "comm/init/rank_facts.hpp"
#include "plan/machine.hpp"

namespace braid {

// The checks throw, the same on every rank, an error that names the setting and two ranks.

/// Checks the ranks' kind of device, and the settings that decide how they connect.
void checkAgreement(std::span<const RankFacts> ranks);

/// The settings with the largest NCCL_BUFFSIZE and NCCL_P2P_NET_CHUNKSIZE that any rank has. They may differ, since a
/// network plugin sets them where it loads. One rank also suffices to turn PXN off, or single copy on.
Settings withCommonValues(std::span<const RankFacts> ranks, Settings settings);

/// Checks that every rank's settings give the same channels, before any arena is made for them. `unsized` is the
/// machine as sizeMachine() gets it.
void checkChannels(std::span<const RankFacts> ranks, const Machine& unsized, Settings settings);

/// Hashes of what a rank's settings leave the planner on the finished machine.
struct PlannerInputs {
  uint64_t algorithms = 0;
  uint64_t protocols = 0;
  uint64_t costModel = 0;

  static PlannerInputs of(const Machine& machine, const Settings& settings);
  /// Compares rank 0's inputs with those of `rank`.
  void checkAgainst(const PlannerInputs& other, int rank, std::span<const RankFacts> ranks) const;
};

}  // namespace braid
