// What ranks tell each other at init, and what follows from all of it.
#pragma once

#include <bitset>

#include "bootstrap/listener.hpp"
#include "executor/executor.hpp"

namespace braid {

struct RankFacts {
  /// The settings that shape a schedule, which all ranks must share.
  static constexpr size_t kSharedSettings = 11;

  FixedText<64> host;
  int32_t process = 0;
  uint64_t kernel = 0;         ///< Equal for ranks that run on one machine.
  uint64_t network = 0;        ///< Equal for ranks that share its loopback too.
  uint64_t neighbourhood = 0;  ///< Equal for ranks that may be able to share memory.
  uint64_t nonce = 0;
  bool namesTopologyFile = false;
  DeviceFacts device;
  Address exchange;
  std::bitset<1024> cores;  ///< Those that the rank may run on.
  std::array<uint64_t, kSharedSettings> settingHashes{};

  static RankFacts ofThisRank(const DeviceFacts& device, const Address& exchange, const Settings& settings);

  /// As in "rank 2 (host a, process 77)".
  [[nodiscard]] std::string describe(int rank) const;
};

/// Throws, the same on every rank, if the ranks differ in kind or in a setting that they must share.
void checkAgreement(std::span<const RankFacts> ranks);

/// Empty for CPU ranks.
std::vector<GpuUse> gpuUses(std::span<const RankFacts> ranks);
/// The cores that the ranks on this one's machine may use, for each of them and rounded down.
int coresForEach(std::span<const RankFacts> ranks, int rank);

/// The most channels that every rank's device can run at once.
int channelLimit(std::span<const RankFacts> ranks);

}  // namespace braid
