#include "transport/wire_windows.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "plan/fabric_constants.hpp"
#include "plan/kernel_choice.hpp"
#include "plan/nvls_model.hpp"
#include "transport/arena_layout.hpp"

namespace braid {
namespace {

/// A step of the Collective kernel has a fixed cost of about 4 microseconds. It should send enough to take twice as
/// long.
constexpr size_t kBytesOfAStep = 256 * kKiB;
/// A proxy spends half a microsecond on a slot, so smaller ones leave it little time to spare at 400 Gb/s.
constexpr size_t kNetworkSlotBytes = 64 * kKiB;
/// The slot at which a link of the SendRecv kernel was measured fastest, and NCCL's default for sends over a network.
constexpr size_t kTransferSlotBytes = 128 * kKiB;
/// Below this size a slot is mostly overhead, so a send that must save memory gives up channels first.
constexpr size_t kSmallTransferSlotBytes = 32 * kKiB;
/// For the algorithms that are chosen while latency counts, or that move a slot to every peer in each step.
constexpr int kFewChannels = 8;
/// The rank's tables, the usual staging buffer, and what CUDA adds when it rounds each allocation up to 2 MiB.
constexpr size_t kBytesBesideSlots = 12 * kMiB;

/// The GB/s of an all-reduce's traffic that one block sends. Hopper's is the cost model's for the Ring kernel. NCCL
/// gives a V100 12 blocks for 120 GB/s, and an A100 24 for 240.
double bandwidthOfBlock(int sm) { return sm >= 90 ? 16 : 10; }

uint32_t& simpleBytes(RouteCapacity& route) { return route.slotPayload[indexOf(Protocol::simple)]; }

/// How many links a rank has on a route, at most.
struct LinkCount {
  int inArena = 0;      ///< For each channel.
  int overNetwork = 0;  ///< For each channel that leaves the host at this rank, counting both directions.
  int exits = 1;        ///< Among how many of the host's ranks the channels take turns to leave it.
};

class MemoryUse {
 public:
  explicit MemoryUse(const Machine& machine) : machine_(machine) {
    std::vector<int> sizes(machine.ranks);
    for (const int host : machine.hostOfRank) ++sizes[host];
    std::erase(sizes, 0);
    if (sizes.empty()) sizes = {machine.ranks};
    hosts_ = static_cast<int>(sizes.size());
    neighbours_ = std::ranges::max(sizes) - 1;
    remotePeers_ = machine.ranks - std::ranges::min(sizes);
    // Init sizes the slots before it knows the fabric, and so before hasNvls() can tell.
    if (hosts_ == 1 && machine.interconnect.multicastSm > 0)
      multicastBytes_ = size_t{NvlsModel::kSlotBytes} * kMulticastSlots * NvlsModel(machine).mostChannels();
  }

  [[nodiscard]] LinkCount linksOf(Route route, Distance distance) const {
    if (distance != Distance::host)
      return {0, 2 * (distance == Distance::rail ? hosts_ - 1 : remotePeers_ - hosts_ + 1)};
    const int given = machine_.routes[indexOf(route)].ports;
    const int ports = portsAreRanks(route) ? neighbours_ : given > 0 ? given : Wiring::portCount(route, machine_.ranks);
    // A lone host has a network if its NICs beat its PCIe, and then any link may use that.
    if (hosts_ == 1) return {ports, machine_.network != Network::none ? 2 * ports : 0};
    if (portsAreRanks(route)) return {ports, machine_.hasOwnSizes(route, Distance::rail) ? 0 : 2 * remotePeers_};
    const int exits = std::max(machine_.interconnect.exitGpus, 1);
    if (route == Route::ring) return {ports, 2, exits};
    // A tree leaves a host through its first two ranks.
    if (route == Route::tree) return {ports, 2 * std::min(ports, hosts_ - 1), ceilDiv(exits, 2)};
    return {ports, route == Route::inward || route == Route::outward ? 2 : 2 * ports};
  }

  [[nodiscard]] size_t bytesOf(Route route, Distance distance) const {
    if (distance != Distance::host && !machine_.hasOwnSizes(route, distance)) return 0;
    const RouteCapacity& capacity = machine_.capacityOf(route, distance);
    const LinkCount links = linksOf(route, distance);
    const Link remote = networkLinkPattern(capacity, true);
    // A rank that is alone on its host has no arena.
    const size_t inArena = neighbours_ > 0 ? ArenaLayout::gpuBytesOf(capacity, links.inArena) : 0;
    return inArena + size_t(ceilDiv(capacity.channels, links.exits)) * links.overNetwork *
                         (kNetworkCreditBytes + size_t{remote.slots} * (remote.lineStride + remote.bulkStride));
  }

