#include "comm/init/routing.hpp"

#include <algorithm>
#include <numeric>

#include "comm/init/plugin_setup.hpp"
#include "comm/init/ucx_setup.hpp"
#include "topology/host_routes.hpp"

namespace braid {
namespace {

using topology::HostRoutes;

/// This rank's part in describing its host, and in searching that for rings and trees.
class HostSearch {
 public:
  /// `lacksGpuDirect` says, by rank, whose network has turned out to have no GPUDirect RDMA.
  HostSearch(const TransportSetup& setup, const JobHosts& hosts, const std::vector<uint8_t>& lacksGpuDirect)
      : setup_(setup), hosts_(hosts), lacksGpuDirect_(lacksGpuDirect), neighbours_(hosts.neighboursOf(setup.rank)) {}

  /// All ranks must call it. It returns the encoded HostRoutes on a host's first rank, and nothing on the others.
  [[nodiscard]] Bytes run() const {
    const std::vector<std::string> parts = gatherParts();
    if (setup_.rank != neighbours_.front()) return {};
    const std::vector<topology::RankOnGpu> ranks = gpusOf(neighbours_);
    return topology::routeHost(jobOf(ranks), parts).encode();
  }

 private:
  /// If several physical hosts make up this rank's host, returns their topologies. Each describes itself.
  [[nodiscard]] std::vector<std::string> gatherParts() const {
    if (!hosts_.joinsAny()) return {};
    std::vector<int32_t> local = neighbours_;
    const std::vector<int32_t>& physical = hosts_.physicalHostOfRank;
    std::erase_if(local, [&](int rank) { return physical[rank] != physical[setup_.rank]; });
    const bool describes = setup_.rank == local.front() && local.size() < neighbours_.size();
    const std::string own = describes ? topology::describePart(jobOf(gpusOf(local))) : "";
    const std::vector<Bytes> blobs = setup_.ring.allGatherBlobs(std::as_bytes(std::span(own)), setup_.deadline);
    std::vector<std::string> parts;
    for (const int rank : neighbours_) {
      if (!blobs[rank].empty())
        parts.emplace_back(reinterpret_cast<const char*>(blobs[rank].data()), blobs[rank].size());
    }
    return parts;
  }

  [[nodiscard]] std::vector<topology::RankOnGpu> gpusOf(const std::vector<int32_t>& ranks) const {
    std::vector<topology::RankOnGpu> gpus;
    gpus.reserve(ranks.size());
    for (const int rank : ranks) {
      topology::GpuFacts gpu = hosts_.gpus[rank];
      if (lacksGpuDirect_[rank] != 0 && gpu.gpuDirect > 0) gpu.gpuDirect = 0;
      gpus.push_back({rank, gpu});
    }
    return gpus;
  }

  [[nodiscard]] topology::HostJob jobOf(std::span<const topology::RankOnGpu> ranks) const {
    const auto hasGpuDirect = [&](const topology::RankOnGpu& each) { return lacksGpuDirect_[each.rank] == 0; };
    return {.settings = setup_.settings,
            .ranks = ranks,
            .onGpus = setup_.ranks.front().device.isGpu,
            .hosts = std::ranges::max(hosts_.hostOfRank) + 1,
            .host = hosts_.hostOfRank[setup_.rank],
            .writesDumps = setup_.rank == 0,
            .hasGpuDirect = std::ranges::any_of(ranks, hasGpuDirect),
            .pluginNets = PluginSetup(setup_).nets()};
  }

