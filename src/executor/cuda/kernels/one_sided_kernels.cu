// Puts, signals and waits for signals between GPUs. For GPUs that do not map each other's memory, and so use TCP,
// see also host/remote_windows.hpp.
//
// Between mapped GPUs, a signal is a word in its receiver's arena. Its one sender stores there how often it has raised
// the signal, since PCIe carries no atomic additions. The receiver counts how many of those its waits have consumed.
// Both counts are in GPU memory, so graphs replay, and they are compared cyclically, so they may wrap.
//
//   Put          | blocks of put 0 | blocks of put 1 | ...     all warps copy; the last block to end raises the signals
//   WaitSignal   | one warp: a thread for each signal |
//   WaitRemote   | the same warp | 15 more |                    all warps copy what has come over TCP to its window
//
// No kernel here needs admission. Put waits for nothing, and a wait's one block fits any communicator's reserve.
#include "executor/cuda/device/call.cuh"
#include "executor/cuda/device/local_copy.cuh"

namespace braid::gpu {
namespace {

BRAID_DEVICE void fenceForPeers() { cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_system); }

/// The first warp of each block calls it, after a barrier that follows the block's copies. If it returns true, the
/// copies of all blocks are ordered before the warp's next fence.
BRAID_DEVICE bool isLastToEndPuts(DeviceState& device) {
  if (isLikely(gridDim.x == 1)) return true;
  int isLast = 0;
  if (threadIdx.x == 0) {
    fenceForPeers();
    OnDevice<uint32_t> ended(device.endedPutBlocks);
    isLast = ended.fetch_add(1, cuda::memory_order_acq_rel) + 1 == gridDim.x ? 1 : 0;
    if (isLast != 0) ended.store(0, cuda::memory_order_relaxed);
  }
  __syncwarp();
  return uniform(isLast) != 0;
}

/// One thread's wait for its signal.
class SignalWait {
 public:
  BRAID_DEVICE explicit SignalWait(const WaitSignalArguments& call)
      : call_(call), wait_(call.waits[threadIdx.x < call.count ? threadIdx.x : 0]) {
    if (threadIdx.x >= call.count) return;
    const uint32_t failed = call.rank.device->failed;
    needed_ = *wait_.consumedCount + wait_.count;
    hasEnded_ = failed != 0;
  }

  /// Polls once. `isAllHere` says whether every signal that has reached this rank is in its counter by now.
  template <class IsAllHere>
  BRAID_DEVICE bool hasEnded(IsAllHere isAllHere) {
    if (hasEnded_) return true;
    if (static_cast<int32_t>(loadAcquire(*wait_.signal) - needed_) >= 0) {
      *wait_.consumedCount = needed_;
      return hasEnded_ = true;
    }
    // The peer may have left right after its signal. So it is missed only if one more poll, made after its departure
    // was seen, finds too low a count.
    if (hasLeft_) {
      raiseFault(call_.rank, {.peer = wait_.peer, .kind = FaultKind::oneSidedPeerLeft});
      return hasEnded_ = true;
    }
    if (isLikely(!interval_.isDue())) return false;
    storeRelaxed(call_.peers.waits[wait_.peer][0], Status::oneSidedWaitWord(needed_));
    hasLeft_ = call_.peers.hasDeparted(wait_.peer) && isAllHere();
    return hasEnded_ = mustStop(call_.rank);
  }

 private:
  const WaitSignalArguments& call_;
  const WaitSignalArguments::Wait& wait_;
  uint32_t needed_ = 0;
  bool hasEnded_ = true;
  bool hasLeft_ = false;
  ControlPollInterval interval_;
};

/// The first warp calls it. Returns false once all waits have ended, and true when the ring has another entry.
BRAID_DEVICE bool awaitEntry(SignalWait& wait, const PutRing& ring, uint32_t taken) {
  const auto isAllHere = [&] { return loadAcquire(ring.accepted) == taken; };
  while (!__all_sync(kFullMask, wait.hasEnded(isAllHere))) {
    if (__any_sync(kFullMask, threadIdx.x == 0 && loadAcquire(ring.posted) != taken)) return true;
  }
  return false;
}

}  // namespace

/// After a failure it neither copies nor signals, since its source may be what a failed wait was to have brought.
BRAID_KERNEL(Put, kPutThreads) {
  DeviceState& device = *arguments.rank.device;
  const auto warps = static_cast<int>(blockDim.x / kWarp);
  const auto block = static_cast<int>(blockIdx.x % arguments.blocksEach);
  const WorkerWarps workers{block * warps + warpIndex(), static_cast<int>(arguments.blocksEach) * warps};
  const LocalCopy copy = arguments.puts[blockIdx.x / arguments.blocksEach].copy;
  const bool signals = threadIdx.x < arguments.count;
  const PutArguments::Put& put = arguments.puts[signals ? threadIdx.x : 0];
  pdlWaitForPrevious();
  pdlLaunchNext();
  const bool hasFailed = device.failed != 0;
  const uint32_t raisedBefore = signals ? *put.raisedCount : 0;
  if (isLikely(!hasFailed)) copyLocally(copy, workers);
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  if (isLastToEndPuts(device) && signals) {
    fenceForPeers();
    if (isLikely(!hasFailed)) {
      storeRelaxed(*put.signal, raisedBefore + 1);
      *put.raisedCount = raisedBefore + 1;
      addWithoutWaiting(*put.sentBytes, put.copy.bytes);
    }
    if (threadIdx.x == 0 && arguments.launchNumber != 0)
      storeRelaxed(arguments.rank.status->endedPuts, arguments.launchNumber);
  }
  __syncwarp();
  if (threadIdx.x == 0) countCompletion(arguments.rank, arguments.completion);
}

BRAID_KERNEL(WaitSignal, kWarp) {
  pdlWaitForPrevious();
  for (SignalWait wait(arguments); !wait.hasEnded([] { return true; });) {
  }
  __syncwarp();
  if (threadIdx.x == 0) countCompletion(arguments.rank, arguments.completion);
}

BRAID_KERNEL(WaitRemote, kPutThreads) {
  PutRing& ring = *arguments.ring;
  auto& copy = sharedMemory<LocalCopy>();
  const bool isFirstWarp = warpIndex() == 0;
  pdlWaitForPrevious();
  SignalWait wait(arguments);
  for (uint32_t taken = isFirstWarp ? loadRelaxed(ring.taken) : 0;; ++taken) {
    bool hasEntry = isFirstWarp && awaitEntry(wait, ring, taken) && threadIdx.x == 0;
    const PutRing::Entry& entry = ring.entries[taken % PutRing::kEntries];
    if (hasEntry) {
      copy = {ring.payloads[taken % PutRing::kEntries].data(), entry.target, entry.bytes};
      hasEntry = arguments.launchNumber <= loadRelaxed(entry.lastLaunch);
      if (!hasEntry) raiseFault(arguments.rank, {.kind = FaultKind::putOutlivedWindow});
    }
    __syncwarp();
    if (!blockBarrier().waitForAny(hasEntry)) break;
    copyLocally(copy, {warpIndex(), kWorkerWarps});
    __syncthreads();
    if (threadIdx.x == 0) {
      if (uint32_t* signal = entry.signal) storeRelease(*signal, loadRelaxed(*signal) + 1);
      storeRelease(ring.taken, taken + 1);
    }
    __syncwarp();
  }
  if (threadIdx.x == 0) countCompletion(arguments.rank, arguments.completion);
}

}  // namespace braid::gpu