  [[nodiscard]] size_t allBytes() const {
    size_t bytes = kBytesBesideSlots + machine_.scratchBytes() * machine_.routes[indexOf(Route::cube)].channels;
    bytes += multicastBytes_ + machine_.localPool.bytes() + 2 * machine_.networkPool.bytes();
    for (size_t route = 0; route < kRouteCount; ++route) {
      for (const Distance distance : kDistances) bytes += bytesOf(static_cast<Route>(route), distance);
    }
    return bytes;
  }

  [[nodiscard]] int hosts() const { return hosts_; }
  [[nodiscard]] int neighbours() const { return neighbours_; }

 private:
  const Machine& machine_;
  int hosts_ = 1;
  int neighbours_ = 0;
  int remotePeers_ = 0;
  size_t multicastBytes_ = 0;
};

/// The GB/s that a rank must send inside its host. Between hosts the network sets the pace, and an algorithm sends up
/// to twice as much inside a host as the host sends out.
double localBandwidth(const Machine& machine) {
  const topology::Interconnect& wires = machine.interconnect;
  const double fastest = std::max(wires.ringBandwidth, wires.allowsDirect ? wires.directBandwidth : 0);
  return wires.networkBandwidth > 0 ? std::min(fastest, 2 * wires.networkBandwidth) : fastest;
}

int blocksFor(double bandwidth, const Machine& machine) {
  constexpr int kFewest = 4;
  const auto needed = static_cast<int>(std::ceil(bandwidth / bandwidthOfBlock(machine.interconnect.sm)));
  return roundUp(std::max(needed, 1), kFewest);
}

/// Gives each route what its wire asks for, with no regard to memory.
class WireSizing {
 public:
  WireSizing(Machine& machine, const Settings& settings) : machine_(machine), settings_(settings), use_(machine) {
    const Fabric inside = machine.interconnect.allNvlink ? Fabric::nvlink : Fabric::pcie;
    const double localHop = kFabricConstants[indexOf(inside)].hop[indexOf(Protocol::simple)];
    const NetworkConstants& network = kNetworkConstants[indexOf(machine.network)];
    const double farHop = localHop + network.latency + network.message + kProxyConstants.latency;
    const auto windowFor = [](double bandwidth, double hop) { return 2 * bandwidth * 1e3 * (2 * hop); };
    localWindow_ = windowFor(localBandwidth(machine), localHop);
    nicWindow_ = windowFor(machine.interconnect.nicBandwidth(), farHop);
  }

  void apply() {
    const bool hasNetwork = use_.hosts() > 1;
    const int all = machine_.maxChannels;
    const int few = hasNetwork ? channels(kFewChannels) : all;
    // Only a ring needs a whole multiple of the topology's rings, so other routes take no more channels than the wire
    // needs, unless the user asks for more. Ranks may differ in NCCL_MAX_CTAS, and agree only on `all`.
    const int forWires = channelsForWires(machine_);
    const int needed = all > roundUp(forWires, machine_.channelMultiple) ? all : channels(forWires);
    const size_t leastSlot = hasNetwork ? kNetworkSlotBytes : 0;
    const auto slotForLinks = [&](int links) { return std::max(std::bit_floor(kBytesOfAStep / links), leastSlot); };

    if (machine_.allowsDirect()) {
      const int peers = std::max(machine_.ranks - 1, 1);
      for (const Route route : {Route::mesh, Route::fan}) sizeRoute(route, few, slotForLinks(peers), peers);
      // A block has too few loads in flight to read a peer's memory at the wire's speed, so a fan is pushed to each.
      routeOf(Route::fan).storedOnce = {};
    } else {
      sizeTransfers(Route::mesh, needed);
    }
    sizeTransfers(Route::pair, needed);
    // The Ring kernel hides its fences, and takes only small slots. A network needs larger ones.
    sizeRoute(Route::ring, all, hasNetwork ? kBytesOfAStep : size_t{kMostRingTiles} * kSimpleTilePayload, 1);
    if (hasNetwork || !machine_.allowsDirect()) sizeRoute(Route::tree, channels(2 * kFewChannels), slotForLinks(3), 3);
    const int places = std::clamp(use_.neighbours(), 1, kMaxDomainRanks);
    for (const Route route : {Route::inward, Route::outward}) sizeRoute(route, needed, slotForLinks(places), places);
    // These two wait for each exchange, so further slots would lie idle.
    for (const Route route : {Route::cube, Route::knomial}) {
      RouteCapacity& capacity = routeOf(route);
      if (capacity.channels == 0) continue;
      capacity.channels = channels(route == Route::cube ? kFewChannels : 2);
      capacity.slots = capacity.networkSlots = 2;
      setSlot(capacity, route == Route::cube ? 2 * kNetworkSlotBytes : kNetworkSlotBytes / 4);
    }
  }

