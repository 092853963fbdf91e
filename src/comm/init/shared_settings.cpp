#include "comm/init/shared_settings.hpp"

#include <set>

#include "plan/enabled_algorithms.hpp"
#include "plan/fabric_constants.hpp"
#include "transport/slot_sizes.hpp"

namespace braid {
namespace {

/// The default count of channels where ranks share a GPU.
constexpr int kDefaultChannelLimit = 32;

void requireSame(bool isSame, std::string_view setting, std::span<const RankFacts> ranks, int rank) {
  if (isSame) return;
  fail(ncclInvalidUsage, "{} differs between {} and {}; all ranks need the same value", setting, ranks[0].describe(0),
       ranks[rank].describe(rank));
}

/// A limit below the default that only some ranks have is refused even where it changes nothing, as on CPUs. The same
/// job would otherwise fail only once it runs on GPUs.
int tightLimitOf(const RankFacts::SharedSettings& settings) {
  return settings.maxChannels == 0 ? kDefaultChannelLimit : std::min(settings.maxChannels, kDefaultChannelLimit);
}

template <class Enum>
uint64_t hashOfLists(const std::array<std::vector<Enum>, kCollectiveCount>& lists) {
  uint64_t hash = 0;
  for (const std::vector<Enum>& list : lists) {
    hash = scramble(hash + list.size());
    for (const Enum value : list) hash = scramble(hash + indexOf(value));
  }
  return hash;
}

}  // namespace

void checkAgreement(std::span<const RankFacts> ranks) {
  std::array<std::vector<int>, 2> byKind;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) byKind[ranks[rank].device.isGpu ? 1 : 0].push_back(rank);
  if (!byKind[0].empty() && !byKind[1].empty()) {
    fail(ncclInvalidUsage, "a communicator cannot mix CPU ranks ({}) and GPU ranks ({}); see BRAID_DEVICE",
         formatRanks(byKind[0]), formatRanks(byKind[1]));
  }
  const bool onGpus = byKind[0].empty();
  const RankFacts::SharedSettings& first = ranks[0].settings;
  for (int rank = 1; rank < std::ssize(ranks); ++rank) {
    const RankFacts::SharedSettings& other = ranks[rank].settings;
    const auto require = [&](bool isSame, std::string_view setting) { requireSame(isSame, setting, ranks, rank); };
    require(tightLimitOf(first) == tightLimitOf(other), "NCCL_MAX_CTAS");
    require(first.deterministic == other.deterministic, "BRAID_DETERMINISTIC");
    require(first.p2pDisabled == other.p2pDisabled || !onGpus, "NCCL_P2P_DISABLE");
    require(first.firstSequence == other.firstSequence, "BRAID_FIRST_SEQUENCE");
    require(first.networkDelay == other.networkDelay, "BRAID_NETWORK_DELAY");
    require(first.localDelay == other.localDelay, "BRAID_LOCAL_DELAY");
    require(first.fusionBytes == other.fusionBytes, "NCCL_AGG_CHANNEL_SIZE or NCCL_FLUSH_ENABLE");
    require(first.sharedMemoryDisabled == other.sharedMemoryDisabled, "NCCL_SHM_DISABLE");
    require(first.alwaysProxies == other.alwaysProxies || onGpus, "BRAID_ALWAYS_PROXY");
  }
}

Settings withCommonValues(std::span<const RankFacts> ranks, Settings settings) {
  for (const RankFacts& rank : ranks) {
    settings.linkBytes = std::max<uint64_t>(settings.linkBytes, rank.settings.linkBytes);
    uint32_t& chunk = settings.network.transferChunkBytes;
    chunk = std::max(chunk, rank.settings.transferChunkBytes);
    settings.network.pxnDisabled |= rank.settings.pxnDisabled;
    settings.singleCopy |= rank.settings.singleCopy;
  }
  return settings;
}

void checkChannels(std::span<const RankFacts> ranks, const Machine& unsized, Settings settings) {
  const int limit = channelLimit(ranks);
  const auto channelsWith = [&](int least, int most) {
    settings.minChannels = least;
    settings.maxChannels = most;
    Machine machine = unsized;
    sizeMachine(machine, limit, settings);
    return std::pair(machine.minChannels, machine.maxChannels);
  };
  const RankFacts::SharedSettings& first = ranks[0].settings;
  std::set<std::pair<int, int>> checked{{first.minChannels, first.maxChannels}};
  for (int rank = 1; rank < std::ssize(ranks); ++rank) {
    const RankFacts::SharedSettings& other = ranks[rank].settings;
    if (!checked.emplace(other.minChannels, other.maxChannels).second) continue;
    const auto expected = channelsWith(first.minChannels, first.maxChannels);
    if (channelsWith(other.minChannels, other.maxChannels) == expected) continue;
    const bool isMinimum = channelsWith(other.minChannels, first.maxChannels) != expected;
    requireSame(false, isMinimum ? "NCCL_MIN_CTAS" : "NCCL_MAX_CTAS", ranks, rank);
  }
}

PlannerInputs PlannerInputs::of(const Machine& machine, const Settings& settings) {
  const EnabledAlgorithms enabled = enabledAlgorithms(machine, settings);
  for (const ListWarning& warning : enabled.warnings) log::notice("{}", warning.message);
  PlannerInputs inputs{hashOfLists(enabled.algorithms), hashOfLists(enabled.protocols)};
  for (const NvlsUse use : enabled.nvls) inputs.algorithms = scramble(inputs.algorithms + indexOf(use));
  const FabricConstants constants = withOverrides(kFabricConstants[indexOf(machine.fabric)], machine.costModel);
  for (const NamedConstant& constant : namedConstants()) {
    // Adding 0 turns -0 into 0.
    inputs.costModel = scramble(inputs.costModel + std::bit_cast<uint64_t>(constant.of(constants) + 0.0));
  }
  return inputs;
}

void PlannerInputs::checkAgainst(const PlannerInputs& other, int rank, std::span<const RankFacts> ranks) const {
  requireSame(algorithms == other.algorithms, "NCCL_ALGO", ranks, rank);
  requireSame(protocols == other.protocols, "NCCL_PROTO", ranks, rank);
  requireSame(costModel == other.costModel, "BRAID_COST_MODEL", ranks, rank);
}

}  // namespace braid
