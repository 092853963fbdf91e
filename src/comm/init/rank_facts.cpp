#include "comm/init/rank_facts.hpp"

#include <sched.h>

#include "base/system.hpp"
#include "bootstrap/interfaces.hpp"

namespace braid {
namespace {

/// In the order of RankFacts::settingHashes.
constexpr std::array<std::string_view, RankFacts::kSharedSettings> kSharedSettingNames{
    "NCCL_ALGO",           "NCCL_PROTO",         "NCCL_MIN_CTAS",        "NCCL_MAX_CTAS",
    "BRAID_DETERMINISTIC", "NCCL_P2P_DISABLE",   "BRAID_FIRST_SEQUENCE", "NCCL_AGG_CHANNEL_SIZE or NCCL_FLUSH_ENABLE",
    "NCCL_SHM_DISABLE",    "BRAID_ALWAYS_PROXY", "BRAID_COST_MODEL"};

uint64_t hashIgnoringCase(std::string_view value) {
  uint64_t hash = 0;
  for (const char letter : value) {
    if (letter != ' ') hash = scramble(hash + (static_cast<uint8_t>(letter) | 0x20U));
  }
  return hash;
}

}  // namespace

RankFacts RankFacts::ofThisRank(const DeviceFacts& device, const Address& exchange, const Settings& settings) {
  const uint64_t network = networkIdentity(listInterfaces());
  RankFacts facts{.host = FixedText<64>(hostName()),
                  .process = getpid(),
                  .kernel = kernelIdentity(),
                  .network = network,
                  .hostKey = hashOf(std::as_bytes(std::span(settings.network.hostId)), network),
                  .nonce = randomValue<uint64_t>(),
                  .namesTopologyFile = settings.topology.namesFile(),
                  .device = device,
                  .exchange = exchange,
                  .settingHashes = {hashIgnoringCase(settings.algorithms), hashIgnoringCase(settings.protocols),
                                    uint64_t(settings.minChannels), uint64_t(settings.maxChannels),
                                    uint64_t{settings.deterministic}, uint64_t{settings.p2pDisabled},
                                    settings.firstSequence, settings.fusionDisabled ? 0 : settings.fusionBytes,
                                    uint64_t{settings.network.sharedMemoryDisabled},
                                    uint64_t{settings.network.alwaysProxies}, hashIgnoringCase(settings.costModel)}};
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

int coresForEach(std::span<const RankFacts> ranks, int rank) {
  decltype(RankFacts::cores) cores;
  size_t count = 0;
  for (const RankFacts& other : ranks) {
    if (other.kernel != ranks[rank].kernel) continue;
    cores |= other.cores;
    ++count;
  }
  return static_cast<int>(cores.count() / count);
}

int channelLimit(std::span<const RankFacts> ranks) {
  int limit = kMaxChannels;
  if (!ranks.front().device.isGpu) return limit;
  // Blocks that wait for each other must all be running, and each fills a multiprocessor.
  const int sharers = mostSharers(gpuUses(ranks));
  for (const RankFacts& rank : ranks) limit = std::min(limit, rank.device.multiprocessors / sharers);
  if (limit == 0) fail(ncclInvalidUsage, "{} ranks share a GPU that has fewer multiprocessors than that", sharers);
  return limit;
}

}  // namespace braid
