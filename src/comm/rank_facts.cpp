#include "comm/rank_facts.hpp"

#include <sched.h>

#include "base/system.hpp"
#include "transport/slot_sizes.hpp"

namespace braid {
namespace {

/// NCCL's own limit unless told otherwise; more would take multiprocessors from the user's kernels.
constexpr int kDefaultGpuChannels = 32;

constexpr std::array<std::string_view, RankFacts::kSharedSettings> kSharedSettingNames{
    "NCCL_ALGO",           "NCCL_PROTO",       "NCCL_MIN_CTAS",        "NCCL_MAX_CTAS",
    "BRAID_DETERMINISTIC", "NCCL_P2P_DISABLE", "BRAID_FIRST_SEQUENCE", "NCCL_AGG_CHANNEL_SIZE or NCCL_FLUSH_ENABLE"};

uint64_t hashIgnoringCase(std::string_view value) {
  uint64_t hash = 0;
  for (const char letter : value) {
    if (letter != ' ') hash = scramble(hash + (static_cast<uint8_t>(letter) | 0x20U));
  }
  return hash;
}

}  // namespace

RankFacts RankFacts::ofThisRank(const DeviceFacts& device, const Address& exchange, const Settings& settings) {
  RankFacts facts{.host = FixedText<64>(hostName()),
                  .process = getpid(),
                  .namesTopologyFile = settings.topology.namesFile(),
                  .device = device,
                  .exchange = exchange,
                  .settingHashes = {hashIgnoringCase(settings.algorithms), hashIgnoringCase(settings.protocols),
                                    uint64_t(settings.minChannels), uint64_t(settings.maxChannels),
                                    uint64_t{settings.deterministic}, uint64_t{settings.p2pDisabled},
                                    settings.firstSequence, settings.fusionDisabled ? 0 : settings.fusionBytes}};
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  for (size_t core = 0; core < facts.cores.size(); ++core) facts.cores[core] = !known || CPU_ISSET(core, &allowed);
  return facts;
}

std::string RankFacts::describe(int rank) const {
  return text("rank {} (host {}, process {})", rank, host.view(), process);
}

void checkAgreement(std::span<const RankFacts> ranks) {
  std::array<std::vector<int>, 2> byKind;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) byKind[ranks[rank].device.isGpu ? 1 : 0].push_back(rank);
  if (!byKind[0].empty() && !byKind[1].empty()) {
    fail(ncclInvalidUsage, "a communicator cannot mix CPU ranks ({}) and GPU ranks ({}); see BRAID_DEVICE",
         formatRanks(byKind[0]), formatRanks(byKind[1]));
  }
  for (int rank = 1; rank < std::ssize(ranks); ++rank) {
    for (size_t setting = 0; setting < kSharedSettingNames.size(); ++setting) {
      if (ranks[rank].settingHashes[setting] == ranks[0].settingHashes[setting]) continue;
      fail(ncclInvalidUsage, "{} differs between {} and {}; all ranks need the same value",
           kSharedSettingNames[setting], ranks[0].describe(0), ranks[rank].describe(rank));
    }
  }
}

std::vector<GpuUse> gpuUses(std::span<const RankFacts> ranks) {
  std::vector<GpuUse> uses;
  for (const RankFacts& rank : ranks) {
    if (rank.device.isGpu) uses.push_back(rank.device.gpu);
  }
  return uses;
}

bool outnumberCores(std::span<const RankFacts> ranks) {
  decltype(RankFacts::cores) cores;
  for (const RankFacts& rank : ranks) cores |= rank.cores;
  return ranks.size() > cores.count();
}

Machine sizeMachine(std::span<const RankFacts> ranks, const Settings& settings) {
  const bool onGpu = ranks.front().device.isGpu;
  Machine machine{.fabric = onGpu ? Fabric::sharedGpu : Fabric::cpu, .ranks = static_cast<int>(ranks.size())};
  int limit = settings.maxChannels > 0 ? std::min(settings.maxChannels, kMaxChannels) : kMaxChannels;
  if (onGpu) {
    // Blocks that wait for each other must all be running, and each fills a multiprocessor.
    const int sharers = mostSharers(gpuUses(ranks));
    for (const RankFacts& rank : ranks) limit = std::min(limit, rank.device.multiprocessors / sharers);
    if (limit == 0) fail(ncclInvalidUsage, "{} ranks share a GPU that has fewer multiprocessors than that", sharers);
  }
  const int gpuChannels = settings.maxChannels > 0 ? settings.maxChannels : kDefaultGpuChannels;
  machine.minChannels = std::clamp(settings.minChannels, 1, limit);
  // One thread serves a CPU rank, so further channels only help where the user asks for them.
  machine.maxChannels = std::clamp(onGpu ? gpuChannels : 1, machine.minChannels, limit);
  machine.routes =
      onGpu ? gpuRoutes(machine.ranks, machine.maxChannels) : cpuRoutes(machine.ranks, machine.maxChannels);
  return machine;
}

}  // namespace braid
