#include "comm/init/transport_setup.hpp"

#include <ranges>
#include <variant>

#include "base/log.hpp"
#include "comm/init/network_setup.hpp"
#include "comm/init/nvls_setup.hpp"
#include "comm/init/shared_settings.hpp"
#include "plan/enabled_algorithms.hpp"
#include "topology/affinity.hpp"
#include "transport/slot_sizes.hpp"

namespace braid {
namespace {

Wiring wiringOf(const Routing& routing, std::span<const int32_t> hostOfRank) {
  std::vector<Wiring::Host> hosts = Wiring::hostsOf(hostOfRank);
  for (size_t host = 0; host < routing.hosts.size(); ++host) {
    if (!routing.hosts[host].rings.empty()) hosts[host] = {routing.hosts[host].rings, routing.hosts[host].chains};
  }
  return {hosts, !routing.interconnect.allowsDirect};
}

/// Gives each pair of a host's ranks the best transport that works between them, if any does.
class LocalTransports {
 public:
  LocalTransports(const TransportSetup& setup, const JobHosts& job, const Routing& routing, Connections& connections)
      : setup_(setup),
        job_(job),
        handleKind_(job.handleKindOf(setup.rank)),
        routing_(routing),
        result_(connections),
        machine_(connections.machine),
        hosts_(Wiring::hostsOf(machine_.hostOfRank)),
        host_(hosts_[machine_.hostOfRank[setup.rank]].rings[0]) {
    for (const Wiring::Host& host : hosts_) unconnected_ += host.rings[0].size() * (host.rings[0].size() - 1) / 2;
  }

  /// Stops, and returns the first rank that says so, if the routing counts on peer memory between two GPUs that turn
  /// out to lack it.
  [[nodiscard]] std::optional<int> connect() {
    auto candidates = setup_.device.transports(setup_.settings, result_.devices, handleKind_);
    for (size_t i = 0; i < candidates.size() && !isComplete(); ++i) {
      const bool usesHostMemory = i + 1 == candidates.size();
      if (const auto rank = usesHostMemory ? firstWithoutPeerMemory() : std::nullopt) return rank;
      if (usesHostMemory && setup_.settings.network.sharedMemoryDisabled) break;
      attempt(std::move(candidates[i]), usesHostMemory);
    }
    return std::nullopt;
  }

  /// Why this rank could not map the memory of another GPU.
  [[nodiscard]] const std::string& refusal() const { return refusal_; }

  [[nodiscard]] bool isComplete() const { return unconnected_ == 0; }

 private:
  using RankPair = std::pair<uint16_t, uint16_t>;  ///< Two ranks, the lower first.

  /// What a rank says after trying a transport. As a rule it has mapped all its neighbours' arenas, so the report names
  /// the exceptions, and is short however many ranks there are.
  struct Reach {
    Fabric slowest;                ///< Among the neighbours whose arenas it has mapped.
    std::vector<uint16_t> missed;  ///< The neighbours that still lack a transport, and whose arenas it has not mapped.

    [[nodiscard]] Bytes encode() const {
      const auto list = std::as_bytes(std::span(missed));
      Bytes bytes(list.begin(), list.end());
      bytes.push_back(static_cast<std::byte>(slowest));
      return bytes;
    }

    static Reach decode(const Bytes& bytes, int rank) {
      if (bytes.size() % sizeof(uint16_t) != 1 || static_cast<Fabric>(bytes.back()) > Fabric::pcie)
        fail(ncclInvalidUsage, "rank {} is in another set-up call than this rank", rank);
      Reach reach{static_cast<Fabric>(bytes.back()), std::vector<uint16_t>(bytes.size() / sizeof(uint16_t))};
      std::copy(bytes.begin(), bytes.end() - 1, std::as_writable_bytes(std::span(reach.missed)).begin());
      return reach;
    }
  };

  [[nodiscard]] bool lacksTransport(int peer) const {
    return peer != setup_.rank && result_.arenas[peer].peer == nullptr;
  }

  [[nodiscard]] bool isOnOtherGpu(int peer) const {
    return result_.devices[peer].gpu.own != result_.devices[setup_.rank].gpu.own;
  }

