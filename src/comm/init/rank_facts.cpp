#include "comm/init/rank_facts.hpp"

#include <sched.h>

#include <set>

#include "base/system.hpp"
#include "bootstrap/interfaces.hpp"

namespace braid {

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
                  .settings = {.firstSequence = settings.firstSequence,
                               .fusionBytes = settings.fusionDisabled ? 0 : settings.fusionBytes,
                               .networkDelay = settings.network.delayMicroseconds,
                               .localDelay = settings.localDelayMicroseconds,
                               .linkBytes = static_cast<uint32_t>(settings.linkBytes),
                               .transferChunkBytes = settings.network.transferChunkBytes,
                               .minChannels = settings.minChannels,
                               .maxChannels = settings.maxChannels,
                               .deterministic = settings.deterministic,
                               .p2pDisabled = settings.p2pDisabled,
                               .sharedMemoryDisabled = settings.network.sharedMemoryDisabled,
                               .alwaysProxies = settings.network.alwaysProxies,
                               .pxnDisabled = settings.network.pxnDisabled,
                               .singleCopy = settings.singleCopy}};
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  for (size_t core = 0; core < facts.cores.size(); ++core) facts.cores[core] = !known || CPU_ISSET(core, &allowed);
  return facts;
}

std::string RankFacts::describe(int rank) const {
  return text("rank {} (host {}, process {})", rank, host.view(), process);
}

std::vector<GpuUse> gpuUses(std::span<const RankFacts> ranks) {
  std::vector<GpuUse> uses;
  for (const RankFacts& rank : ranks) {
    if (rank.device.isGpu) uses.push_back(rank.device.gpu);
  }
  return uses;
}

bool eachHasOwnShareableGpu(std::span<const RankFacts> ranks) {
  std::set<uint64_t> gpus;
  return std::ranges::all_of(ranks, [&](const RankFacts& rank) {
    return rank.device.sharesMemory && gpus.insert(rank.device.gpu.own).second;
  });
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
  // Blocks that wait for each other must all be running, and each fills a multiprocessor. One stays free, so that a
  // full GPU shows that several communicators are busy (executor/cuda/admission.hpp).
  const int sharers = mostSharers(gpuUses(ranks));
  for (const RankFacts& rank : ranks) limit = std::min(limit, (rank.device.multiprocessors - 1) / sharers);
  if (limit == 0) fail(ncclInvalidUsage, "{} ranks share a GPU that has no more multiprocessors than that", sharers);
  return limit;
}

}  // namespace braid
