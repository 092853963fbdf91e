// Admission keeps the communicators that share a GPU from deadlocking for its multiprocessors. A block can fill one,
// and spins until its peers' blocks run. If blocks of several communicators filled the GPU, those peers could never
// start.
//
// So each process has a budget of blocks, and keeps part of it in reserve for each communicator
// (plan/block_shares.hpp). A launch that fits its reserve is exempt: it just runs, and is not counted. While all of the
// process's communicators fit the budget together, every launch is exempt.
//
// Any other launch relies on a call's channels being independent. A rank may run them one after another on one block,
// and no peer need know, provided that every rank goes in increasing order. The budget beyond the reserves is given
// out as tickets. Each block first adds one to the process's count of blocks. It has a ticket if that count was
// below the number of tickets. It then:
//
//   commits      to run its own channel, if it has a ticket, or if all peers' blocks of that channel have arrived,
//                which is to say started, since it then needs no further multiprocessor
//   waits        otherwise, until one of those holds
//   is runner    if it is the launch's lowest waiting block, and has waited a millisecond. It runs in the reserve
//   hands over   its channel to the runner and exits, if the GPU is crowded
//
// Ranks may divide a group into launches differently, so the order is by call, and then by channel. Where each block
// runs several calls, the runner must therefore know all its channels first. It is then the first block to have waited
// so long, and every other waiting block hands over to it.
//
// A block that starts after the runner has taken a higher channel cannot hand over, and commits without a ticket. CUDA
// starts a launch's blocks in order in practice, so that is rare.
//
// device/admission.cuh and runner.cuh have this protocol. The SendRecv kernel, whose blocks serve several channels at
// once, has another in device/suspension.cuh.
#pragma once

#include <array>
#include <cstdint>

#include "base/portable.hpp"

namespace braid::gpu {

struct ExchangeSlot;

/// A kernel's arguments for admission.
struct Admission {
  // The count has two halves, so that one atomic addition moves a block from one to the other.
  static constexpr uint32_t kCommitted = 1;
  static constexpr uint32_t kUncommitted = 1 << 16;
  /// About half a second, in the poll intervals of a control warp.
  static constexpr uint32_t kLongWait = 1000;

  uint32_t* count = nullptr;  ///< Of the process's blocks on this GPU, other than those of exempt launches.
  /// Where the ranks count their arrivals, by channel and rank. Null unless they all run side by side on this GPU.
  ExchangeSlot* arrivals = nullptr;
  uint16_t tickets = 0;
  uint16_t budget = 0;
  uint8_t ranks = 0;  ///< 0 without `arrivals`.
  bool isExempt = true;

  [[nodiscard]] BRAID_PORTABLE bool hasTicketsLeft(uint32_t counted) const { return counted % kUncommitted < tickets; }

  /// Whether a block that has waited so many poll intervals should give up its multiprocessor. Exempt launches are not
  /// counted, so after a long wait the limit drops from the budget to the tickets.
  [[nodiscard]] BRAID_PORTABLE bool isCrowded(uint32_t counted, uint32_t intervals) const {
    return counted % kUncommitted + counted / kUncommitted > (intervals < kLongWait ? budget : tickets);
  }
};

/// The blocks of a rank's running launch that did not commit at once, with a bit for each channel. It is zero between
/// launches.
struct Handover {
  uint64_t waiting = 0;
  uint64_t runnersChannels = 0;  ///< The runner is at the lowest of them.
};

/// The blocks of a rank's running SendRecv launch whose work the runner has. It is zero between launches.
struct SuspendedBlocks {
  static constexpr int kMostBlocks = 1024;

  uint32_t count = 0;
  std::array<uint32_t, kMostBlocks> isSuspended{};
};

/// Where a suspended block has stopped on one link.
struct TransferProgress {
  uint64_t round = 0;
  uint32_t transfersLeft = 0;
};

}  // namespace braid::gpu
