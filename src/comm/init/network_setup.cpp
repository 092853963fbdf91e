#include "comm/init/network_setup.hpp"

#include "base/log.hpp"
#include "bootstrap/interfaces.hpp"

namespace braid {
namespace {

/// A single flow is capped on many clouds and bonded links. Within one kernel there is no such cap.
constexpr int kDefaultStripes = 4;

/// Two threads nearly double what one moves, and each further one spins while a kernel runs.
constexpr int kDefaultThreads = 2;

/// For each of a rank's `threads`.
int stripeCount(const NetworkSettings& settings, Network network, int threads) {
  const bool isChosen = settings.socketsPerThread > 0 || settings.socketThreads > 0;
  const int usual = network == Network::loopback ? 1 : kDefaultStripes;
  const int all = isChosen ? std::max(settings.socketsPerThread, 1) * std::max(settings.socketThreads, 1) : usual;
  return std::min(ceilDiv(all, threads), Dialer::kMaxStripes);
}

/// The interface for UCX's TCP lane, which cannot try several.
std::string bestInterface(const AddressList& own, bool allShareLoopback) {
  const std::vector<Interface> all = listInterfaces();
  const IpAddress address =
      allShareLoopback && own.loopbackFamily != 0 ? IpAddress::loopback(own.loopbackFamily) : own.hosts().front();
  const auto found = std::ranges::find(all, address, &Interface::address);
  return found != all.end() ? found->name : "all";
}

}  // namespace

NetworkSetup::NetworkSetup(const TransportSetup& connector, const Routing& routing)
    : connector_(connector), cores_(routing.cores) {
  Offer own;
  const auto addDialer = [&] {
    const size_t index = dialers_.size();
    const std::string interface = routing.nics.empty() ? "" : routing.nics[index % routing.nics.size()];
    dialers_.push_back(std::make_unique<Dialer>(connector.exchange.secret(), connector.rank, interface));
    own.addressLists[index] = dialers_.back()->addressList();
  };
  addDialer();
  openUcx(routing);
  own.threads = threadsWanted();
  while (std::ssize(dialers_) < own.threads) addDialer();
  own.hasUcx = ucx_ != nullptr;
  own.hasRdma = ucx_ && ucx_->usesRdma();
  own.hasDeviceSlots = ucx_ && ucx_->takesGpuMemory();
  offers_ = connector.ring.allGather(own, connector.deadline);
  const uint64_t kernel = connector.ranks.front().kernel;
  if (std::ranges::all_of(offers_, &Offer::hasRdma)) {
    network_ = Network::rdma;
  } else if (std::ranges::count(connector.ranks, kernel, &RankFacts::kernel) == std::ssize(offers_)) {
    network_ = Network::loopback;
  }
}

void NetworkSetup::openUcx(const Routing& routing) {
  const NetworkSettings& settings = connector_.settings.network;
  if (settings.choice == NetworkChoice::tcp) return;
  const RankFacts& own = connector_.ranks[connector_.rank];
  Ucx::Request request{.rdmaPorts = rdmaPorts(connector_.settings, routing.nics),
                       .wantsGpuMemory = own.device.gpuDirect && routing.gpuDirect};
  const bool isForced = settings.choice == NetworkChoice::ucx;
  if (request.rdmaPorts.empty()) {
    if (!settings.rdmaDevices.empty() && !settings.rdmaDisabled) {
      log::warn("NCCL_IB_HCA={} leaves no active RDMA device", settings.rdmaDevices.text());
    }
    if (!isForced) return;
    const auto sharers = std::ranges::count(connector_.ranks, own.network, &RankFacts::network);
    request.interface = bestInterface(dialers_.front()->addressList(), sharers == std::ssize(connector_.ranks));
  }
  try {
    ucx_ = std::make_unique<Ucx>(request);
  } catch (const Error& error) {
    if (isForced) fail(error.code(), "NCCL_NET asks for UCX: {}", error.what());
    log::warn("rank {} uses TCP, though it has {}: {}", connector_.rank, join(request.rdmaPorts, ", "), error.what());
  }
}

int NetworkSetup::threadsWanted() const {
  const NetworkSettings& settings = connector_.settings.network;
  if (ucx_ || (!connector_.ranks[connector_.rank].device.isGpu && !settings.alwaysProxies)) return 1;
  if (settings.socketThreads > 0) return std::min(settings.socketThreads, kMaxThreads);
  // The rank's own thread needs a core too.
  return std::clamp(coresForEach(connector_.ranks, connector_.rank) - 1, 1, kDefaultThreads);
}

std::shared_ptr<Proxy> NetworkSetup::makeProxy(const Connections& connections, const std::vector<bool>& remote) {
  if (std::ranges::count(remote, true) == 0) return nullptr;
  const Settings& settings = connector_.settings;
  const Offer& own = offers_[connector_.rank];
  std::vector<PeerPath> paths(remote.size());
  for (size_t peer = 0; peer < remote.size(); ++peer) {
    const Offer& other = offers_[peer];
    const bool takesUcx = own.hasUcx && other.hasUcx && own.hasRdma == other.hasRdma;
    if (remote[peer]) paths[peer] = {takesUcx ? PeerPath::Kind::ucx : PeerPath::Kind::tcp, other.hasDeviceSlots};
  }

  const Machine& machine = connections.machine;
  const int threads = std::clamp(std::ranges::min(offers_, {}, &Offer::threads).threads, 1, machine.maxChannels);
  const bool takesLl = machine.fabric != Fabric::cpu || settings.network.alwaysProxies;
  std::vector<std::shared_ptr<Proxy>> team;
  for (int thread = 0; thread < threads; ++thread) {
    std::vector<AddressList> addressLists(remote.size());
    for (size_t peer = 0; peer < remote.size(); ++peer) {
      if (remote[peer]) addressLists[peer] = offers_[peer].addressLists[thread];
    }
    dialers_[thread]->learn(std::move(addressLists));
    ProxyParts parts{.links = std::make_unique<NetworkLinks>(machine, connections.wiring, connector_.rank, remote,
                                                             takesLl, NetworkLinks::ChannelSubset{thread, threads}),
                     .paths = paths,
                     .dialer = std::move(dialers_[thread]),
                     .ucx = std::move(ucx_),
                     .secret = connector_.exchange.secret(),
                     .rank = connector_.rank,
                     .stripes = stripeCount(settings.network, network_, threads),
                     .crowded = coresForEach(connector_.ranks, connector_.rank) <= threads,
                     .cores = cores_};
    placeSlots(parts);
    if (thread == 0) logPaths(parts);
    team.push_back(makeNetworkProxy(std::move(parts)));
  }
  return makeProxyPool(std::move(team));
}

void NetworkSetup::placeSlots(ProxyParts& parts) const {
  // A thread may have no link at all.
  const size_t lineBytes = std::max<size_t>(parts.links->lineBytes(), 1);
  const size_t bulkBytes = std::max<size_t>(parts.links->bulkBytes(), 1);
  const Device& device = connector_.device;
  parts.lines = device.slotMemory(lineBytes, SlotMemory::host);
  // A socket cannot read GPU memory.
  if (offers_[parts.rank].hasDeviceSlots &&
      std::ranges::count(parts.paths, PeerPath::Kind::tcp, &PeerPath::kind) == 0) {
    parts.bulk = device.slotMemory(bulkBytes, SlotMemory::device);
  }
  parts.bulkKind = parts.bulk ? SlotMemory::device : SlotMemory::host;
  if (!parts.bulk) parts.bulk = device.slotMemory(bulkBytes, SlotMemory::host);
  if (!parts.lines || !parts.bulk) fail(ncclInternalError, "the device has no memory for the network's slots");
  parts.links->place(parts.lines.get(), parts.bulk.get(), connector_.settings.firstSequence);
  log::info(log::kAlloc, "rank {} has {} of slots for a proxy thread", parts.rank, formatBytes(lineBytes + bulkBytes));
}

void NetworkSetup::logPaths(const ProxyParts& parts) const {
  for (const auto kind : {PeerPath::Kind::tcp, PeerPath::Kind::ucx}) {
    std::vector<int> reached;
    for (int peer = 0; peer < std::ssize(parts.paths); ++peer) {
      if (parts.paths[peer].kind == kind) reached.push_back(peer);
    }
    if (reached.empty()) continue;
    log::info(log::kInit | log::kNet, "rank {} reaches {} through {}{}", connector_.rank, formatRanks(reached),
              kind == PeerPath::Kind::ucx ? parts.ucx->name() : "TCP, from " + parts.dialer->addressList().toString(),
              parts.bulkKind == SlotMemory::device ? ", with GPUDirect RDMA" : "");
  }
}

}  // namespace braid
