#include "transport/slot_sizes.hpp"

#include <algorithm>
#include <cstdlib>

#include "protocol/link.hpp"

namespace braid {
namespace {

struct Budget {
  int channels;
  int linksPerChannel;
  int slots;
  PerProtocol<size_t> bytes;  ///< For all of the route's slots in one rank's arena.
  PerProtocol<bool> storedOnce{};
};

size_t X(const char* name, size_t fallback) {
  const char* v = getenv(name);
  return v ? atol(v) : fallback;
}  // TUNE

RouteCapacity spend(const Budget& budget) {
  // Beyond these, a slot only delays the start of the pipeline.
  const PerProtocol<size_t> kLargestSlot{16 * kKiB, 64 * kKiB, X("X_MAXSLOT", 128) * kKiB};
  RouteCapacity route{.channels = budget.channels, .slots = budget.slots, .storedOnce = budget.storedOnce};
  for (size_t protocol = 0; protocol < kProtocolCount; ++protocol) {
    const LineFormat format = gpuFormat(static_cast<Protocol>(protocol));
    const size_t areas =
        size_t(budget.channels) * budget.slots * (budget.storedOnce[protocol] ? 1 : budget.linksPerChannel);
    const size_t tiles = std::min(budget.bytes[protocol] / areas, kLargestSlot[protocol]) / format.wire;
    // A warp moves up to 8 tiles at once.
    route.slotPayload[protocol] = std::max<size_t>(tiles < 16 ? tiles : tiles / 8 * 8, 1) * format.payload;
  }
  return route;
}

}  // namespace

Routes cpuRoutes(int ranks, int channels) {
  constexpr uint32_t kLlPayload = 240;
  constexpr uint32_t kLl128Payload = 1792;
  const uint32_t kBulkPayload = X("X_CPUSLOT", 64) * kKiB;
  // A round that reaches every peer should stay in a core's own cache.
  const auto perPeer =
      std::clamp<uint32_t>(std::bit_floor(X("X_CPUROUND", 256) * kKiB / ranks), 4 * kKiB, kBulkPayload);
  const RouteCapacity plain{.channels = channels, .slots = 4, .slotPayload = {kLlPayload, kLl128Payload, kBulkPayload}};

  Routes routes;
  routes.fill(plain);
  routes[indexOf(Route::mesh)].slotPayload[indexOf(Protocol::simple)] = perPeer;
  routes[indexOf(Route::fan)].storedOnce.fill(true);
  routes[indexOf(Route::pair)].channels = 1;
  routes[indexOf(Route::pair)].slotPayload[indexOf(Protocol::simple)] = std::min(4 * perPeer, kBulkPayload);
  if (ranks > kMaxDirectCpuRanks) routes[indexOf(Route::mesh)].channels = routes[indexOf(Route::fan)].channels = 0;
  return routes;
}

Routes gpuRoutes(int ranks, int channels) {
  const int peers = std::max(ranks - 1, 1);
  const int pairChannels = std::clamp(128 / peers, 1, channels);
  const int slots = X("X_SLOTS", 2);
  Routes routes;
  // The Simple areas of mesh and fan carry the large calls, and are small enough to stay in L2.
  routes[indexOf(Route::mesh)] = spend({channels, peers, slots, {512 * kKiB, 3 * kMiB, X("X_MESH", 4096) * kKiB}});
  // Flagged lines are pushed, since polling a peer's memory would fill the wires.
  routes[indexOf(Route::fan)] =
      spend({channels, peers, slots, {kMiB, 3 * kMiB, X("X_FAN", 3072) * kKiB}, {false, false, true}});
  routes[indexOf(Route::ring)] = spend({channels, 1, 4, {256 * kKiB, kMiB, 4 * kMiB}});
  routes[indexOf(Route::tree)] = spend({channels, 3, 2, {256 * kKiB, 768 * kKiB, 2 * kMiB}});
  routes[indexOf(Route::pair)] = spend({pairChannels, peers, 2, {256 * kKiB, 768 * kKiB, 5 * kMiB}});
  if (ranks > kMaxDirectGpuRanks) routes[indexOf(Route::mesh)].channels = routes[indexOf(Route::fan)].channels = 0;
  return routes;
}

}  // namespace braid
