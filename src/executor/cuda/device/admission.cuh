// A block's side of admission, which admission.hpp explains. It lies in front of a kernel's own work, where it overlaps
// the kernel before. All its atomics are relaxed, since they hand over no data.
#pragma once

#include "executor/cuda/device/call.cuh"

namespace braid::gpu {

/// What a launch adds to a channel's count of arrivals for each call that uses the channel. A call that offers zero
/// copy has two kernels, the attempt and the planned one to fall back on. Each needs multiprocessors, and counts half.
constexpr uint32_t kWholeArrival = 2;
constexpr uint32_t kHalfArrival = 1;

BRAID_DEVICE uint32_t arrivalOf(ZeroCopyMode mode) {
  return mode == ZeroCopyMode::hasOffered ? kHalfArrival : kWholeArrival;
}

BRAID_DEVICE uint32_t& arrivalsOf(const Admission& admission, uint32_t channel, int rank) {
  return admission.arrivals[channel * kMaxDirectGpuRanks + rank].blockArrivals;
}

/// Every thread of a block calls it first, in an exempt launch too. It may precede pdlWaitForPrevious(): a block that
/// waits there has its multiprocessor, and the kernel before it needs no further one.
BRAID_DEVICE void arrive(const Admission& admission, int rank, uint32_t arrivals) {
  addIf(threadIdx.x == 0 && admission.ranks > 0, arrivalsOf(admission, blockIdx.x, rank), arrivals);
}

/// A rank's block in a launch. The whole warp calls its functions.
struct Applicant {
  /// A launch whose blocks each run several calls names the first.
  struct FirstCall {
    int channel = -1;
    uint32_t laterArrivals = 0;  ///< What the launch's other calls count on that channel.
  };

  int rank;
  int ranks;
  ZeroCopyMode zeroCopy = ZeroCopyMode::none;
  uint32_t pendingArrivals = 0;  ///< What a later launch will count for this call.
  FirstCall firstCall;

  [[nodiscard]] BRAID_DEVICE bool hasSeveralCalls() const { return firstCall.channel >= 0; }

  /// Whether the peers' blocks of this channel have started, for all of this block's calls.
  [[nodiscard]] BRAID_DEVICE bool peersHaveArrived(const Admission& admission) const {
    return admission.ranks > 0 && allReach(admission, blockIdx.x, pendingArrivals);
  }

  /// Whether the peers have started the first of several calls. It is assumed of peers that cannot be seen.
  [[nodiscard]] BRAID_DEVICE bool peersHaveBegun(const Admission& admission) const {
    return allReach(admission, firstCall.channel, -firstCall.laterArrivals);
  }

 private:
  /// Thread r looks at rank r. The counts may wrap around.
  [[nodiscard]] BRAID_DEVICE bool allReach(const Admission& admission, uint32_t channel, uint32_t beyondOwn) const {
    __syncwarp();  // One thread counted this block's arrival, and another reads it.
    const bool looks = threadInWarp() < admission.ranks;
    const uint32_t seen =
        looks ? OnDevice<uint32_t>(arrivalsOf(admission, channel, threadInWarp())).load(cuda::memory_order_relaxed) : 0;
    const uint32_t needed = __shfl_sync(kFullMask, seen, rank) + beyondOwn;
    return __all_sync(kFullMask, !looks || static_cast<int32_t>(seen - needed) >= 0);
  }
};

enum class Outcome : uint8_t { waits, commits, isRunner, handsOver };

/// One thread's view of a block that waits.
class Waiter {
 public:
  BRAID_DEVICE Waiter(const Admission& admission, const RankState& rank, bool hasSeveralCalls)
      : admission_(admission), rank_(rank), hasSeveralCalls_(hasSeveralCalls) {}

  BRAID_DEVICE void begin() const {
    addWithoutWaiting(*admission_.count, -kCommit);
    waiting().fetch_or(bit(), cuda::memory_order_relaxed);
  }

  /// With any outcome but `waits` the block counts as committed, as it does until it exits.
  BRAID_DEVICE Outcome poll(bool peersHaveArrived, bool peersHaveBegun) {
    if (peersHaveArrived) return end(Outcome::commits);
    const OnDevice<uint32_t> total(*admission_.count);
    const uint32_t count = total.load(cuda::memory_order_relaxed);
    if (admission_.hasTicketsLeft(count)) {
      if (admission_.hasTicketsLeft(total.fetch_add(kCommit, cuda::memory_order_relaxed)))
        return stopWaiting(Outcome::commits);
      addWithoutWaiting(*admission_.count, -kCommit);
    }
    const bool isCrowded = admission_.isCrowded(count, intervals_);
    if (isRare(interval_.isDue())) {
      ++intervals_;
      // A runner of several calls takes all waiting channels, which is slow. So time spent waiting for a peer that is
      // merely late does not count.
      if (!hasSeveralCalls_ || isCrowded || peersHaveBegun) ++vainIntervals_;
      if (mustStop(rank_)) return end(Outcome::commits);  // The block's own waits will find that too.
    }
    if (hasSeveralCalls_) return end(joinRunner());
    return !isCrowded && !wantsRunner() ? Outcome::waits : end(turnToRunner(isCrowded));
  }

