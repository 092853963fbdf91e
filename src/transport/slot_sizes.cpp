#include "transport/slot_sizes.hpp"

#include <algorithm>
#include <bit>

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

PerProtocol<size_t> kibibytes(size_t ll, size_t ll128, size_t simple) {
  return {ll * kKiB, ll128 * kKiB, simple * kKiB};
}

RouteCapacity spend(const Budget& budget) {
  // Beyond these the next protocol is faster, or a slot only delays the start of the pipeline.
  constexpr PerProtocol<size_t> kLargestSlot{8 * kKiB, 64 * kKiB, 128 * kKiB};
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
  constexpr uint32_t kBulkPayload = 64 * kKiB;
  // A round that reaches every peer should stay in a core's own cache.
  const auto perPeer = std::clamp<uint32_t>(std::bit_floor(512 * kKiB / ranks), 4 * kKiB, kBulkPayload);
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
  // The Simple areas of mesh and fan carry the large calls, and those of all ranks on a GPU should stay in its L2.
  // Two ranks leave room for more, and need it: their steps are short beside the fence that ends each.
  const bool isPair = ranks == 2;
  const PerProtocol<size_t> mesh = isPair ? kibibytes(512, 1536, 6144) : kibibytes(1024, 3072, 4096);
  const PerProtocol<size_t> fan = kibibytes(1792, 3072, isPair ? 6144 : 3072);
  Routes routes;
  routes[indexOf(Route::mesh)] = spend({channels, peers, 2, mesh});
  // Flagged lines are pushed, since polling a peer's memory would fill the wires.
  routes[indexOf(Route::fan)] = spend({channels, peers, 2, fan, {false, false, true}});
  routes[indexOf(Route::ring)] = spend({channels, 1, 4, kibibytes(256, 768, 4096)});
  routes[indexOf(Route::tree)] = spend({channels, 3, 2, kibibytes(256, 512, 1536)});
  routes[indexOf(Route::pair)] = spend({pairChannels, peers, 2, kibibytes(256, 512, isPair ? 4096 : 5120)});
  if (ranks > kMaxDirectGpuRanks) routes[indexOf(Route::mesh)].channels = routes[indexOf(Route::fan)].channels = 0;
  return routes;
}

}  // namespace braid
