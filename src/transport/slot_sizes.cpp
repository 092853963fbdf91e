#include "transport/slot_sizes.hpp"

#include <algorithm>
#include <bit>
#include <climits>

#include "algorithm/wiring.hpp"
#include "plan/kernel_choice.hpp"
#include "transport/arena_layout.hpp"
#include "transport/wire_windows.hpp"

namespace braid {
namespace {

constexpr int kFewestCpuSlots = 4;
/// A network link has more slots than an algorithm needs, so that credits can wait for data to travel with.
constexpr int kCpuNetworkSlots = 8;

/// The memory that one GPU route may use. A tile is what a warp moves with one 16-byte access a thread.
struct Budget {
  int channels;
  int linksPerChannel;
  int slots;
  PerProtocol<size_t> bytes;  ///< For all of the route's slots in one rank's arena.
  PerProtocol<bool> storedOnce{};
  PerProtocol<int> mostTiles{INT_MAX, INT_MAX, INT_MAX};  ///< The most in a slot that kernels can handle.
};

PerProtocol<size_t> kibibytes(size_t ll, size_t ll128, size_t simple) {
  return {ll * kKiB, ll128 * kKiB, simple * kKiB};
}

/// Makes the route's slots as large as its budget allows, in whole tiles.
RouteCapacity divideBudget(const Budget& budget) {
  // Above these sizes the next protocol is faster, or a larger slot only delays the start of the pipeline.
  constexpr PerProtocol<size_t> kLargestSlot{8 * kKiB, 32 * kKiB, 128 * kKiB};
  RouteCapacity route{.channels = budget.channels, .slots = budget.slots, .storedOnce = budget.storedOnce};
  for (size_t protocol = 0; protocol < kProtocolCount; ++protocol) {
    const LineFormat format = gpuFormat(static_cast<Protocol>(protocol));
    const size_t areas =
        size_t(budget.channels) * budget.slots * (budget.storedOnce[protocol] ? 1 : budget.linksPerChannel);
    size_t tiles = std::min(budget.bytes[protocol] / areas, kLargestSlot[protocol]) / format.wire;
    // A warp moves up to 8 tiles at once, so larger slots hold a multiple of 8.
    if (tiles >= 16) tiles -= tiles % 8;
    route.slotPayload[protocol] = std::clamp<size_t>(tiles, 1, budget.mostTiles[protocol]) * format.payload;
  }
  return route;
}

/// With the arena's reserved start (ArenaLayout::kReservedGpuBytes), the slots make 30 MiB.
constexpr size_t kGpuSlotBytes = 30 * kMiB - 64 * kKiB;

/// The pool for long sends comes on top of that. With few channels a slot's fixed cost counts for more, so their
/// buffers are larger, at the mesh's expense.
constexpr size_t kUsualPoolBytes = 4 * kMiB;
size_t poolBytesFor(int channels) { return channels <= 8 ? 6 * kMiB : kUsualPoolBytes; }

int linksOf(Route route, int peers) {
  if (portsAreRanks(route)) return peers;
  return route == Route::tree ? 3 : 1;
}

/// Where the wires are not known. Within a host the default is NCCL's limit of 32, since more channels would take
/// multiprocessors from the user's kernels. Between hosts, fewer are enough to fill a NIC. The array is indexed by
/// Network.
int defaultGpuChannels(Network network) { return std::array{32, 4, 4, 16}[indexOf(network)]; }

/// With too many ranks for the direct algorithms, the mesh is left to the collectives that run as sends and receives,
/// and is sized as the route of the user's own.
void ruleOutDirect(Routes& routes) {
  routes[indexOf(Route::fan)].channels = 0;
  routes[indexOf(Route::mesh)] = routes[indexOf(Route::pair)];
}

/// Knomial sends each share to up to 15 hosts, which pays only for small calls.
constexpr uint32_t kKnomialSlotBytes = 4 * kKiB;
static_assert(!Digits(2 * kFixedTableRanks, 8).fit());

/// Adds the routes that only many ranks or several hosts need.
void addWiderRoutes(Machine& machine, const Settings& settings) {
  const bool onCpu = machine.fabric == Fabric::cpu;
  const auto routeOf = [&](Route route) -> RouteCapacity& { return machine.routes[indexOf(route)]; };
  const auto add = [&](Route route, int ports, const PerProtocol<size_t>& gpuBytes) {
    routeOf(route) = onCpu ? routeOf(Route::ring) : divideBudget({machine.maxChannels, ports, 2, gpuBytes});
    routeOf(route).ports = ports;
  };
  const bool hasNetwork = machine.network != Network::none;
  const bool isTooWide = hasNetwork && machine.ranks > kMaxDirectNetworkRanks;
  if (isTooWide || (machine.hasKnownWires() && !machine.interconnect.allowsDirect)) ruleOutDirect(machine.routes);
  // Deterministic sums need the cube route where no direct algorithm can run. For GPUs that is known only once the
  // arenas exist and every pair has tried its transport, so they always get the route.
  const bool needsCube = hasNetwork || !machine.allowsDirect() || (settings.deterministic && !onCpu);
  if (needsCube && machine.ranks > 1) {
    add(Route::cube, Wiring::portCount(Route::cube, machine.ranks), kibibytes(256, 512, 4096));
  }

  if (!hasNetwork) return;

  const CommSize commSize = Wiring(Wiring::hostsOf(machine.hostOfRank), false).commSize();
  // On a GPU the knomial route takes the place of the direct algorithms' ports, and so does a very large cube.
  if (const Digits digits(machine.ranks, commSize.rails); isTooWide && digits.fit()) {
    routeOf(Route::knomial) = {
        .channels = machine.minChannels,
        .slots = 2,
        .slotPayload = onCpu ? routeOf(Route::ring).slotPayload : PerProtocol<uint32_t>{kKiB, 448},
        .ports = digits.firstPort(3)};
    routeOf(Route::knomial).slotPayload[indexOf(Protocol::simple)] = kKnomialSlotBytes;
  }

  // The hierarchical algorithm's routes need several hosts, of which at least one has several ranks.
  std::vector<int> sizes(machine.ranks);
  for (const int host : machine.hostOfRank) ++sizes[host];
  const int largest = std::ranges::max(sizes);
  if (largest > 1 && largest < machine.ranks && machine.interconnect.allowsDirect) {
    for (const Route route : {Route::inward, Route::outward}) {
      add(route, std::min(largest, kMaxDomainRanks) + 1, kibibytes(512, 0, 8192));
    }
  }
}

/// Over a network each slot costs a system call, so slots are larger than would suit a core's cache.
void enlargeForSockets(Machine& machine) {
  constexpr uint32_t kLargest = 256 * kKiB;
  constexpr uint32_t kForAllPeers = 2 * kMiB;
  for (size_t index = 0; index < indexOf(Route::knomial); ++index) {
    const auto peers = static_cast<uint32_t>(portsAreRanks(static_cast<Route>(index)) ? machine.ranks : 1);
    machine.routes[index].slotPayload[indexOf(Protocol::simple)] =
        std::clamp<uint32_t>(std::bit_floor(kForAllPeers / peers), 16 * kKiB, kLargest);
    machine.routes[index].slots = std::min(machine.routes[index].slots, kFewestCpuSlots);
  }
}

/// Each piece that is lent costs a system call of about 2 microseconds, and must fit a slot in case it is refused.
void enlargeForSingleCopy(Machine& machine) {
  for (const Route route : {Route::mesh, Route::fan}) {
    machine.routes[indexOf(route)].slots = kFewestCpuSlots;
    machine.routes[indexOf(route)].slotPayload[indexOf(Protocol::simple)] = 512 * kKiB;
  }
}

/// See Machine::hostsOnRails. On GPUs the further hop is cheap only where NVLink joins all of a host's.
int hostsOnRails(const Machine& machine, const Settings& settings) {
  const bool hasFastHosts =
      machine.fabric == Fabric::cpu ||
      (machine.hasKnownWires() && machine.interconnect.allNvlink && machine.interconnect.allowsDirect);
  if (settings.network.pxnDisabled || machine.network == Network::none || !hasFastHosts) return 1;
  const std::vector<int32_t>& hostOf = machine.hostOfRank;
  const auto places = static_cast<int>(std::ranges::count(hostOf, 0));
  if (places < 2 || machine.ranks % places != 0) return 1;
  for (int rank = 0; rank < machine.ranks; ++rank) {
    if (hostOf[rank] != rank / places) return 1;
  }
  return machine.ranks / places;
}

/// Where the slots suit a cache and not a wire, NCCL_BUFFSIZE can only shrink them.
void obeySizeSettings(Machine& machine, const Settings& settings) {
  for (size_t index = 0; index < kRouteCount; ++index) {
    RouteCapacity& route = machine.routes[index];
    if (route.channels == 0) continue;
    uint32_t& bytes = route.slotPayload[indexOf(Protocol::simple)];
    if (settings.linkBytes > 0)
      bytes = std::clamp<uint64_t>(settings.linkBytes / route.slots / kSimpleTilePayload * kSimpleTilePayload,
                                   kSimpleTilePayload, bytes);
    if (static_cast<Route>(index) != Route::pair || machine.network == Network::none ||
        settings.network.transferChunkBytes == 0) {
      continue;
    }
    // The setting is meant for a few peers, and a rank has these slots for every one.
    constexpr uint32_t kForAllPeers = 8 * kMiB;
    const uint32_t most = std::max(std::bit_floor(kForAllPeers / machine.ranks / route.channels), bytes);
    for (Routes& remote : machine.remoteRoutes) {
      remote[index] = route;
      remote[index].slotPayload[indexOf(Protocol::simple)] = std::min(settings.network.transferChunkBytes, most);
    }
  }
}

/// A pool for each kind of link, unless the links' own slots are nearly as large.
void sizePools(Machine& machine, const Settings& settings) {
  constexpr size_t kLargestBuffer = 768 * kKiB;
  constexpr uint32_t kGranule = 8 * kKiB;
  const RouteCapacity& pair = machine.routes[indexOf(Route::pair)];
  const auto buffers = static_cast<uint32_t>(pair.channels);
  uint64_t bytes = std::min(poolBytesFor(machine.maxChannels) / buffers, kLargestBuffer);
  if (settings.linkBytes > 0) bytes = std::min(bytes, settings.linkBytes);
  machine.localPool = {buffers, static_cast<uint32_t>(bytes / kGranule * kGranule)};
  if (machine.network != Network::none) machine.networkPool = machine.localPool;
  if (const uint32_t chunk = settings.network.transferChunkBytes) machine.networkPool.largestSlot = chunk;
  dropUselessPools(machine);
}

}  // namespace

Routes cpuRoutes(int ranks, int channels) {
  constexpr uint32_t kLlPayload = 240;
  constexpr uint32_t kLl128Payload = 1792;
  constexpr uint32_t kBulkPayload = 64 * kKiB;
  // A round that reaches every peer should stay in a core's own cache.
  const auto perPeer = std::clamp<uint32_t>(std::bit_floor(512 * kKiB / ranks), 4 * kKiB, kBulkPayload);
  const RouteCapacity plain{
      .channels = channels, .slots = kFewestCpuSlots, .slotPayload = {kLlPayload, kLl128Payload, kBulkPayload}};

  Routes routes;
  std::fill_n(routes.begin(), indexOf(Route::pair) + 1, plain);
  routes[indexOf(Route::mesh)].slotPayload[indexOf(Protocol::simple)] = perPeer;
  routes[indexOf(Route::fan)].storedOnce.fill(true);
  routes[indexOf(Route::pair)].channels = 1;
  routes[indexOf(Route::pair)].slotPayload[indexOf(Protocol::simple)] = std::min(4 * perPeer, kBulkPayload);
  // On EPYC, refilling a slot that is still in its reader's private cache takes over twice as long. So a rank gets
  // enough slots to read that together they exceed that cache.
  const int slots = static_cast<int>(std::bit_floor(2 * kMiB / kBulkPayload / std::max(ranks - 1, 1)));
  for (const Route route : {Route::mesh, Route::fan, Route::pair})
    routes[indexOf(route)].slots = std::max(slots, kFewestCpuSlots);
  if (ranks > kMaxDirectCpuRanks) ruleOutDirect(routes);
  return routes;
}

Routes gpuRoutes(int ranks, int channels, bool mayRunAhead) {
  const int peers = std::max(ranks - 1, 1);
  const int pairChannels = std::clamp(128 / peers, 1, channels);
  const PerProtocol<int> directTiles{mostDirectTiles(ranks), mostDirectTiles(ranks), INT_MAX};
  constexpr PerProtocol<int> kRingTiles{kMostRingTiles, kMostRingTiles, kMostRingTiles};
  constexpr int kFewLinks = 24;
  const int directSlots = mayRunAhead && channels <= 8 && channels * peers <= kFewLinks ? 4 : 2;
  Routes routes;
  // Only the fan's Simple areas are stored once. LL and LL128 lines are pushed to each receiver, since polling flags in
  // a peer's memory would load the interconnect.
  routes[indexOf(Route::fan)] = divideBudget({channels,
                                              peers,
                                              directSlots,
                                              kibibytes(1792, 3072, ranks == 2 ? 5120 : 3072),
                                              {false, false, true},
                                              directTiles});
  routes[indexOf(Route::ring)] = divideBudget({channels, 1, 4, kibibytes(256, 4096, 4096), {}, kRingTiles});
  // The tree gets more memory where it is likely to be chosen: with many ranks, or over a network, which uses few
  // channels.
  const bool needsTree = ranks > kMaxDirectGpuRanks || channels <= 16;
  routes[indexOf(Route::tree)] =
      divideBudget({channels, 3, 2, needsTree ? kibibytes(256, 512, 1536) : kibibytes(256, 384, 768)});
  routes[indexOf(Route::pair)] = divideBudget({pairChannels, peers, 2, kibibytes(256, 512, 4096)});
  // The mesh's Simple areas carry the large calls, and take what is left.
  Budget mesh{channels, peers, directSlots, kibibytes(768, 3072, 0), {}, directTiles};
  routes[indexOf(Route::mesh)] = divideBudget(mesh);
  size_t used = poolBytesFor(channels) - kUsualPoolBytes;
  for (size_t route = 0; route < kRouteCount; ++route)
    used += ArenaLayout::gpuBytesOf(routes[route], linksOf(static_cast<Route>(route), peers));
  mesh.bytes[indexOf(Protocol::simple)] = std::min<size_t>(kGpuSlotBytes - std::min(used, kGpuSlotBytes), 12 * kMiB);
  routes[indexOf(Route::mesh)] = divideBudget(mesh);
  if (ranks > kMaxDirectGpuRanks) ruleOutDirect(routes);
  return routes;
}

void sizeMachine(Machine& machine, int channelLimit, const Settings& settings) {
  const bool onCpu = machine.fabric == Fabric::cpu;
  const int limit =
      std::min({channelLimit, kMaxChannels, settings.maxChannels > 0 ? settings.maxChannels : channelLimit});
  const int multiple = machine.channelMultiple;
  // One thread serves a CPU rank, so further channels only help where the user or the topology asks for them.
  int wanted = onCpu ? multiple : std::max(defaultGpuChannels(machine.network), multiple);
  if (machine.hasKnownWires()) wanted = roundUp(channelsForWires(machine), multiple);
  if (!onCpu && settings.maxChannels > 0) wanted = settings.maxChannels;
  wanted = std::min(wanted, limit);
  if (wanted > multiple && settings.maxChannels == 0) wanted -= wanted % multiple;
  machine.minChannels = std::clamp(settings.minChannels, 1, limit);
  machine.maxChannels = std::max(wanted, machine.minChannels);
  // Between time-sliced ranks each further step is a launch.
  const bool mayRunAhead = machine.network == Network::none && machine.launching != Launching::timeSliced;
  machine.routes = onCpu ? cpuRoutes(machine.ranks, machine.maxChannels)
                         : gpuRoutes(machine.ranks, machine.maxChannels, mayRunAhead);
  addWiderRoutes(machine, settings);
  if (onCpu && machine.network != Network::none) enlargeForSockets(machine);
  for (RouteCapacity& route : machine.routes) route.networkSlots = onCpu ? kCpuNetworkSlots : route.networkSlots;
  machine.networkDelay = settings.network.delayMicroseconds;
  machine.localDelay = onCpu ? 0 : settings.localDelayMicroseconds;
  machine.hostsOnRails = hostsOnRails(machine, settings);
  machine.hasSingleCopy = settings.singleCopy && onCpu && machine.ranks == 2 && machine.network == Network::none;
  if (machine.hasSingleCopy) enlargeForSingleCopy(machine);
  machine.remoteRoutes = {};
  machine.localPool = machine.networkPool = {};
  machine.hasKnownWires() ? fitWindowsToWires(machine, settings) : obeySizeSettings(machine, settings);
  if (!onCpu && !machine.hasKnownWires()) sizePools(machine, settings);
  machine.placeOfRank.clear();
  if (!machine.hasOwnSizes(Route::pair, Distance::rail)) return;
  std::vector<int32_t> sizes(machine.ranks);
  for (const int host : machine.hostOfRank) machine.placeOfRank.push_back(sizes[host]++);
}

Machine modelMachine(Fabric insideHost, int hosts, int ranksPerHost, const topology::Interconnect& interconnect,
                     int channelMultiple, const Settings& settings) {
  Machine machine{.fabric = insideHost,
                  .ranks = hosts * ranksPerHost,
                  .network = hosts > 1 ? Network::rdma : Network::none,
                  .interconnect = interconnect,
                  .channelMultiple = channelMultiple};
  for (int rank = 0; rank < machine.ranks; ++rank) machine.hostOfRank.push_back(rank / ranksPerHost);
  sizeMachine(machine, kMaxChannels, settings);
  return machine;
}

}  // namespace braid
