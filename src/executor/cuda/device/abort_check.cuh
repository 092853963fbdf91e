// How waits end. Every spin in a kernel asks a AbortCheck, which reads host memory only as often as the clock allows.
#pragma once

#include <cuda/atomic>

#include "executor/cuda/device/instructions.cuh"
#include "executor/cuda/kernel_arguments.hpp"

namespace braid::gpu {

constexpr unsigned kFullMask = 0xffffffff;

BRAID_DEVICE int threadInWarp() { return static_cast<int>(threadIdx.x % kWarp); }
/// Taken from one lane, so that the compiler knows that it is the same for the warp.
BRAID_DEVICE int warpIndex() { return __shfl_sync(kFullMask, static_cast<int>(threadIdx.x / kWarp), 0); }

template <class T>
using InBlock = cuda::atomic_ref<T, cuda::thread_scope_block>;
template <class T>
using OnDevice = cuda::atomic_ref<T, cuda::thread_scope_device>;

/// Says when a wait should look at host memory. Such reads take a microsecond each and follow one another, so all of a
/// rank's waits together must make few, or they would delay the very work that they wait for.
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

/// About half a millisecond, for the one or two warps of a block that wait for links.
using ControlPollInterval = PollInterval<1'000'000>;
/// The many that wait for data mostly learn of a stop from those.
using DataPollInterval = PollInterval<32'000'000>;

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

/// One thread of a call's first block calls it. Calls queued behind a fault must not overwrite the log that explains
/// it, yet the call in which another block has just found the fault belongs there.
BRAID_DEVICE void logCall(const RankState& rank, uint64_t number, const Signature& signature, bool hasFailed) {
  if (hasFailed) {
    bool& hasLogged = rank.device->hasLoggedLate[blockIdx.x];
    if (hasLogged || loadRelaxed(rank.status->log[number % Status::kLogSize].number) == number) return;
    hasLogged = true;
  }
  rank.status->logCall(number, signature);
}

/// One warp of each block calls it, once the block has read its own copy.
BRAID_DEVICE void storeDigest(DeviceState& device, CallDigest history) {
  if (threadInWarp() == 0) device.digests[blockIdx.x] = history;
  if (blockIdx.x != 0) return;
#pragma unroll
  for (unsigned first = 0; first < kMaxChannels; first += kWarp) {
    if (first + threadInWarp() >= gridDim.x) device.digests[first + threadInWarp()] = history;
  }
}

/// In shared memory, for the threads that work on one rank's behalf.
struct AbortCheck {
  RankState rank;
  uint32_t stopped;

  BRAID_DEVICE bool hasStopped() { return InBlock<uint32_t>(stopped).load(cuda::memory_order_relaxed) != 0; }
  BRAID_DEVICE void stop() { InBlock<uint32_t>(stopped).store(1, cuda::memory_order_relaxed); }

  /// Leaves the fault to the control warp, which has registers to spare for raising it.
  BRAID_DEVICE void stopForLossOf(int peer) { InBlock<uint32_t>(stopped).store(2 + peer, cuda::memory_order_relaxed); }
  /// Negative if there is none.
  BRAID_DEVICE int lostPeer() {
    return static_cast<int>(InBlock<uint32_t>(stopped).load(cuda::memory_order_relaxed)) - 2;
  }
};

/// A data warp's wait for lines. Control warps notice a peer that has left, unless its header may pass its lines: then
/// the wait is given the `sender`.
class LineWait {
 public:
  static constexpr int kAnySender = -1;

  BRAID_DEVICE LineWait(AbortCheck& abortCheck, int sender) : abortCheck_(abortCheck), sender_(sender) {}

  /// Call it after each fruitless look.
  BRAID_DEVICE bool givesUp() {
    if (!isLikely(!interval_.isDue())) {
      const RankState& rank = abortCheck_.rank;
      // Only a look that follows the news shows that the lines will never come.
      if (hasLeft_) abortCheck_.stopForLossOf(sender_);
      if (mustStop(rank)) abortCheck_.stop();
      hasLeft_ = sender_ != kAnySender && rank.status->hasDeparted(sender_);
    }
    return abortCheck_.hasStopped();
  }

 private:
  AbortCheck& abortCheck_;
  int sender_;
  DataPollInterval interval_;
  bool hasLeft_ = false;
};

/// Lets the kernel start while the one before it in the stream drains. Nothing that kernels write may be read earlier.
BRAID_DEVICE void pdlWaitForPrevious() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

/// Lets the next kernel in the stream start. A block may call it only once it needs nothing more from any block that
/// has yet to start: on a shared GPU the next kernel could take that block's place, and both would wait for ever.
BRAID_DEVICE void pdlLaunchNext() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/// One thread of each block calls it, after a barrier that follows the block's last write.
BRAID_DEVICE void countCompletion(const RankState& rank, CompletionCounters where) {
  DeviceState& device = *rank.device;
  if (where.onHost &&
      OnDevice<uint32_t>(device.endingBlocks).fetch_add(1, cuda::memory_order_acq_rel) + 1 == gridDim.x) {
    device.endingBlocks = 0;
    storeRelease(rank.status->endedBlocks, device.endedBlocks += gridDim.x);
  }
  if (where.onDevice) OnDevice<uint32_t>(device.completedBlocks).fetch_add(1, cuda::memory_order_release);
}

/// Every thread that the barrier counts calls it last.
BRAID_DEVICE void countCompletionAfter(Barrier barrier, const RankState& rank, CompletionCounters where) {
  if (!where) return;
  __syncwarp();
  barrier.wait();
  if (threadIdx.x == 0) countCompletion(rank, where);
}

}  // namespace braid::gpu
