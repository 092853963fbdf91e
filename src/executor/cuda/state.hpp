// What a rank keeps in GPU memory. Counters live here and not on the host, so that graphs can be replayed.
#pragma once

#include <bit>

#include "algorithm/wiring.hpp"
#include "memory/registered_buffer.hpp"
#include "plan/machine.hpp"
#include "protocol/status.hpp"

namespace braid::gpu {

/// The most ports that a GPU rank has on each route of a channel. Those of the pair route lie elsewhere.
BRAID_PORTABLE constexpr int mostPortsOf(Route route) {
  if (route == Route::ring) return 1;
  if (route == Route::tree) return 3;
  if (route == Route::cube) return std::bit_width(unsigned{kMaxRanks - 1});
  return route == Route::pair ? 0 : kMaxDirectGpuRanks;
}

/// Among a channel's ports.
BRAID_PORTABLE constexpr int firstPortOf(Route route) {
  int first = 0;
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (size_t earlier = 0; earlier < kRouteCount; ++earlier) {
    if (earlier < indexOf(route)) first += mostPortsOf(static_cast<Route>(earlier));
  }
  return first;
}

constexpr int kChannelPorts = firstPortOf(static_cast<Route>(kRouteCount));

/// A kernel copies it to shared memory, up to the last port that the communicator has.
struct ChannelState {
  ChannelTopology topo;
  std::byte* scratch = nullptr;                          ///< For the staged algorithms.
  std::array<std::array<Link, 2>, kChannelPorts> links;  ///< By port and direction.
};

struct SentToPeer {
  uint64_t bytes = 0;
  uint64_t creditWaitNanoseconds = 0;
};

/// A rank's answer to a call that seeks zero copy. A refusal has only its first word.
struct BufferPointers {
  uint64_t answer;  ///< Twice the call's number, plus 1 if the rank offers its buffers.
  uint64_t digest;
  std::byte* input;  ///< As the reader has mapped it.
  std::byte* output;

  /// Shows that words which arrive in any order belong together.
  [[nodiscard]] BRAID_PORTABLE uint64_t seal() const {
    const auto address = [](const std::byte* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
    return scramble(scramble(scramble(answer) ^ address(input)) ^ address(output)) ^ digest;
  }
};

/// What one peer has to say to one channel about zero copy. Mailboxes lie at the front of the arena.
struct alignas(64) ExchangeSlot {
  BufferPointers pointers;
  uint64_t seal;
  uint64_t finished;  ///< The last call in which the peer is done with the owner's buffers.
  uint64_t arrivals;  ///< At a StreamBarrier; in the mailbox that its first sharer has for itself.
};

/// The larger tables, which need no first values.
struct DeviceTables {
  /// Where a list of sends and receives goes that is too long for a kernel's arguments.
  alignas(16) std::array<std::byte, 512 * kKiB> stash;
  std::array<RegisteredBuffer, kRegisteredBufferRows> registered;
};

struct DeviceState {
  /// Each channel has its own copy, so that no block reads one that another is changing.
  std::array<CallDigest, kMaxChannels> digests{};
  uint32_t failed = 0;  ///< Spares later kernels the slow way through host memory.
  uint32_t faultClaimed = 0;
  std::array<bool, kMaxChannels> hasLoggedLate{};
  uint32_t completedBlocks = 0;  ///< See StreamOrder.
  // PCIe carries no atomic additions, so these are counted here and the results stored in the host's page.
  uint32_t endingBlocks = 0;
  uint32_t endedBlocks = 0;
  uint64_t zeroCopyCalls = 0;
  bool ranZeroCopy = false;                                       ///< Whether all ranks met the last offer.
  bool sendsAhead = false;                                        ///< See Sending.
  std::array<ExchangeSlot*, kMaxDirectGpuRanks> exchangeSlots{};  ///< Each rank's, by channel and sender.

  alignas(128) std::array<ChannelState, kMaxChannels> channels;
  std::array<int32_t, 32 * kMaxRanks> rings{};
  std::array<Link, 2 * kMaxRanks> pairLinks;  ///< By peer, direction and channel.
  std::array<SentToPeer, kMaxRanks> sent{};
};
// CUDA rounds larger allocations up to 2 MiB.
static_assert(sizeof(DeviceState) <= kMiB && sizeof(DeviceTables) <= kMiB);

/// What a rank keeps in mapped host memory.
struct HostPage : Status {
  uint64_t zeroCopyCalls = 0;
  uint32_t endedBlocks = 0;                  ///< Tells the proxy when it may sleep.
  std::array<SentToPeer, kMaxRanks> sent{};  ///< A copy, made on request.
};

/// A rank, as a kernel knows it.
struct RankState {
  DeviceState* device = nullptr;
  HostPage* status = nullptr;
};

/// Where a launch's blocks count themselves out.
struct CompletionCounters {
  bool onDevice = false;
  bool onHost = false;

  BRAID_PORTABLE explicit operator bool() const { return onDevice || onHost; }
};

}  // namespace braid::gpu