 private:
  RouteCapacity& routeOf(Route route) { return machine_.routes[indexOf(route)]; }
  [[nodiscard]] int channels(int wanted) const {
    return std::clamp(wanted, machine_.minChannels, machine_.maxChannels);
  }

  static int slotsFor(double window, double bytesOfOneSlotEach, int fewest) {
    constexpr unsigned kMostSlots = 16;
    const auto slots = static_cast<unsigned>(std::min<double>(std::ceil(window / bytesOfOneSlotEach), kMostSlots));
    return std::max(static_cast<int>(std::bit_ceil(slots)), fewest);
  }

  void setSlot(RouteCapacity& route, size_t bytes) const {
    if (settings_.linkBytes > 0) bytes = settings_.linkBytes / route.slots;
    simpleBytes(route) = std::max<size_t>(bytes / kSimpleTilePayload, 1) * kSimpleTilePayload;
  }

  /// A step of the route's algorithm sends on `links` links. With four slots it works on one while another travels.
  void sizeRoute(Route which, int channelCount, size_t slotBytes, int links) {
    RouteCapacity& route = routeOf(which);
    if (route.channels == 0) return;
    route.channels = channelCount;
    route.slots = slotsFor(localWindow_, double(slotBytes) * channelCount * links, 4);
    const LinkCount count = use_.linksOf(which, Distance::host);
    const int sharingNic = ceilDiv(channelCount, count.exits) * std::max(count.overNetwork / 2, 1);
    route.networkSlots = slotsFor(nicWindow_, double(slotBytes) * sharingNic, route.slots);
    setSlot(route, slotBytes);
  }

  /// One pair must be able to fill the wire by itself, however many ranks the communicator has.
  void sizeTransfers(Route which, int channelCount) {
    RouteCapacity& local = routeOf(which);
    local = {.channels = channelCount, .slots = 2, .slotPayload = {kKiB, 8 * gpuFormat(Protocol::ll128).payload}};
    setSlot(local, which == Route::pair ? kSmallTransferSlotBytes : kTransferSlotBytes);
    if (which == Route::pair && use_.neighbours() > 0)
      machine_.localPool = poolFor(channelCount, 4 * kTransferSlotBytes);
    if (use_.hosts() == 1) return;
    RouteCapacity remote = local;
    remote.channels = std::min(blocksFor(machine_.interconnect.nicBandwidth(), machine_), channelCount);
    const uint32_t chunk = settings_.network.transferChunkBytes;
    remote.slots = remote.networkSlots =
        slotsFor(nicWindow_, double(chunk > 0 ? chunk : kTransferSlotBytes) * remote.channels, 4);
    setSlot(remote, kTransferSlotBytes);
    if (chunk > 0) simpleBytes(remote) = chunk;
    for (Routes& routes : machine_.remoteRoutes) routes[indexOf(which)] = remote;
    if (which != Route::pair) return;
    machine_.networkPool = poolFor(remote.channels, size_t{simpleBytes(remote)} * remote.slots);
    if (chunk > 0) machine_.networkPool.largestSlot = chunk;
  }

  [[nodiscard]] SlotPool poolFor(int buffers, size_t window) const {
    constexpr size_t kMostPoolBytes = 8 * kMiB;
    constexpr size_t kGranule = 8 * kKiB;
    const size_t bytes = std::min(settings_.linkBytes > 0 ? settings_.linkBytes : window, kMostPoolBytes / buffers);
    return {static_cast<uint32_t>(buffers), static_cast<uint32_t>(bytes / kGranule * kGranule)};
  }

