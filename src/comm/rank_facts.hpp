// What ranks tell each other at init, and what follows from all of it.
#pragma once

#include <bitset>

#include "bootstrap/gate.hpp"
#include "executor/executor.hpp"

namespace braid {

struct RankFacts {
  /// The settings that shape a schedule, which all ranks must share.
  static constexpr size_t kSharedSettings = 8;

  FixedText<64> host;
  int32_t process = 0;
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
bool outnumberCores(std::span<const RankFacts> ranks);

/// Channels and slot sizes. The fabric is settled only by connecting.
Machine sizeMachine(std::span<const RankFacts> ranks, const Settings& settings);

}  // namespace braid
