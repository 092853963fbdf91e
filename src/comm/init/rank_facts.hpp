// What each rank tells all others at the start of init, and the limits that follow from it.
#pragma once

#include <bitset>

#include "bootstrap/listener.hpp"
#include "executor/executor.hpp"

namespace braid {

struct RankFacts {
  /// The settings that shared_settings.hpp compares before the ranks connect.
  struct SharedSettings {
    uint64_t firstSequence = 0;
    uint64_t fusionBytes = 0;  ///< 0 if fusion is off.
    double networkDelay = 0;
    double localDelay = 0;
    uint32_t linkBytes = 0;
    uint32_t transferChunkBytes = 0;
    int32_t minChannels = 0;
    int32_t maxChannels = 0;
    bool deterministic = false;
    bool p2pDisabled = false;
    bool sharedMemoryDisabled = false;
    bool alwaysProxies = false;
    bool pxnDisabled = false;
    bool singleCopy = false;
  };

  FixedText<64> host;
  int32_t process = 0;
  uint64_t kernel = 0;   ///< Equal for ranks that run on one machine.
  uint64_t network = 0;  ///< Equal for ranks that also share a network namespace, and so a loopback.
  uint64_t hostKey = 0;  ///< Equal for ranks that may be able to share memory.
  uint64_t nonce = 0;    ///< Random. Rank 0's goes into the job's id.
  bool namesTopologyFile = false;
  bool hasPlugin = false;
  DeviceFacts device;
  Address exchange;         ///< Where the rank's DescriptorExchange listens.
  std::bitset<1024> cores;  ///< The CPU cores that the rank may run on.
  SharedSettings settings;

  static RankFacts ofThisRank(const DeviceFacts& device, const Address& exchange, const Settings& settings);

  /// As in "rank 2 (host a, process 77)".
  [[nodiscard]] std::string describe(int rank) const;
};

/// How each rank uses its GPU, by rank. Empty for CPU ranks.
std::vector<GpuUse> gpuUses(std::span<const RankFacts> ranks);
/// Whether no two ranks share a GPU, and every GPU can export its memory.
bool eachHasOwnShareableGpu(std::span<const RankFacts> ranks);
/// The number of cores per rank on `rank`'s machine, rounded down. 0 means that ranks outnumber cores.
int coresForEach(std::span<const RankFacts> ranks, int rank);

/// The most channels that every rank's device can run at once.
int channelLimit(std::span<const RankFacts> ranks);

}  // namespace braid
