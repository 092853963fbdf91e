#include "comm/network_setup.hpp"

#include "base/log.hpp"
#include "bootstrap/interfaces.hpp"

namespace braid {
namespace {

/// A single flow is capped on many clouds and bonded links. Within one kernel there is no such cap.
constexpr int kDefaultStripes = 4;

int stripeCount(const NetworkSettings& settings, Network network) {
  if (settings.socketsPerThread == 0 && settings.socketThreads == 0) {
    return network == Network::loopback ? 1 : kDefaultStripes;
  }
  return std::min(std::max(settings.socketsPerThread, 1) * std::max(settings.socketThreads, 1), Dialer::kMaxStripes);
}

/// The interface for UCX's TCP lane, which cannot try several.
std::string bestInterface(const Contact& own, bool allShareLoopback) {
  const std::vector<Interface> all = listInterfaces();
  const IpAddress address =
      allShareLoopback && own.loopbackFamily != 0 ? IpAddress::loopback(own.loopbackFamily) : own.hosts().front();
  const auto found = std::ranges::find(all, address, &Interface::address);
  return found != all.end() ? found->name : "all";
}

}  // namespace

NetworkSetup::NetworkSetup(const Connector& connector, const Routing& routing) : connector_(connector) {
  parts_.secret = connector.exchange.secret();
  parts_.rank = connector.rank;
  parts_.cores = routing.cores;
  parts_.dialer = std::make_unique<Dialer>(parts_.secret, connector.rank, routing.nics.empty() ? "" : routing.nics[0]);
  openUcx(routing);
  const Ucx* ucx = parts_.ucx.get();
  offers_ = connector.ring.allGather(Offer{parts_.dialer->contact(), ucx != nullptr, ucx != nullptr && ucx->usesRdma(),
                                           ucx != nullptr && ucx->takesGpuMemory()},
                                     connector.patience);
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
    request.interface = bestInterface(parts_.dialer->contact(), sharers == std::ssize(connector_.ranks));
  }
  try {
    parts_.ucx = std::make_unique<Ucx>(request);
  } catch (const Error& error) {
    if (isForced) fail(error.code(), "NCCL_NET asks for UCX: {}", error.what());
    log::warn("rank {} uses TCP, though it has {}: {}", connector_.rank, join(request.rdmaPorts, ", "), error.what());
  }
}

std::shared_ptr<Proxy> NetworkSetup::makeProxy(const Connections& connections, const std::vector<bool>& remote) {
  if (std::ranges::count(remote, true) == 0) return nullptr;
  const Settings& settings = connector_.settings;
  const Offer& own = offers_[connector_.rank];
  std::vector<Contact> contacts(remote.size());
  parts_.paths.resize(remote.size());
  for (size_t peer = 0; peer < remote.size(); ++peer) {
    if (!remote[peer]) continue;
    const Offer& other = offers_[peer];
    const bool takesUcx = own.hasUcx && other.hasUcx && own.hasRdma == other.hasRdma;
    parts_.paths[peer] = {takesUcx ? PeerPath::Kind::ucx : PeerPath::Kind::tcp, other.hasDeviceSlots};
    contacts[peer] = other.contact;
  }
  parts_.dialer->learn(std::move(contacts));
  parts_.stripes = stripeCount(settings.network, network_);
  parts_.crowded = connections.crowded || settings.network.alwaysProxies;

  const bool takesLl = connections.machine.fabric != Fabric::cpu || settings.network.alwaysProxies;
  parts_.links =
      std::make_unique<RelayedLinks>(connections.machine, connections.wiring, connector_.rank, remote, takesLl);
  const Device& device = connector_.device;
  parts_.lines = device.slotMemory(parts_.links->lineBytes(), SlotMemory::host);
  // A socket cannot read GPU memory.
  if (own.hasDeviceSlots && std::ranges::count(parts_.paths, PeerPath::Kind::tcp, &PeerPath::kind) == 0) {
    parts_.bulk = device.slotMemory(parts_.links->bulkBytes(), SlotMemory::device);
  }
  parts_.bulkKind = parts_.bulk ? SlotMemory::device : SlotMemory::host;
  if (!parts_.bulk) parts_.bulk = device.slotMemory(parts_.links->bulkBytes(), SlotMemory::host);
  if (!parts_.lines || !parts_.bulk) fail(ncclInternalError, "the device has no memory for the network's slots");
  parts_.links->place(parts_.lines.get(), parts_.bulk.get(), settings.firstSequence);
  logPaths();
  return makeRelay(std::move(parts_));
}

void NetworkSetup::logPaths() const {
  log::info(log::kAlloc, "rank {} has {} of slots for the network", parts_.rank,
            formatBytes(parts_.links->lineBytes() + parts_.links->bulkBytes()));
  for (const auto kind : {PeerPath::Kind::tcp, PeerPath::Kind::ucx}) {
    std::vector<int> reached;
    for (int peer = 0; peer < std::ssize(parts_.paths); ++peer) {
      if (parts_.paths[peer].kind == kind) reached.push_back(peer);
    }
    if (reached.empty()) continue;
    log::info(log::kInit | log::kNet, "rank {} reaches {} through {}{}", parts_.rank, formatRanks(reached),
              kind == PeerPath::Kind::ucx ? parts_.ucx->name() : "TCP, from " + parts_.dialer->contact().toString(),
              parts_.bulkKind == SlotMemory::device ? ", with GPUDirect RDMA" : "");
  }
}

}  // namespace braid