 private:
  static constexpr uint32_t kCommit = Admission::kCommitted - Admission::kUncommitted;

  static BRAID_DEVICE uint64_t bit() { return uint64_t{1} << blockIdx.x; }
  [[nodiscard]] BRAID_DEVICE OnDevice<uint64_t> waiting() const {
    return OnDevice<uint64_t>(rank_.device->handover.waiting);
  }
  [[nodiscard]] BRAID_DEVICE OnDevice<uint64_t> runnersChannels() const {
    return OnDevice<uint64_t>(rank_.device->handover.runnersChannels);
  }
  /// Most waits end within two poll intervals, as another call ends or a peer arrives.
  [[nodiscard]] BRAID_DEVICE bool wantsRunner() const { return vainIntervals_ >= 2; }

  /// Blocks go lowest first, so that the runner gets its channels in increasing order.
  [[nodiscard]] BRAID_DEVICE Outcome turnToRunner(bool isCrowded) const {
    const uint64_t lower = bit() - 1;
    if ((waiting().load(cuda::memory_order_relaxed) & lower) != 0) return Outcome::waits;
    uint64_t seen = runnersChannels().load(cuda::memory_order_relaxed);
    // A block that started a whole wait later than a higher one has been passed by the runner, and so must run
    // without a ticket.
    if (seen != 0 && (seen & lower) == 0) return Outcome::commits;
    if (seen == 0 ? !wantsRunner() : !isCrowded) return Outcome::waits;
    if (!runnersChannels().compare_exchange_strong(seen, seen | bit(), cuda::memory_order_relaxed))
      return Outcome::waits;
    return seen == 0 ? Outcome::isRunner : Outcome::handsOver;
  }

  /// With several calls the runner cannot start until it knows all its channels, so no block waits beside it.
  [[nodiscard]] BRAID_DEVICE Outcome joinRunner() const {
    if (!wantsRunner() && runnersChannels().load(cuda::memory_order_relaxed) == 0) return Outcome::waits;
    return runnersChannels().fetch_or(bit(), cuda::memory_order_relaxed) == 0 ? Outcome::isRunner : Outcome::handsOver;
  }

  BRAID_DEVICE Outcome end(Outcome outcome) const {
    if (outcome == Outcome::waits) return outcome;
    addWithoutWaiting(*admission_.count, kCommit);
    return stopWaiting(outcome);
  }

  BRAID_DEVICE Outcome stopWaiting(Outcome outcome) const {
    waiting().fetch_and(~bit(), cuda::memory_order_relaxed);
    return outcome;
  }

  const Admission& admission_;
  RankState rank_;
  bool hasSeveralCalls_;
  ControlPollInterval interval_;
  uint32_t intervals_ = 0;
  uint32_t vainIntervals_ = 0;  ///< Those that count towards a runner.
};

/// The first warp of a block that has not committed at once calls it. The first thread gets the outcome.
inline __device__ __noinline__ Outcome awaitAdmission(Admission admission, RankState rank, Applicant applicant) {
  // The kernel before may still hold tickets of its own.
  pdlWaitForPrevious();
  refuseZeroCopy(applicant.zeroCopy, *rank.device, blockIdx.x, rank.device->digests[blockIdx.x].calls + 1,
                 applicant.rank, applicant.ranks);
  Waiter waiter(admission, rank, applicant.hasSeveralCalls());
  if (threadIdx.x == 0) waiter.begin();
  Outcome outcome = Outcome::waits;
  while (__all_sync(kFullMask, outcome == Outcome::waits)) {
    const bool haveArrived = applicant.peersHaveArrived(admission);
    const bool haveBegun = applicant.hasSeveralCalls() && applicant.peersHaveBegun(admission);
    if (threadIdx.x == 0) outcome = waiter.poll(haveArrived, haveBegun);
  }
  return outcome;
}

/// All threads of a block call it, after arrive(), and returnTicket() once the block's work is done.
BRAID_DEVICE Outcome admit(const Admission& admission, const RankState& rank, const Applicant& applicant) {
  if (admission.isExempt) return Outcome::commits;
  auto& outcome = sharedMemory<Outcome>();
  if (warpIndex() == 0) {
    const uint32_t ticket = fetchAddIf(threadIdx.x == 0, *admission.count, Admission::kCommitted);
    const bool commits =
        applicant.peersHaveArrived(admission) || __all_sync(kFullMask, admission.hasTicketsLeft(ticket));
    const Outcome own = commits ? Outcome::commits : awaitAdmission(admission, rank, applicant);
    if (threadIdx.x == 0) outcome = own;
  }
  __syncthreads();
  return static_cast<Outcome>(uniform(static_cast<int>(outcome)));
}

BRAID_DEVICE void returnTicket(const Admission& admission) {
  addIf(threadIdx.x == 0 && !admission.isExempt, *admission.count, -Admission::kCommitted);
}

}  // namespace braid::gpu
