// The first rank of each host discovers and searches for all of its ranks, so that they cannot disagree.
#include "comm/init/routing.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>

#include "base/log.hpp"
#include "topology/host_routes.hpp"
#include "transport/network/ucx.hpp"

namespace braid {
namespace {

using topology::HostRoutes;

bool needsTopology(std::span<const RankFacts> ranks) {
  return std::ranges::any_of(ranks, [&](const RankFacts& rank) {
    return rank.namesTopologyFile || (rank.device.isGpu && rank.device.gpu.own != ranks.front().device.gpu.own);
  });
}

std::vector<std::vector<int32_t>> ranksByHost(std::span<const int> hostOfRank) {
  std::vector<std::vector<int32_t>> hosts(std::ranges::max(hostOfRank) + 1);
  for (int rank = 0; rank < std::ssize(hostOfRank); ++rank) hosts[hostOfRank[rank]].push_back(rank);
  return hosts;
}

/// Starting NVML takes longer than the rest of an init, and a job makes many communicators.
topology::GpuFacts readGpuOnce(const std::string& library, uint64_t busId) {
  // Never destroyed, since a communicator may be made while the process exits.
  static auto* const mutex = new std::mutex;
  static auto* const known = new std::map<std::pair<std::string, uint64_t>, topology::GpuFacts>;
  const std::scoped_lock lock(*mutex);
  const auto [entry, isNew] = known->try_emplace({library, busId});
  if (isNew) entry->second = topology::readGpu(library, busId);
  return entry->second;
}

std::vector<topology::GpuFacts> gatherGpus(const RoutingRequest& request) {
  const DeviceFacts& device = request.ranks[request.rank].device;
  if (!device.isGpu) return std::vector<topology::GpuFacts>(request.ranks.size());
  topology::GpuFacts own = readGpuOnce(request.settings.topology.nvmlLibrary, device.busId);
  own.sm = device.sm;
  own.gpuDirect = device.gpuDirect ? 1 : 0;
  return request.ring.allGather(own, request.deadline);
}

std::vector<HostRoutes> gatherRoutes(const RoutingRequest& request, const std::vector<std::vector<int32_t>>& hosts,
                                     bool hasGpuDirect) {
  const std::vector<topology::GpuFacts> gpus = gatherGpus(request);
  std::vector<std::byte> own;
  if (const auto& neighbours = hosts[request.hostOfRank[request.rank]]; request.rank == neighbours.front()) {
    std::vector<topology::RankOnGpu> ranks;
    ranks.reserve(neighbours.size());
    for (const int rank : neighbours) ranks.push_back({rank, gpus[rank]});
    own = topology::routeHost({.settings = request.settings,
                               .ranks = ranks,
                               .onGpus = request.ranks.front().device.isGpu,
                               .hosts = static_cast<int>(hosts.size()),
                               .host = request.hostOfRank[request.rank],
                               .writesDumps = request.rank == 0,
                               .hasGpuDirect = hasGpuDirect})
              .encode();
  }
  const auto blobs = request.ring.allGatherBlobs(own, request.deadline);
  std::vector<HostRoutes> routes;
  routes.reserve(hosts.size());
  for (const auto& ranks : hosts) routes.push_back(HostRoutes::decode(blobs[ranks.front()], ranks.size()));
  return routes;
}

/// The network beats PCIe only with GPUDirect RDMA, which the hardware may have and UCX still lack.
bool allHaveGpuDirect(const RoutingRequest& request) {
  bool has = false;
  try {
    const Ucx::Request wish{.rdmaPorts = rdmaPorts(request.settings, {}), .wantsGpuMemory = true};
    has = !wish.rdmaPorts.empty() && Ucx(wish).takesGpuMemory();
  } catch (const Error& error) {
    log::info(log::kGraph, "rank {} keeps to PCIe inside its host: {}", request.rank, error.what());
  }
  return std::ranges::count(request.ring.allGather(uint8_t{has}, request.deadline), 0) == 0;
}

bool usesNetworkInside(const HostRoutes& routes) {
  return std::ranges::any_of(routes.gpus, [](const HostRoutes::GpuRoutes& device) {
    return std::ranges::count(device.media, topology::Medium::network) > 0;
  });
}

/// Ranks that share a device follow each other.
std::vector<std::vector<int32_t>> ordersOfRanks(const std::vector<std::vector<int32_t>>& ordersOfDevices,
                                                const HostRoutes& routes, const std::vector<int32_t>& ranks) {
  if (!routes.isPlanned) return {ranks};
  std::vector<std::vector<int32_t>> orders;
  for (const auto& gpus : ordersOfDevices) {
    auto& order = orders.emplace_back();
    for (const int device : gpus) {
      for (size_t place = 0; place < ranks.size(); ++place) {
        if (routes.gpuOfRank[place] == device) order.push_back(ranks[place]);
      }
    }
  }
  return orders;
}

void takeWorse(topology::Interconnect& worst, const topology::Interconnect& interconnect) {
  using topology::Interconnect;
  worst.allowsDirect &= interconnect.allowsDirect;
  worst.allNvlink &= interconnect.allNvlink;
  for (const auto field : {&Interconnect::ringBandwidth, &Interconnect::treeBandwidth, &Interconnect::directBandwidth,
                           &Interconnect::networkBandwidth}) {
    if (interconnect.*field > 0 && (worst.*field == 0 || interconnect.*field < worst.*field))
      worst.*field = interconnect.*field;
  }
}

void addOwnPart(const RoutingRequest& request, const HostRoutes& routes, const std::vector<int32_t>& neighbours,
                Routing& routing) {
  if (routes.gpus.empty()) return;
  const HostRoutes::GpuRoutes& own =
      routes.gpus[routes.gpuOfRank[std::ranges::find(neighbours, request.rank) - neighbours.begin()]];
  routing.cores = own.cores;
  if (!request.settings.topology.ignoreAffinity) routing.cores &= request.ranks[request.rank].cores;
  if (!routes.isPlanned) return;
  for (size_t place = 0; place < neighbours.size(); ++place)
    routing.media[neighbours[place]] = own.media[routes.gpuOfRank[place]];
  // The ports of another machine mean nothing here.
  for (const int net : routes.standsIn ? std::vector<int32_t>() : own.nets)
    routing.nics.push_back(routes.netNames[net]);
  routing.gpuDirect = own.gpuDirect;
}

}  // namespace

Routing chooseRouting(const RoutingRequest& request) {
  if (!needsTopology(request.ranks)) return {};
  const auto hosts = ranksByHost(request.hostOfRank);
  std::vector<HostRoutes> routes = gatherRoutes(request, hosts, true);
  const auto countsOnGpuDirect = [](const HostRoutes& host) { return !host.standsIn && usesNetworkInside(host); };
  if (std::ranges::any_of(routes, countsOnGpuDirect) && !allHaveGpuDirect(request))
    routes = gatherRoutes(request, hosts, false);
  const int ownHost = request.hostOfRank[request.rank];

  Routing routing;
  if (std::ranges::any_of(routes, &HostRoutes::isPlanned)) {
    for (size_t host = 0; host < hosts.size(); ++host) {
      const HostRoutes& found = routes[host];
      routing.hosts.push_back(
          {ordersOfRanks(found.rings, found, hosts[host]), ordersOfRanks(found.chains, found, hosts[host])});
      if (!found.isPlanned) continue;
      takeWorse(routing.interconnect, found.interconnect);
      const int multiple = std::lcm(routing.channelMultiple, std::min(found.channelMultiple, kMaxChannels));
      if (multiple <= kMaxChannels) routing.channelMultiple = multiple;
      routing.networkInsideHosts |= usesNetworkInside(found);
    }
    for (const int host : request.hostOfRank) {
      routing.media.push_back(host == ownHost ? topology::Medium::peerMemory : topology::Medium::network);
    }
  }
  addOwnPart(request, routes[ownHost], hosts[ownHost], routing);
  topology::pinThread(request.ring.threadHandle(), routing.cores);
  return routing;
}

}  // namespace braid
