#include "plan/gpu_sharing.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.hpp"

namespace braid {
namespace {

std::map<uint64_t, std::vector<int>> ranksByGpu(std::span<const GpuUse> ranks) {
  std::map<uint64_t, std::vector<int>> byGpu;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) byGpu[ranks[rank].own].push_back(rank);
  return byGpu;
}

}  // namespace

Sharing sharingOf(std::span<const GpuUse> ranks, int rank) {
  Sharing sharing;
  for (const auto& [gpu, sharers] : ranksByGpu(ranks)) {
    std::multiset<uint64_t> processes;
    for (const int sharer : sharers) processes.insert(ranks[sharer].process);
    const bool areTimeSliced = sharers.size() > 1 && std::ranges::adjacent_find(processes) == processes.end() &&
                               std::ranges::any_of(sharers, [&](int sharer) { return ranks[sharer].isTimeSliced; });
    sharing.anyTimeSliced |= areTimeSliced;
    if (gpu != ranks[rank].own) continue;
    sharing.threads = static_cast<int>(processes.count(ranks[rank].process));
    if (areTimeSliced) sharing.timeSlicedRanks = sharers;
  }
  return sharing;
}

Launching launchingOf(std::span<const GpuUse> ranks) {
  if (sharingOf(ranks, 0).anyTimeSliced) return Launching::timeSliced;
  std::set<std::pair<uint64_t, uint64_t>> places;
  for (const GpuUse& rank : ranks) places.emplace(rank.own, rank.process);
  return places.size() < ranks.size() ? Launching::together : Launching::alone;
}

int mostSharers(std::span<const GpuUse> ranks) {
  int most = 0;
  for (const auto& [gpu, sharers] : ranksByGpu(ranks)) most = std::max(most, static_cast<int>(sharers.size()));
  for (const GpuUse& rank : ranks) most = std::max(most, rank.sharersBefore);
  return most;
}

void checkSharing(std::span<const GpuUse> ranks, std::optional<bool> allowed) {
  if (allowed.value_or(false)) return;
  const auto byGpu = ranksByGpu(ranks);
  const auto seesIdleGpu = [&](int rank) {
    return std::ranges::any_of(ranks[rank].unclaimed, [&](uint64_t gpu) { return gpu != 0 && !byGpu.contains(gpu); });
  };
  for (const auto& [gpu, sharers] : byGpu) {
    if (sharers.size() == 1) continue;
    if (allowed.has_value()) {
      fail(ncclInvalidUsage, "Duplicate GPU detected: ranks {} share one, which NCCL_MULTI_RANK_GPU_ENABLE=0 forbids",
           formatRanks(sharers));
    }
    if (std::ranges::any_of(sharers, seesIdleGpu)) {
      fail(ncclInvalidUsage,
           "Duplicate GPU detected: ranks {} share one while another is unused. Select each rank's device before init, "
           "or set NCCL_MULTI_RANK_GPU_ENABLE=1",
           formatRanks(sharers));
    }
  }
}

}  // namespace braid
