// What a rank keeps in GPU memory. Counters live here and not on the host, so that graphs can be replayed.
#pragma once

#include "algorithm/wiring.hpp"
#include "plan/machine.hpp"
#include "protocol/status.hpp"

namespace braid::gpu {

/// The links of one channel in one direction: mesh, fan, ring, tree.
constexpr int kChannelPorts = 2 * kMaxDirectGpuRanks + 4;

BRAID_PORTABLE int firstPortOf(Route route) {
  return route == Route::tree ? 2 * kMaxDirectGpuRanks + 1 : static_cast<int>(route) * kMaxDirectGpuRanks;
}

struct ChannelState {
  std::array<std::array<Link, kChannelPorts>, 2> links;  ///< By direction.
  Seat seat;
};

struct DeviceState {
  /// Collectives so far. Each channel has its own copy, so that no block reads a number that another is raising.
  std::array<uint64_t, kMaxChannels> calls{};
  uint32_t failed = 0;  ///< Spares later kernels the slow way through host memory.
  uint32_t faultClaimed = 0;
  uint32_t retiredBlocks = 0;  ///< See StreamOrder.

  alignas(128) std::array<ChannelState, kMaxChannels> channels;
  std::array<int32_t, 16 * kMaxRanks> rings{};
  std::array<Link, 2 * kMaxRanks> pairLinks;  ///< By peer, direction and channel.
  /// Where a list of sends and receives goes that is too long for a kernel's arguments.
  alignas(16) std::array<std::byte, 512 * kKiB> stash{};
};
static_assert(sizeof(DeviceState) <= kMiB);

/// A rank, as a kernel knows it.
struct RankState {
  DeviceState* device = nullptr;
  Status* status = nullptr;
};

}  // namespace braid::gpu