  [[nodiscard]] topology::Medium mediumTo(int peer) const {
    if (!routing_.media.empty()) return routing_.media[peer];
    const auto level = setup_.settings.topology.p2pLevel;
    if (!level || !isOnOtherGpu(peer)) return topology::Medium::peerMemory;
    // Without NVML there are no paths. CUDA still tells NVLink from PCIe, and PCIe counts as the farthest.
    const bool hasNvlink = setup_.device.fabricTo(result_.devices[peer]) == Fabric::nvlink;
    const auto distance = hasNvlink ? PathType::nvl : PathType::sys;
    return distance <= *level ? topology::Medium::peerMemory : topology::Medium::hostMemory;
  }

  /// All ranks must call it, after they have tried peer memory.
  std::optional<int> firstWithoutPeerMemory() {
    const auto others = std::views::iota(0, machine_.ranks);
    if (setup_.settings.p2pDisabled || std::ranges::none_of(others, [&](int peer) { return isOnOtherGpu(peer); }))
      return std::nullopt;
    const auto wantsIt = [&](int peer) { return isOnOtherGpu(peer) && mayTry(peer, false); };
    if (!std::ranges::all_of(result_.devices, &DeviceFacts::sharesMemory) && std::ranges::any_of(host_, wantsIt))
      refusal_ = "a GPU of the job cannot share its memory, since it lacks CUDA's virtual memory management";
    const std::vector<uint8_t> refused = setup_.ring.allGather(uint8_t{!refusal_.empty()}, setup_.deadline);
    const auto first = std::ranges::find(refused, 1);
    return first == refused.end() ? std::nullopt : std::optional(static_cast<int>(first - refused.begin()));
  }

  [[nodiscard]] bool mayTry(int peer, bool usesHostMemory) const {
    const topology::Medium medium = mediumTo(peer);
    return lacksTransport(peer) && medium != topology::Medium::network &&
           (usesHostMemory || medium == topology::Medium::peerMemory);
  }

  /// Tries one transport for all pairs that have none yet. All ranks must call it.
  void attempt(std::unique_ptr<Transport> transport, bool usesHostMemory) {
    const int rank = setup_.rank;
    std::vector<std::byte*> attached(machine_.ranks);
    Reach reach{.slowest = machine_.fabric};
    const auto attach = [&](int peer, const MemoryHandle& arena) {
      if (!mayTry(peer, usesHostMemory)) {
        if (arena.fabric && refusal_.empty())
          refusal_ = text("the topology has no NVLink from rank {} to {}", rank, peer);
        return;
      }
      try {
        attached[peer] = transport->attach(peer, arena);
        const Fabric interconnect = routing_.hosts.empty() || machine_.fabric == Fabric::cpu
                                        ? setup_.device.fabricTo(result_.devices[peer])
                                        : searchedFabricTo(peer);
        const Fabric proved = lacksNvlinkTo(peer) ? Fabric::pcie : transport->fabric();
        if (!usesHostMemory && interconnect == Fabric::nvlink && proved == Fabric::pcie)
          log::notice("the topology shows NVLink between GPUs that the driver says have none; check NCCL_TOPO_FILE");
        reach.slowest = std::max({reach.slowest, proved, interconnect});
      } catch (const Error& error) {
        const std::string line = text("rank {} cannot reach {} through {}: {}", rank, setup_.ranks[peer].describe(peer),
                                      transport->name(), error.what());
        usesHostMemory ? log::warn("{}", line) : log::info(log::kInit | log::kP2p, "{}", line);
        if (refusal_.empty() && isOnOtherGpu(peer)) refusal_ = line;
      }
    };
    // Hosts that NVLink joins have all their pairs connected by the first transport, or are planned afresh.
    const bool takesPart = host_.size() > 1 && !(usesHostMemory && handleKind_ == HandleKind::fabric);
    const MemoryHandle own = takesPart ? createArena(*transport) : MemoryHandle{};
    job_.exchange(setup_, own, [&](int peer, const MemoryHandle& arena) {
      if (own) attach(peer, arena);
    });
    std::ranges::copy_if(host_, std::back_inserter(reach.missed),
                         [&](int peer) { return lacksTransport(peer) && attached[peer] == nullptr; });
    const std::vector<RankPair> failed = failedPairs(setup_.ring.allGatherBlobs(reach.encode(), setup_.deadline));
    if (std::exchange(unconnected_, failed.size()) != failed.size() && std::exchange(hasPairs_, true))
      machine_.uniform = false;

    std::vector<int> reached;
    for (const int peer : host_) {
      if (attached[peer] == nullptr || std::ranges::binary_search(failed, RankPair(std::minmax(rank, peer)))) continue;
      result_.arenas[peer] = {transport->arena(), attached[peer]};
      reached.push_back(peer);
    }
    if (!reached.empty()) {
      log::info(log::kInit | log::kP2p | log::kShm, "rank {} reaches {} through {}", rank, formatRanks(reached),
                transport->name());
    }
    if (own) result_.transports.push_back(std::move(transport));
  }

