// What a rank keeps in GPU memory. Counters live here and not on the host, so that graphs can be replayed.
#pragma once

#include <bit>

#include "algorithm/wiring.hpp"
#include "bootstrap/limits.hpp"
#include "executor/cuda/admission.hpp"
#include "memory/registered_buffer.hpp"
#include "plan/machine.hpp"
#include "plan/one_sided.hpp"
#include "protocol/status.hpp"

namespace braid::gpu {

/// The most ports that a GPU rank has on each route of a channel. Those of the pair route lie elsewhere, and
/// portIndex() says where the knomial route's are.
BRAID_PORTABLE constexpr int mostPortsOf(Route route) {
  if (route == Route::ring) return 1;
  if (route == Route::tree) return 3;
  if (route == Route::cube) return std::bit_width(unsigned{kFixedTableRanks - 1});
  return route == Route::pair || route == Route::knomial ? 0 : kMaxDirectGpuRanks;
}

/// A route's first index in ChannelState::links.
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

/// A port's index in ChannelState::links. Ports past the end wrap round to the mesh's and the fan's, which a
/// communicator of many ranks does not use. Up to kFixedTableRanks those are the knomial route's, and beyond that the
/// cube's last.
BRAID_PORTABLE constexpr int portIndex(Route route, int port) {
  const int index = firstPortOf(route) + port;
  return index < kChannelPorts ? index : index - kChannelPorts;
}
static_assert(portIndex(Route::cube, std::bit_width(unsigned{kMaxRanks - 1}) - 1) < firstPortOf(Route::fan));
static_assert(portIndex(Route::knomial, Digits::kMostPorts - 1) < firstPortOf(Route::ring));

/// One channel's links. The Collective kernel copies it to shared memory, up to the last port that is in use.
struct ChannelState {
  ChannelTopology topo;
  std::byte* scratch = nullptr;                          ///< For the algorithms that use one.
  std::array<std::array<Link, 2>, kChannelPorts> links;  ///< By port and direction.
};

struct SentToPeer {
  uint64_t bytes = 0;
  uint64_t creditWaitNanoseconds = 0;
};

/// A rank's answer to a call that seeks zero copy. A refusal has only its first word.
struct BufferPointers {
  uint64_t answer;   ///< Twice the call's number, plus 1 if the rank offers its buffers.
  uint64_t digest;   ///< CallDigest::digest, which the peers compare with their own.
  std::byte* input;  ///< As the reader has mapped it.
  std::byte* output;

  /// Shows a reader that the four words, which may arrive in any order, belong together.
  [[nodiscard]] BRAID_PORTABLE uint64_t checksum() const {
    const auto address = [](const std::byte* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
    return scramble(scramble(scramble(answer) ^ address(input)) ^ address(output)) ^ digest;
  }
};

/// What one peer tells one channel about zero copy; see pointer_exchange.cuh. These lie at the front of the arena.
struct alignas(64) ExchangeSlot {
  BufferPointers pointers;
  uint64_t checksum;
  uint64_t finished;       ///< The last call in which the peer is done with the owner's buffers.
  uint64_t arrivals;       ///< The StreamBarrier's counter, in the slot that the GPU's first rank has for itself.
  uint32_t blockArrivals;  ///< In rank 0's slots; see Admission::arrivals.
  uint32_t signal;  ///< How often the peer has given the signal with this channel's number; see one_sided_kernels.cu.
};

/// The larger tables, of which only the parts in use are initialised.
struct DeviceTables {
  /// Where a work list of sends and receives goes that is too long for a kernel's arguments.
  alignas(16) std::array<std::byte, 512 * kKiB> workList;
  std::array<RegisteredBuffer, kRegisteredBufferRows> registered;
  WindowDistances distances;
  /// Where collectives run as sends and receives, the links of the mesh, laid out as DeviceState::pairLinks.
  std::array<Link, 2 * kFixedTableRanks> meshLinks;
};

/// What a communicator of more than kFixedTableRanks uses in place of the tables of the same names.
struct LargeTables {
  SentToPeer* sent = nullptr;
  PeerStatus peers;  ///< In mapped host memory, in place of HostPage's.
};

/// The most links of one rank that a launch of the SendRecv kernel serves.
constexpr uint32_t kMostLinksOfRank = 2048;

/// One of a rank's pools; see protocol/slot_pool.hpp.
struct PoolState {
  /// A network sender's buffer is free once that link's credit has reached the sequence number.
  struct LastUse {
    const uint64_t* credit = nullptr;
    uint64_t sequence = 0;
  };

  /// A sender within a host takes no buffer, and reads only the size.
  static BRAID_PORTABLE size_t indexFor(bool isNetwork, bool sends) { return isNetwork ? (sends ? 2 : 1) : 0; }