  const TransportSetup& setup_;
  const JobHosts& hosts_;
  const std::vector<uint8_t>& lacksGpuDirect_;
  std::vector<int32_t> neighbours_;
};

std::vector<HostRoutes> gatherRoutes(const TransportSetup& setup, const JobHosts& job,
                                     const std::vector<Wiring::Order>& hosts,
                                     const std::vector<uint8_t>& lacksGpuDirect) {
  const Bytes own = HostSearch(setup, job, lacksGpuDirect).run();
  const auto blobs = setup.ring.allGatherBlobs(own, setup.deadline);
  std::vector<HostRoutes> routes;
  routes.reserve(hosts.size());
  for (const auto& ranks : hosts) routes.push_back(HostRoutes::decode(blobs[ranks.front()], ranks.size()));
  return routes;
}

bool usesNetworkInside(const HostRoutes& routes) {
  return std::ranges::any_of(routes.gpus, [](const HostRoutes::GpuRoutes& gpu) {
    return std::ranges::count(gpu.media, topology::Medium::network) > 0;
  });
}

/// Expands orders of GPUs into orders of ranks. Ranks that share a GPU follow each other.
std::vector<std::vector<int32_t>> ordersOfRanks(const std::vector<std::vector<int32_t>>& ordersOfGpus,
                                                const HostRoutes& routes, const std::vector<int32_t>& ranks) {
  if (!routes.isPlanned) return {ranks};
  std::vector<std::vector<int32_t>> orders;
  for (const auto& gpus : ordersOfGpus) {
    auto& order = orders.emplace_back();
    for (const int gpu : gpus) {
      for (size_t place = 0; place < ranks.size(); ++place) {
        if (routes.gpuOfRank[place] == gpu) order.push_back(ranks[place]);
      }
    }
  }
  return orders;
}

void takeWorse(topology::Interconnect& worst, const topology::Interconnect& interconnect) {
  using topology::Interconnect;
  worst.allowsDirect &= interconnect.allowsDirect;
  worst.allNvlink &= interconnect.allNvlink;
  worst.lacksGpuDirect |= interconnect.lacksGpuDirect;
  const auto takeLeastKnown = [&](auto field) {
    if (interconnect.*field > 0 && (worst.*field == 0 || interconnect.*field < worst.*field))
      worst.*field = interconnect.*field;
  };
  for (const auto field : {&Interconnect::ringBandwidth, &Interconnect::treeBandwidth, &Interconnect::directBandwidth,
                           &Interconnect::networkBandwidth}) {
    takeLeastKnown(field);
  }
  for (const auto field : {&Interconnect::exitGpus, &Interconnect::sm}) takeLeastKnown(field);
}

/// Fills in the fields of `routing` that are this rank's own.
void addOwnPart(const TransportSetup& setup, const HostRoutes& routes, const std::vector<int32_t>& neighbours,
                Routing& routing) {
  if (routes.gpus.empty()) return;
  const HostRoutes::GpuRoutes& own =
      routes.gpus[routes.gpuOfRank[std::ranges::find(neighbours, setup.rank) - neighbours.begin()]];
  routing.cores = own.cores;
  if (!setup.settings.topology.ignoreAffinity) routing.cores &= setup.ranks[setup.rank].cores;
  if (!routes.isPlanned) return;
  for (size_t place = 0; place < neighbours.size(); ++place)
    routing.media[neighbours[place]] = own.media[routes.gpuOfRank[place]];
  // A topology file that stands in for another machine names NICs that do not exist here.
  for (const int net : routes.standsIn ? std::vector<int32_t>() : own.nets)
    routing.nics.push_back(routes.netNames[net]);
  routing.gpuDirect = own.gpuDirect;
  routing.standsIn = routes.standsIn;
}

}  // namespace

Routing chooseRouting(const TransportSetup& setup, const JobHosts& job) {
  if (job.gpus.empty()) return {};
  const std::vector<int32_t>& hostOfRank = job.hostOfRank;
  std::vector<Wiring::Order> hosts;
  for (const Wiring::Host& host : Wiring::hostsOf(hostOfRank)) hosts.push_back(host.rings.front());
  const int ownHost = hostOfRank[setup.rank];
  std::vector<HostRoutes> routes = gatherRoutes(setup, job, hosts, std::vector<uint8_t>(setup.ranks.size()));
  // Inside a host, the network beats PCIe only with GPUDirect RDMA. The hardware may have that while its driver lacks
  // it, so the ranks of a host that counts on it try it.
  const auto countsOnGpuDirect = [](const HostRoutes& host) { return !host.standsIn && usesNetworkInside(host); };
  if (std::ranges::any_of(routes, countsOnGpuDirect)) {
    const bool lacks = countsOnGpuDirect(routes[ownHost]) &&
                       !(setup.plugins.plugin ? PluginSetup(setup).hasGpuDirect() : UcxSetup(setup).hasGpuDirect());
    const std::vector<uint8_t> lacking = setup.ring.allGather(uint8_t{lacks}, setup.deadline);
    if (std::ranges::count(lacking, 1) > 0) routes = gatherRoutes(setup, job, hosts, lacking);
  }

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
    const auto multicastSmOf = [](const HostRoutes& host) {
      return host.isPlanned ? host.interconnect.multicastSm : 0;
    };
    routing.interconnect.multicastSm = multicastSmOf(*std::ranges::min_element(routes, {}, multicastSmOf));
    for (const int host : hostOfRank)
      routing.media.push_back(host == ownHost ? topology::Medium::peerMemory : topology::Medium::network);
  }
  addOwnPart(setup, routes[ownHost], hosts[ownHost], routing);
  topology::pinThread(setup.ring.threadHandle(), routing.cores);
  return routing;
}

}  // namespace braid