  /// Returns no handle if a fabric handle is refused, since the job can do without NVLink between its hosts.
  MemoryHandle createArena(Transport& transport) {
    const size_t bytes = ArenaLayout(machine_).bytes();
    try {
      MemoryHandle handle = transport.create(bytes);
      log::info(log::kAlloc, "rank {} has an arena of {} in {}", setup_.rank, formatBytes(bytes), transport.name());
      return handle;
    } catch (const Error& error) {
      if (handleKind_ != HandleKind::fabric) throw;
      refusal_ = text("{} {}", setup_.ranks[setup_.rank].describe(setup_.rank), error.what());
      return {};
    }
  }

  /// Whether NVML lists no NVLink for one of the two GPUs, and CUDA does not vouch for one, as it cannot if a process
  /// sees only its own GPU. A stale topology file may claim one all the same, and LL128 gives wrong data over PCIe.
  [[nodiscard]] bool lacksNvlinkTo(int peer) const {
    const auto lacks = [&](int rank) { return job_.gpus[rank].dev >= 0 && job_.gpus[rank].nvlinks == 0; };
    return !job_.gpus.empty() && isOnOtherGpu(peer) && (lacks(setup_.rank) || lacks(peer)) &&
           setup_.device.fabricTo(result_.devices[peer]) != Fabric::nvlink;
  }

  /// After a topology search, a host counts as NVLink only if that joins every pair of its GPUs.
  [[nodiscard]] Fabric searchedFabricTo(int peer) const {
    const bool sharesGpu = setup_.device.fabricTo(result_.devices[peer]) == Fabric::sharedGpu;
    if (sharesGpu && !routing_.standsIn) return Fabric::sharedGpu;
    return routing_.interconnect.allNvlink ? Fabric::nvlink : Fabric::pcie;
  }

  /// Takes all ranks' reports, and returns the pairs that are left without a transport, sorted. A transport counts for
  /// a pair only once each has mapped the other's arena.
  std::vector<RankPair> failedPairs(const std::vector<Bytes>& reports) {
    std::vector<RankPair> failed;
    for (int rank = 0; rank < machine_.ranks; ++rank) {
      const Reach reach = Reach::decode(reports[rank], rank);
      machine_.fabric = std::max(machine_.fabric, reach.slowest);
      for (const int peer : reach.missed) failed.emplace_back(std::minmax(rank, peer));
    }
    std::ranges::sort(failed);
    failed.erase(std::ranges::unique(failed).begin(), failed.end());
    return failed;
  }