  Machine& machine_;
  const Settings& settings_;
  MemoryUse use_;
  double localWindow_ = 0;
  double nicWindow_ = 0;
};

/// A route's share of scarce memory, relative to the others'. Most goes to the routes that carry a job's large
/// collectives. The weights come from comparing predictions for hosts of 8 H100s, and were never measured.
double shareOf(Route route, Distance distance, const Machine& machine) {
  // By Route: mesh, fan, ring, tree, pair, inward, outward, cube, knomial.
  constexpr std::array<double, kRouteCount> kShares{12, 12, 24, 6, 10, 24, 24, 6, 4};
  // By Distance. A user's sends mostly keep to a rail, and an all-to-all's mostly cross rails unless it
  // keeps to them. Only gathers and scatters then cross.
  constexpr std::array<double, kDistances.size()> kOfSends{kShares[indexOf(Route::pair)], 8, 5};
  constexpr std::array<double, kDistances.size()> kOfLowered{5, 4, 8};
  constexpr std::array<double, kDistances.size()> kOfLoweredOnRails{4, 7, 7};
  if (!machine.carriesTransfers(route)) return kShares[indexOf(route)];
  return (route == Route::pair       ? kOfSends
          : machine.hostsOnRails > 1 ? kOfLoweredOnRails
                                     : kOfLowered)[indexOf(distance)];
}

/// Makes the route one size smaller. Slots go through 64, 48, 32, 24 KiB and so on. Returns false if it is as small as
/// it can be.
bool shrink(RouteCapacity& route, bool carriesTransfers) {
  uint32_t& bytes = simpleBytes(route);
  if (carriesTransfers && bytes <= kSmallTransferSlotBytes && route.channels > 1) {
    route.channels /= 2;
    return true;
  }
  // With so many peers, a small window for each still fills the wire, and the proxy needs its messages large.
  if (carriesTransfers && bytes <= kSmallTransferSlotBytes && route.networkSlots > 2) {
    route.networkSlots /= 2;
    route.slots = std::min(route.slots, route.networkSlots);
    return true;
  }
  if (bytes <= kSimpleTilePayload) return false;
  const uint32_t smaller = std::has_single_bit(bytes) ? bytes / 4 * 3 : std::bit_floor(bytes);
  bytes = std::max(smaller / kSimpleTilePayload, 1U) * kSimpleTilePayload;
  // LL is for small calls, and twice its payload's size.
  uint32_t& ll = route.slotPayload[indexOf(Protocol::ll)];
  ll = std::clamp(bytes / 8 / kLlTilePayload * kLlTilePayload, kLlTilePayload, ll);
  return true;
}

void fitIntoMemory(Machine& machine) {
  struct Claim {
    Route route;
    Distance distance;
  };
  std::vector<Claim> claims;
  for (size_t route = 0; route < kRouteCount; ++route) {
    for (const Distance distance : kDistances) claims.push_back({static_cast<Route>(route), distance});
  }
  const MemoryUse use(machine);
  size_t limit = machine.network != Network::none ? kMostBytesWithNetwork : kMostBytesOnOneHost;
  while (!claims.empty() && use.allBytes() > limit) {
    const auto greediest = std::ranges::max_element(claims, {}, [&](const Claim& claim) {
      return double(use.bytesOf(claim.route, claim.distance)) / shareOf(claim.route, claim.distance, machine);
    });
    const auto [route, distance] = *greediest;
    Routes& routes = distance == Distance::host ? machine.routes : machine.remoteRoutes[indexOf(distance) - 1];
    if (shrink(routes[indexOf(route)], machine.carriesTransfers(route))) continue;
    // The least that a very large job must hold for its thousands of peers is no reason to starve its collectives.
    limit += use.bytesOf(route, distance);
    claims.erase(greediest);
  }
}

}  // namespace

int channelsForWires(const Machine& machine) {
  const int needed = blocksFor(localBandwidth(machine), machine);
  // Where the proxy copies the bytes it sets the pace, and further channels only add messages.
  constexpr int kForSockets = 4;
  return kNetworkConstants[indexOf(machine.network)].takesProcessor ? kForSockets : needed;
}

void fitWindowsToWires(Machine& machine, const Settings& settings) {
  WireSizing(machine, settings).apply();
  fitIntoMemory(machine);
  dropUselessPools(machine);
}

void dropUselessPools(Machine& machine) {
  const auto gains = [&](Distance distance, bool leavesHost) {
    const uint32_t own = machine.capacityOf(Route::pair, distance).slotPayload[indexOf(Protocol::simple)];
    return machine.pooledSlotBytes(distance, leavesHost) >= 2 * own;
  };
  if (machine.ranks == 1 || !gains(Distance::host, false)) machine.localPool = {};
  if (!gains(Distance::rail, true) && !gains(Distance::crossRail, true)) machine.networkPool = {};
}

size_t bytesHeldByRank(const Machine& machine) { return MemoryUse(machine).allBytes(); }

}  // namespace braid
