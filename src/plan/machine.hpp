// What the planner knows of a communicator. Every rank derives the same Machine, and so reaches the same plans.
#pragma once

#include <algorithm>
#include <bit>

#include "algorithm/knomial.hpp"
#include "algorithm/resolve.hpp"
#include "plan/task.hpp"
#include "topology/interconnect.hpp"

namespace braid {

/// What carries the traffic between the ranks of a host. The GPU fabrics are listed from fast to slow.
enum class Fabric : uint8_t {
  cpu,        ///< Host memory between CPU ranks.
  sharedGpu,  ///< The memory of the one GPU that all ranks use.
  nvlink,
  pcie  ///< Peer or host memory across PCIe.
};

constexpr std::string_view nameOf(Fabric fabric) {
  return std::array{"CPUs", "one shared GPU", "NVLink", "PCIe"}[indexOf(fabric)];
}

/// What carries the traffic between hosts.
enum class Network : uint8_t {
  none,
  loopback,  ///< TCP between hosts that share a kernel, as containers do.
  tcp,
  rdma
};

/// How the ranks that share a GPU get their kernels onto it.
enum class Launching : uint8_t {
  alone,      ///< Each rank launches its own kernels, and they run side by side.
  together,   ///< Some ranks on a GPU are in one process, and may share a launch.
  timeSliced  ///< Processes share a GPU without MPS. Only a direct algorithm can then wait without spinning.
};

constexpr int kMaxDirectCpuRanks = 64;
/// Beyond this, a connection from every rank to every other costs more than it gains.
constexpr int kMaxDirectNetworkRanks = 16;

/// Of all rows together, in the scratch.
constexpr size_t kLargestColumnBytes = 2 * kMiB;

template <class T>
using PerProtocol = std::array<T, kProtocolCount>;

struct RouteCapacity {
  int channels = 0;  ///< 0 if the communicator has no such links.
  int slots = 0;     ///< In each link; a power of two.
  PerProtocol<uint32_t> slotPayload{};
  PerProtocol<bool> storedOnce{};  ///< Whether all receivers read one copy.
  int ports = 0;                   ///< The most that any rank uses, if that is fewer than the route allows.
  int networkSlots = 4;            ///< In each link that leaves the host; a power of two.
};

using Routes = std::array<RouteCapacity, kRouteCount>;

/// The buffers that a GPU rank lends to long sends; see protocol/slot_pool.hpp. Each holds all the slots of one link.
struct SlotPool {
  uint32_t buffers = 0;  ///< At most kMaxChannels.
  uint32_t bufferBytes = 0;
  uint32_t largestSlot = UINT32_MAX;

  [[nodiscard]] size_t bytes() const { return size_t{buffers} * bufferBytes; }
  [[nodiscard]] BRAID_PORTABLE uint32_t slotBytes(uint32_t slots) const {
    return std::min(bufferBytes / slots, largestSlot);
  }
};

/// How far apart the two ranks of a send are. A rail is the ranks that have the same place on their hosts, and so as a
/// rule use NICs on the same switch.
enum class Distance : uint8_t { host, rail, crossRail };
constexpr std::array kDistances{Distance::host, Distance::rail, Distance::crossRail};

struct Machine {
  Fabric fabric = Fabric::cpu;
  int ranks = 1;
  int minChannels = 1;
  int maxChannels = 1;
  bool uniform = true;  ///< Whether all pairs of ranks that share memory do so through the same transport.
  Routes routes{};
  Network network = Network::none;
  std::vector<int32_t> hostOfRank;  ///< Hosts are numbered from 0, without gaps. Empty stands for one host.
  topology::Interconnect interconnect;
  int channelMultiple = 1;  ///< Only a multiple of this many channels loads all rings alike.
  std::string costModel;    ///< Overrides of the fabric's constants, as in BRAID_COST_MODEL.
  Launching launching = Launching::alone;
  double networkDelay = 0;  ///< The microseconds that BRAID_NETWORK_DELAY adds to a hop between hosts.
  double localDelay = 0;    ///< Those that BRAID_LOCAL_DELAY adds to a hop between a host's GPU ranks.
  /// By Distance beyond the host: where links for sends have other sizes than `routes` gives.
  std::array<Routes, kDistances.size() - 1> remoteRoutes{};
  std::vector<int32_t> placeOfRank;  ///< Each rank's index on its host. It is empty if `remoteRoutes` is.
  /// The count of hosts if an all-to-all that runs as sends may keep to the rails (algorithm/transfers.hpp), else 1.
  int hostsOnRails = 1;
  bool hasSingleCopy = false;  ///< Whether these are two CPU ranks of a host, and either sets BRAID_SINGLE_COPY.
  SlotPool localPool;
  SlotPool networkPool;  ///< A rank has two of these, for receives and for sends.

