#include "comm/init/network_setup.hpp"

#include "base/log.hpp"

namespace braid {
namespace {

/// TCP connections to each peer. Many clouds and bonded links cap a single flow; loopback has no such cap.
constexpr int kDefaultStripes = 4;

/// Two proxy threads move nearly twice what one does. More are not the default, since each spins while a kernel runs.
constexpr int kDefaultThreads = 2;

/// The number of TCP connections to a peer, for each of a rank's proxy `threads`.
int stripeCount(const NetworkSettings& settings, Network network, int threads) {
  const bool isChosen = settings.socketsPerThread > 0 || settings.socketThreads > 0;
  const int usual = network == Network::loopback ? 1 : kDefaultStripes;
  const int all = isChosen ? std::max(settings.socketsPerThread, 1) * std::max(settings.socketThreads, 1) : usual;
  return std::min(ceilDiv(all, threads), Dialer::kMaxStripes);
}

/// A communicator has one plan, and TCP's has few channels. A few ranks without RDMA or a plugin must not force that on
/// the links between the others.
bool isMostlyFast(const auto& facts, auto isFast, std::span<const RankFacts> ranks) {
  std::vector<uint64_t> hosts;
  for (size_t rank = 0; rank < facts.size(); ++rank) {
    if (isFast(facts[rank])) hosts.push_back(ranks[rank].hostKey);
  }
  if (hosts.size() == facts.size()) return true;
  return 2 * hosts.size() > facts.size() && std::ranges::count(hosts, hosts.front()) < std::ssize(hosts);
}

}  // namespace

NetworkSetup::NetworkSetup(const TransportSetup& setup, const Routing& routing)
    : setup_(setup), cores_(routing.cores), plugin_(setup), ucx_(setup) {
  NetworkFacts own;
  const auto addDialer = [&] {
    const size_t index = dialers_.size();
    const std::string interface = routing.nics.empty() ? "" : routing.nics[index % routing.nics.size()];
    dialers_.push_back(std::make_unique<Dialer>(setup.exchange.secret(), setup.rank, interface, setup.settings));
    own.addressLists[index] = dialers_.back()->addressList();
  };
  addDialer();
  own.plugin = plugin_.open(routing);
  if (!plugin_.access()) own.ucx = ucx_.open(routing, own.addressLists[0]);
  own.threads = threadsWanted();
  while (std::ssize(dialers_) < own.threads) addDialer();
  facts_ = setup.ring.allGather(own, setup.deadline);
  std::vector<UcxFacts> ucxFacts(facts_.size());
  std::ranges::transform(facts_, ucxFacts.begin(), &NetworkFacts::ucx);
  if (!plugin_.access()) ucx_.reportFallToTcp(ucxFacts);
  std::vector<PluginFacts> pluginFacts(facts_.size());
  std::ranges::transform(facts_, pluginFacts.begin(), &NetworkFacts::plugin);
  plugin_.reportMixture(pluginFacts);
  const uint64_t kernel = setup.ranks.front().kernel;
  const auto hasPlugin = [](const NetworkFacts& each) { return each.plugin.name != 0; };
  const auto hasRdma = [](const NetworkFacts& each) { return each.ucx.hasRdma; };
  if (isMostlyFast(facts_, hasPlugin, setup.ranks) || isMostlyFast(facts_, hasRdma, setup.ranks)) {
    network_ = Network::rdma;
  } else if (std::ranges::count(setup.ranks, kernel, &RankFacts::kernel) == std::ssize(facts_)) {
    network_ = Network::loopback;
  }
}

bool NetworkSetup::hasGpuDirect() const {
  return std::ranges::all_of(
      facts_, [](const NetworkFacts& each) { return each.plugin.hasGpuDirect || each.ucx.hasGpuDirect; });
}

PeerPath NetworkSetup::pathTo(int peer) const {
  const NetworkFacts& own = facts_[setup_.rank];
  const NetworkFacts& other = facts_[peer];
  if (own.plugin.pairsWith(other.plugin))
    return {PeerPath::Kind::plugin, other.plugin.hasGpuDirect, own.plugin.hasGpuDirect};
  if (own.ucx.pairsWith(other.ucx)) return {PeerPath::Kind::ucx, other.ucx.hasGpuDirect, own.ucx.hasGpuDirect};
  return {PeerPath::Kind::tcp};  // A socket cannot read GPU memory.
}

int NetworkSetup::threadsWanted() const {
  const NetworkSettings& settings = setup_.settings.network;
  if (plugin_.access() || ucx_.isOpen() || (!setup_.ranks[setup_.rank].device.isGpu && !settings.alwaysProxies))
    return 1;
  if (settings.socketThreads > 0) return std::min(settings.socketThreads, kMaxThreads);
  // The rank's own thread needs a core too.
  return std::clamp(coresForEach(setup_.ranks, setup_.rank) - 1, 1, kDefaultThreads);
}

std::shared_ptr<Proxy> NetworkSetup::makeProxy(const Connections& connections, const std::vector<bool>& remote) {
  if (std::ranges::count(remote, true) == 0) return nullptr;
  const Settings& settings = setup_.settings;
  std::vector<PeerPath> paths(remote.size());
  std::vector<bool> onDevice(remote.size());
  for (int peer = 0; peer < std::ssize(remote); ++peer) {
    if (remote[peer]) paths[peer] = pathTo(peer);
    onDevice[peer] = paths[peer].usesDeviceSlots;
  }

  const Machine& machine = connections.machine;
  const int threads = std::clamp(std::ranges::min(facts_, {}, &NetworkFacts::threads).threads, 1, machine.maxChannels);
  const bool takesLl = machine.fabric != Fabric::cpu || settings.network.alwaysProxies;
  const bool isPoolOnDevice = std::ranges::count(onDevice, true) > 0;
  const size_t poolBytes = 2 * machine.networkPool.bytes();
  const auto pools =
      poolBytes > 0 ? allocate(poolBytes, isPoolOnDevice ? SlotMemory::device : SlotMemory::host) : nullptr;
  std::vector<std::shared_ptr<Proxy>> pool;
  for (int thread = 0; thread < threads; ++thread) {
    std::vector<AddressList> addressLists(remote.size());
    for (size_t peer = 0; peer < remote.size(); ++peer) {
      if (remote[peer]) addressLists[peer] = facts_[peer].addressLists[thread];
    }
    dialers_[thread]->learn(std::move(addressLists));
    ProxyParts parts{.links = std::make_unique<NetworkLinks>(machine, connections.wiring, setup_.rank, remote, takesLl,
                                                             NetworkLinks::ChannelSubset{thread, threads}, onDevice),
                     .pools = pools,
                     .isPoolOnDevice = isPoolOnDevice,
                     .paths = paths,
                     .dialer = std::move(dialers_[thread]),
                     .ucx = ucx_.release(),
                     .plugin = plugin_.access(),
                     .peerTimeout = Seconds(settings.diagnostics.peerTimeout),
                     .secret = setup_.exchange.secret(),
                     .rank = setup_.rank,
                     .stripes = stripeCount(settings.network, network_, threads),
                     .crowded = coresForEach(setup_.ranks, setup_.rank) <= threads,
                     .cores = cores_};
    placeSlots(parts);
    if (thread == 0) logPaths(parts);
    pool.push_back(makeNetworkProxy(std::move(parts)));
  }
  return makeProxyPool(std::move(pool));
}

std::shared_ptr<std::byte> NetworkSetup::allocate(size_t bytes, SlotMemory kind) const {
  // A thread may have no link at all, and an allocation needs at least one byte.
  auto memory = setup_.device.slotMemory(std::max<size_t>(bytes, 1), kind);
  if (!memory) fail(ncclInternalError, "the device has no memory for the network's slots");
  return memory;
}

/// Allocates the slots of one proxy thread's links: the flagged lines in host memory, and the Simple areas in GPU
/// memory for the peers that GPUDirect RDMA serves.
void NetworkSetup::placeSlots(ProxyParts& parts) const {
  NetworkLinks& links = *parts.links;
  parts.lines = allocate(links.lineBytes(), SlotMemory::host);
  parts.bulk = allocate(links.bulkBytes(), SlotMemory::host);
  if (links.deviceBytes() > 0) parts.deviceBulk = allocate(links.deviceBytes(), SlotMemory::device);
  links.place(parts.lines.get(), parts.bulk.get(), setup_.settings.firstSequence, parts.deviceBulk.get());
  links.placePools(parts.pools.get());
  log::info(log::kAlloc, "rank {} has {} of slots for a proxy thread", parts.rank,
            formatBytes(links.lineBytes() + links.bulkBytes() + links.deviceBytes()));
}

void NetworkSetup::logPaths(const ProxyParts& parts) const {
  for (const auto kind : PeerPath::kRemoteKinds) {
    std::vector<int> reached;
    for (int peer = 0; peer < std::ssize(parts.paths); ++peer) {
      if (parts.paths[peer].kind == kind) reached.push_back(peer);
    }
    if (reached.empty()) continue;
    log::info(log::kInit | log::kNet, "rank {} reaches {} through {}{}", setup_.rank, formatRanks(reached),
              kind == PeerPath::Kind::plugin && parts.plugin ? parts.plugin->describe()
              : kind == PeerPath::Kind::ucx                  ? parts.ucx->name()
                                                             : "TCP, from " + parts.dialer->addressList().toString(),
              parts.paths[reached.front()].usesDeviceSlots ? ", with GPUDirect RDMA" : "");
    // Only the ranks before all such peers warn, which are usually those of the first host.
    if (kind != PeerPath::Kind::tcp && !setup_.settings.network.encryptionKey.empty() &&
        setup_.rank < reached.front()) {
      log::notice("the key does not encrypt data that goes through {}; set NCCL_NET=Socket to encrypt it",
                  kind == PeerPath::Kind::plugin ? "a network plugin" : "RDMA");
    }
  }
}

}  // namespace braid
