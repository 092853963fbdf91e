// What each rank tells all others at the start of init, and the checks and limits that follow from it.
#pragma once

#include <bitset>

#include "bootstrap/listener.hpp"
#include "executor/executor.hpp"

namespace braid {

using RankMask = std::bitset<kMaxRanks>;

struct RankFacts {
  /// The number of settings that shape a schedule, and that must therefore be equal on all ranks.
  static constexpr size_t kSharedSettings = 11;

  FixedText<64> host;
  int32_t process = 0;
  uint64_t kernel = 0;   ///< Equal for ranks that run on one machine.
  uint64_t network = 0;  ///< Equal for ranks that also share a network namespace, and so a loopback.
  uint64_t hostKey = 0;  ///< Equal for ranks that may be able to share memory.
  uint64_t nonce = 0;    ///< Random. Rank 0's goes into the job's id.
  bool namesTopologyFile = false;
  DeviceFacts device;
  Address exchange;         ///< Where the rank's DescriptorExchange listens.
  std::bitset<1024> cores;  ///< The CPU cores that the rank may run on.
  std::array<uint64_t, kSharedSettings> settingHashes{};

  static RankFacts ofThisRank(const DeviceFacts& device, const Address& exchange, const Settings& settings);

  /// As in "rank 2 (host a, process 77)".
  [[nodiscard]] std::string describe(int rank) const;
};

/// Throws, the same on every rank, if the ranks differ in kind or in a setting that they must share.
void checkAgreement(std::span<const RankFacts> ranks);

/// How each rank uses its GPU, by rank. Empty for CPU ranks.
std::vector<GpuUse> gpuUses(std::span<const RankFacts> ranks);
/// The number of cores per rank on `rank`'s machine, rounded down. 0 means that ranks outnumber cores.
int coresForEach(std::span<const RankFacts> ranks, int rank);

/// The most channels that every rank's device can run at once.
int channelLimit(std::span<const RankFacts> ranks);

}  // namespace braid