  /// Whether the ranks are GPUs, and a topology has told the bandwidth of the wires between them.
  [[nodiscard]] bool hasKnownWires() const { return fabric != Fabric::cpu && interconnect.ringBandwidth > 0; }
  /// Whether GPUs talk over wires, and not through the memory of one that they share.
  [[nodiscard]] bool isWired() const { return fabric > Fabric::sharedGpu || hasKnownWires(); }
  /// Whether a link's round trip can be long enough for its window to limit it.
  [[nodiscard]] bool hasLongHops() const { return isWired() || networkDelay > 0 || localDelay > 0; }
  /// Whether the route's links carry sends and receives: the user's, or those of a lowered collective.
  [[nodiscard]] bool carriesTransfers(Route route) const {
    return route == Route::pair || (route == Route::mesh && !allowsDirect());
  }
  [[nodiscard]] Distance distanceBetween(int one, int other) const {
    if (placeOfRank.empty() || hostOfRank[one] == hostOfRank[other]) return Distance::host;
    return placeOfRank[one] == placeOfRank[other] ? Distance::rail : Distance::crossRail;
  }
  [[nodiscard]] bool hasOwnSizes(Route route, Distance distance) const {
    return distance != Distance::host && remoteRoutes[indexOf(distance) - 1][indexOf(route)].channels > 0;
  }
  [[nodiscard]] const RouteCapacity& capacityOf(Route route, Distance distance) const {
    return (hasOwnSizes(route, distance) ? remoteRoutes[indexOf(distance) - 1] : routes)[indexOf(route)];
  }
  /// That of the links at one of a rank's ports.
  [[nodiscard]] const RouteCapacity& capacityAt(int rank, Route route, int port) const {
    return capacityOf(route, portsAreRanks(route) ? distanceBetween(rank, port) : Distance::host);
  }
  /// The size of a pair's slots in a buffer of the pool, or 0 if there is none.
  [[nodiscard]] uint32_t pooledSlotBytes(Distance distance, bool leavesHost) const {
    const RouteCapacity& pair = capacityOf(Route::pair, distance);
    return leavesHost ? networkPool.slotBytes(pair.networkSlots) : localPool.slotBytes(pair.slots);
  }
  [[nodiscard]] bool has(Route route) const { return routes[indexOf(route)].channels > 0; }
  [[nodiscard]] bool allowsDirect() const {
    return uniform && interconnect.allowsDirect && has(Route::mesh) && has(Route::fan);
  }
  /// The scratch of each channel of the cube route. It holds a slot of that route, one of the knomial route for each
  /// member of a host's team, and a column (column_halving.hpp) that is a page wide up to 512 ranks, and narrower
  /// beyond.
  [[nodiscard]] size_t scratchBytes() const {
    const size_t column = std::min(std::bit_ceil(static_cast<size_t>(ranks)) * 4 * kKiB, kLargestColumnBytes);
    const auto slotOf = [&](Route route) -> size_t { return std::ranges::max(routes[indexOf(route)].slotPayload); };
    return std::max({column, slotOf(Route::cube), std::bit_floor(size_t{kMaxDomainRanks}) * slotOf(Route::knomial)});
  }
  /// PCIe may split a 128-byte store, so that its flag arrives before its data. A GPU reaches the slots of its network
  /// links over PCIe too. A local delay holds back only headers, for which LL's and LL128's payloads do not wait.
  [[nodiscard]] bool allows(Protocol protocol) const {
    const bool crossesPcie =
        fabric == Fabric::pcie || !interconnect.allNvlink || (network != Network::none && fabric != Fabric::cpu);
    if (localDelay > 0) return protocol == Protocol::simple;
    return protocol != Protocol::ll128 || !crossesPcie;
  }
};

}  // namespace braid