  SlotPool size;
  std::byte* memory = nullptr;
  uint64_t taken = 0;  ///< A bit for each buffer.
  std::array<LastUse, kMaxChannels> lastUses{};
};

/// What one end of a send has of a pool.
struct PoolLoan {
  std::byte* memory = nullptr;  ///< The buffer.
  uint32_t chunks = 0;          ///< How many fit a slot there; 0 while the send uses its link's own areas.
  int32_t buffer = -1;          ///< Its number, if it is this rank's.
};

constexpr uint32_t kDelayTickNanoseconds = 32;

struct DeviceState {
  /// Each channel has its own copy, so that no block reads one that another is changing.
  std::array<CallDigest, kMaxChannels> digests{};
  uint32_t failed = 0;        ///< Set on a fault or an abort, so that later kernels need not read host memory to know.
  uint32_t faultClaimed = 0;  ///< Set by the thread that reports the first fault.
  std::array<bool, kMaxChannels> hasLoggedLate{};  ///< See logCall().
  uint32_t completedBlocks = 0;                    ///< See StreamOrder.
  // PCIe carries no atomic additions, so these are counted here and the results stored in the host's page.
  uint32_t endingBlocks = 0;  ///< Those of the running launch that have ended.
  uint32_t endedBlocks = 0;   ///< Those of all launches that have ended.
  uint64_t zeroCopyCalls = 0;
  bool ranZeroCopy = false;  ///< Whether the last launch of the ZeroCopy kernel ran its call.
  bool sendsAhead = false;   ///< See Sending.
  std::array<ExchangeSlot*, kMaxDirectGpuRanks> exchangeSlots{};  ///< Each rank's, by channel and sender.

  alignas(128) std::array<ChannelState, kMaxChannels> channels;
  std::array<int32_t, 32 * kFixedTableRanks> rings{};
  std::array<Link, 2 * kFixedTableRanks> pairLinks;  ///< By peer, direction and channel.
  std::array<SentToPeer, kFixedTableRanks> sent{};

  alignas(128) Handover handover;
  std::array<uint64_t, kMaxChannels> committedCalls{};  ///< See noteCommitted().
  SuspendedBlocks suspendedBlocks;
  std::array<TransferProgress, kMostLinksOfRank> progress{};  ///< For each of the rank's links in a launch of SendRecv.
  std::array<PoolLoan, kMostLinksOfRank> loans{};             ///< Likewise.
  std::array<PoolState, 3> pools;
  LargeTables large;

  // For one-sided calls; see one_sided_kernels.cu. The first two are by place in the team and signal.
  std::array<std::array<uint32_t, kSignals>, kMaxTeamRanks> signalsRaised{};
  std::array<std::array<uint32_t, kSignals>, kMaxTeamRanks> signalsConsumed{};
  std::array<uint32_t, kSignals> signalsToSelf{};  ///< A rank that is alone has no arena to hold them.
  uint32_t endedPutBlocks = 0;                     ///< Of the running launch.

  uint32_t linkDelayTicks = 0;  ///< See link_delay.cuh.
};
// CUDA rounds larger allocations up to 2 MiB.
static_assert(sizeof(DeviceState) <= kMiB && sizeof(DeviceTables) <= kMiB);

/// What a rank keeps in mapped host memory.
struct HostPage : Status {
  std::array<PeerStatus::Waits, kFixedTableRanks> waits{};
  uint64_t zeroCopyCalls = 0;
  uint32_t endedBlocks = 0;                         ///< Tells the proxy when it may sleep.
  std::array<SentToPeer, kFixedTableRanks> sent{};  ///< A copy, made on request.
  uint64_t endedPuts = 0;                           ///< See PutArguments::launchNumber.

  // The kernels' side of PeerStatus.

  [[nodiscard]] BRAID_PORTABLE bool hasDeparted(int rank) const {
    return ((loadAcquire(departedGpus[rank / 32]) >> (rank % 32)) & 1) != 0;
  }
  BRAID_PORTABLE void noteWait(const Link& link, bool forCredit, uint64_t call) {
    storeRelaxed(waits[link.peer][forCredit ? 1 : 0], waitWord(link, call));
  }
};

/// A rank, as a kernel knows it.
struct RankState {
  DeviceState* device = nullptr;
  HostPage* status = nullptr;
};

/// Which counters each block of a launch adds to when it ends.
struct CompletionCounters {
  bool onDevice = false;  ///< DeviceState::completedBlocks, for a call on another stream to wait for.
  bool onHost = false;    ///< HostPage::endedBlocks, for the proxy.

  BRAID_PORTABLE explicit operator bool() const { return onDevice || onHost; }
};

}  // namespace braid::gpu
