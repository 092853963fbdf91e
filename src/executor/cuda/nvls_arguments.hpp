// The layout of a communicator's multicast memory, and the arguments of the NVLS kernels.
#pragma once

#include "algorithm/multicast_hosts.hpp"
#include "executor/cuda/state.hpp"
#include "plan/nvls_model.hpp"

namespace braid::gpu {

/// The warps of a block that make each move.
constexpr int kNvlsCopyWarps = 12;
constexpr int kNvlsCombineWarps = 8;
constexpr int kNvlsThreads = (2 * kNvlsCopyWarps + kNvlsCombineWarps) * 32;

/// Names the users' buffers of a call by window and offset, alike on all ranks. A buffer that the call does not reach
/// through the switch has 0.
struct WindowKeys {
  uint64_t input = 0;
  uint64_t output = 0;
};

/// What one rank tells all others on one channel. It stores these through the switch, and they poll their own copies.
struct alignas(64) NvlsFlags {
  /// By MulticastMove, for the spread and the combine. The low half counts the channel's rounds of all calls, and
  /// wraps. The high half is that of the call's digest.
  std::array<uint64_t, 2> rounds;
  uint64_t offeredCall;  ///< The last call whose buffers lay in windows. It is stored after the next two.
  uint64_t digest;
  WindowKeys keys;
};

struct NvlsChannel {
  alignas(4096) std::array<NvlsFlags, kMaxNvlsRanks> flags;
  alignas(4096) std::array<std::byte, size_t{kMulticastSlots} * NvlsModel::kSlotBytes> slots;
};

/// It follows the channels. In a job on several hosts it lies in the Simple areas of the outward route.
struct NvlsTrialMemory {
  static constexpr std::array kTypes{ncclFloat32, ncclFloat16, ncclBfloat16};
  /// 16 bytes of each type.
  using Vectors = std::array<std::array<std::byte, 16>, kTypes.size()>;

  alignas(16) Vectors terms;
  std::array<Vectors, kMaxNvlsRanks> sums;  ///< As each rank has loaded them.
};

struct NvlsArguments {
  /// The multicast addresses of a call's buffers, if those lie in windows.
  struct Offer {
    const std::byte* input = nullptr;
    std::byte* output = nullptr;
    WindowKeys keys;
    bool isMade = false;
  };

  RankState rank;
  NvlsChannel* own;  ///< The rank's copy of the channels.
  NvlsChannel* all;  ///< Their multicast address.
  const std::byte* input;
  std::byte* output;
  MulticastRound round;
  uint64_t rounds;
  uint64_t hash;
  Signature signature;
  CompletionCounters completion;
  Admission admission;
  Offer offer;
};

struct NvlsHostsArguments {
  RankState rank;
  Task task;
  std::byte* own;  ///< The rank's arena.
  std::byte* all;  ///< Its multicast address.
  MulticastAreas inward;
  MulticastAreas outward;
  int ports;  ///< As in CollectiveArguments.
  CompletionCounters completion;
  Admission admission;
};

struct NvlsTrialArguments {
  NvlsTrialMemory* all;
  int rank;
};

}  // namespace braid::gpu