  const TransportSetup& setup_;
  const JobHosts& job_;
  HandleKind handleKind_;
  const Routing& routing_;
  Connections& result_;
  Machine& machine_;
  std::vector<Wiring::Host> hosts_;
  const Wiring::Order& host_;  ///< This rank's.
  size_t unconnected_ = 0;     ///< The pairs within hosts that have no transport yet.
  bool hasPairs_ = false;      ///< Whether an earlier transport has connected any pair.
  std::string refusal_;
};

/// The plan counted on peer memory that does not work. All ranks find that alike.
struct RefusedMapping {
  bool isBetweenHosts;
  std::string cause;  ///< Empty on all but one rank.
};

std::variant<Connections, RefusedMapping> planAndConnect(const TransportSetup& setup) {
  const std::span<const RankFacts> ranks = setup.ranks;
  const Settings& settings = setup.settings;
  const int rank = setup.rank;
  const auto count = static_cast<int>(ranks.size());
  const JobHosts hosts = JobHosts::find(setup);
  const std::vector<int32_t>& hostOfRank = hosts.hostOfRank;
  const Routing routing = chooseRouting(setup, hosts);
  const topology::ScopedAffinity nearGpu(routing.cores);
  Connections result{.machine = {.fabric = ranks.front().device.isGpu ? Fabric::sharedGpu : Fabric::cpu,
                                 .ranks = count,
                                 .hostOfRank = hostOfRank,
                                 .interconnect = routing.interconnect,
                                 .channelMultiple = routing.channelMultiple,
                                 .costModel = settings.costModel},
                     .wiring = wiringOf(routing, hostOfRank),
                     .rank = rank,
                     .job = ranks.front().nonce,
                     .crowded = coresForEach(ranks, rank) == 0,
                     .joinsHosts = hosts.joinsAny(),
                     .handles = hosts.handleKindOf(rank),
                     .arenas = std::vector<ArenaPair>(count)};
  result.devices.reserve(count);
  for (const RankFacts& peer : ranks) result.devices.push_back(peer.device);

  if (result.machine.fabric != Fabric::cpu) result.machine.launching = launchingOf(gpuUses(ranks));

  std::optional<NetworkSetup> network;
  const auto openNetwork = [&] {
    result.machine.network = network.emplace(setup, routing).network();
    result.machine.interconnect.lacksGpuDirect |= !network->hasGpuDirect();
  };
  if (result.wiring.commSize().hosts > 1 || routing.networkInsideHosts) openNetwork();
  checkChannels(ranks, result.machine, settings);
  sizeMachine(result.machine, channelLimit(ranks), withCommonValues(ranks, settings));

  LocalTransports neighbours(setup, hosts, routing, result);
  if (const std::optional<int> refused = neighbours.connect())
    return RefusedMapping{hosts.handleKindOf(*refused) == HandleKind::fabric,
                          *refused == rank ? neighbours.refusal() : ""};
  result.hasNetworkInHosts = !neighbours.isComplete();
  if (!network && result.hasNetworkInHosts) openNetwork();
  setUpNvls(setup, result);
  if (enabledAlgorithms(result.machine, settings).needsOneTree) result.wiring.keepOneTree();
  if (network) {
    std::vector<bool> remote(count);
    for (int peer = 0; peer < count; ++peer) remote[peer] = peer != rank && result.arenas[peer].peer == nullptr;
    result.proxy = network->makeProxy(result, remote);
  } else if (count > 1) {
    PluginSetup(setup).reportUnused();
  }
  return result;
}

}  // namespace

Connections TransportSetup::connect() const {
  Settings narrowed = settings;
  const TransportSetup attempt{ring, exchange, device, narrowed, ranks, rank, deadline, plugins};
  for (int refusalsInHosts = 0; refusalsInHosts < 3;) {
    auto outcome = planAndConnect(attempt);
    if (auto* connections = std::get_if<Connections>(&outcome)) return std::move(*connections);
    const auto& [isBetweenHosts, cause] = std::get<RefusedMapping>(outcome);
    if (isBetweenHosts) {
      narrowed.topology.joinsHosts = false;
      if (cause.empty()) continue;
      log::notice(
          "NVLink joins the hosts, but {}. The job is planned over the network, and will be slower. Check that "
          "nvidia-imex runs on each host (nvidia-imex-ctl -N) and that all ranks can open one channel in "
          "/dev/nvidia-caps-imex-channels, or set NCCL_MNNVL_ENABLE=0 to hide this line",
          cause);
    } else if (refusalsInHosts++ == 0) {
      // NVLink may work where PCIe does not, as between bridged GeForce cards, so it is given up last.
      narrowed.topology.p2pLevel = std::min(settings.topology.p2pLevel.value_or(PathType::nvl), PathType::nvl);
      if (cause.empty()) continue;
      log::notice(
          "{}. The job is planned without that peer access, and will be slower. Give each process access to all its "
          "host's GPUs, or set NCCL_P2P_DISABLE=1 to hide this line",
          cause);
    } else {
      narrowed.p2pDisabled = true;
    }
  }
  fail(ncclInternalError, "a plan without peer memory still counted on it");
}

}  // namespace braid
