// How waits end. Every spin in a kernel asks a Sentinel, which reads host memory only as often as the clock allows.
#pragma once

#include <cuda/atomic>

#include "executor/cuda/instructions.cuh"
#include "executor/cuda/kernels.hpp"

namespace braid::gpu {

constexpr unsigned kAllLanes = 0xffffffff;

BRAID_DEVICE int laneIndex() { return static_cast<int>(threadIdx.x % kWarp); }
/// Taken from one lane, so that the compiler knows that it is the same for the warp.
BRAID_DEVICE int warpIndex() { return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarp), 0); }

template <class T>
using InBlock = cuda::atomic_ref<T, cuda::thread_scope_block>;
template <class T>
using OnDevice = cuda::atomic_ref<T, cuda::thread_scope_device>;

/// True at most about every 100 µs, since a read of host memory costs about 1 µs.
class Pacer {
 public:
  BRAID_DEVICE bool isDue() {
    constexpr uint32_t kCycles = 200'000;
    const auto now = static_cast<uint32_t>(clock());
    if (last_ == 0) last_ = now;
    if (now - last_ < kCycles) return false;
    last_ = now;
    return true;
  }

 private:
  uint32_t last_ = 0;
};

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

/// In shared memory, for the threads that work on one rank's behalf.
struct Sentinel {
  RankState rank;
  uint32_t stopped;

  BRAID_DEVICE bool hasStopped() { return InBlock<uint32_t>(stopped).load(cuda::memory_order_relaxed) != 0; }
  BRAID_DEVICE void stop() { InBlock<uint32_t>(stopped).store(1, cuda::memory_order_relaxed); }

  /// Call it after each fruitless look.
  BRAID_DEVICE bool givesUp(Pacer& pacer) {
    if (pacer.isDue() && mustStop(rank)) stop();
    return hasStopped();
  }
};

/// Lets the kernel start while the one before it in the stream drains. Nothing that kernels write may be read earlier.
/// No kernel of ours admits its successor early: on a shared GPU that one could take the place of a peer's, and
/// deadlock.
BRAID_DEVICE void awaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

/// One thread of each block calls it, after a barrier that follows the block's last write.
BRAID_DEVICE void retire(const RankState& rank, Retirement where) {
  DeviceState& device = *rank.device;
  if (where.onHost &&
      OnDevice<uint32_t>(device.endingBlocks).fetch_add(1, cuda::memory_order_acq_rel) + 1 == gridDim.x) {
    device.endingBlocks = 0;
    storeRelease(rank.status->endedBlocks, device.endedBlocks += gridDim.x);
  }
  if (where.onDevice) OnDevice<uint32_t>(device.retiredBlocks).fetch_add(1, cuda::memory_order_release);
}

}  // namespace braid::gpu
