// How a kernel's waits end. Every spin loop makes an abort check: it reads a flag in shared memory on each turn, and at
// a poll interval also the abort word in the host's status page.
#pragma once

#include <cuda/atomic>

#include "executor/cuda/device/instructions.cuh"

namespace braid::gpu {

template <class T>
using InBlock = cuda::atomic_ref<T, cuda::thread_scope_block>;
template <class T>
using OnDevice = cuda::atomic_ref<T, cuda::thread_scope_device>;

/// Says when a wait should read host memory. Such reads take a microsecond each and are served one after another, so
/// all of a rank's waits together must make few, or they would delay the very work that they wait for.
template <uint32_t kCycles>
class PollInterval {
 public:
  BRAID_DEVICE bool isDue() {
    const auto now = static_cast<uint32_t>(clock());
    if (last_ == 0) last_ = now;
    if (now - last_ < kCycles) return false;
    last_ = now;
    return true;
  }

 private:
  uint32_t last_ = 0;
};

/// About half a millisecond, for the one or two control warps of a block.
using ControlPollInterval = PollInterval<1'000'000>;
/// Worker warps are many, and mostly learn of an abort from their block's control warp, so they poll seldom.
using WorkerPollInterval = PollInterval<32'000'000>;

/// Whether the rank has failed or been aborted. It may read host memory.
BRAID_DEVICE bool mustStop(const RankState& rank) {
  if (OnDevice<uint32_t>(rank.device->failed).load(cuda::memory_order_relaxed) != 0) return true;
  if (loadRelaxed(rank.status->abort) == 0) return false;
  OnDevice<uint32_t>(rank.device->failed).store(1, cuda::memory_order_relaxed);
  return true;
}

/// Stops all of the rank's kernels. The host learns of the first fault before this kernel ends.
inline __device__ __noinline__ void raiseFault(RankState rank, Fault fault) {
  if (OnDevice<uint32_t>(rank.device->faultClaimed).exchange(1, cuda::memory_order_relaxed) == 0) {
    rank.status->report(fault);
  }
  OnDevice<uint32_t>(rank.device->failed).store(1, cuda::memory_order_relaxed);
}

/// The flag in shared memory through which one warp that gives up stops the others.
struct AbortCheck {
  RankState rank;
  uint32_t stopped;  ///< 0 while running, 1 once stopped, and 2 + p if stopped because peer p has left.

  BRAID_DEVICE bool hasStopped() { return InBlock<uint32_t>(stopped).load(cuda::memory_order_relaxed) != 0; }
  BRAID_DEVICE void stop() { InBlock<uint32_t>(stopped).store(1, cuda::memory_order_relaxed); }

  /// See reportLostPeer().
  BRAID_DEVICE void stopForLossOf(int peer) { InBlock<uint32_t>(stopped).store(2 + peer, cuda::memory_order_relaxed); }
  /// Negative if no peer was lost.
  BRAID_DEVICE int lostPeer() {
    return static_cast<int>(InBlock<uint32_t>(stopped).load(cuda::memory_order_relaxed)) - 2;
  }
};

/// The abort check of a worker warp that polls a slot's flags.
///
/// As a rule the control warp notices a peer that has left, because the slot's header never comes. In the Direct and
/// Sum kernels a header can arrive before the slot's payload, so there the worker must watch the sender itself.
class FlagWait {
 public:
  static constexpr int kAnySender = -1;
  /// For a poll of several slots, of which number i is from rank i.
  static constexpr int kSourcesAreRanks = -2;

  BRAID_DEVICE explicit FlagWait(AbortCheck& abortCheck) : abortCheck_(abortCheck) {}

  /// Call it after each poll that found a flag missing. `senderOf()` gives a rank whose flag that is, or kAnySender.
  template <class SenderOf>
  BRAID_DEVICE bool givesUp(SenderOf senderOf) {
    if (isRare(interval_.isDue())) {
      const RankState& rank = abortCheck_.rank;
      const int sender = senderOf();
      // The sender may have left after storing the payload. Only a poll made after the news shows that it did not.
      if (sender != kAnySender && sender == departed_) abortCheck_.stopForLossOf(sender);
      if (mustStop(rank)) abortCheck_.stop();
      departed_ = sender != kAnySender && rank.status->hasDeparted(sender) ? sender : kAnySender;
    }
    return abortCheck_.hasStopped();
  }

 private:
  AbortCheck& abortCheck_;
  WorkerPollInterval interval_;
  int departed_ = kAnySender;
};

/// A worker that finds its peer gone has no registers to spare for raising the fault. It leaves that to the control
/// warp, which calls this once the block has stopped.
BRAID_DEVICE void reportLostPeer(AbortCheck& abortCheck, uint64_t call) {
  if (const int lost = abortCheck.lostPeer(); lost >= 0 && threadInWarp() == 0)
    raiseFault(abortCheck.rank, {call, 0, 0, lost, FaultKind::peerLeft});
}

}  // namespace braid::gpu
