// The barrier that NCCL_DEBUG=SYNC puts before each collective, to name the rank that comes late. The ranks all-gather
// their arrival times over the control ring, and the last to arrive logs how late it was.
#pragma once

#include <utility>

#include "base/log.hpp"
#include "comm/health/health.hpp"

namespace braid {

/// The barrier has two halves, because a thread that drives several ranks must arrive for all before it waits for any.
struct SyncBarrier {
  ControlRing& ring;
  Health& health;
  const StreamControl* streams;  ///< Null on a CPU.
  int rank;
  /// The caller sets this if its call is refused after wait(). The peers pass one barrier for each call that runs, so
  /// the one that was passed serves this rank's next call.
  bool isAlreadyPassed = false;

  /// Returns whether wait() must follow. A call that is being captured into a graph has no barrier.
  [[nodiscard]] bool arrive(cudaStream_t stream) const {
    if (streams != nullptr && streams->isCapturing(stream)) return false;
    const Seconds arrival = std::chrono::system_clock::now().time_since_epoch();
    if (!isAlreadyPassed) ring.startGather(bytesOf(arrival));
    return true;
  }

  void wait(const Signature& call) {
    if (std::exchange(isAlreadyPassed, false)) return;
    const Health::InMeeting meeting(health, Meeting::sync);
    try {
      // The wait has no deadline of its own. As for the call itself, the watchdog enforces BRAID_TIMEOUT.
      const auto arrivals = ring.finishGatherOf<Seconds>(Deadline(Seconds::max(), &health.failure()));
      const auto [first, last] = std::ranges::minmax_element(arrivals);
      if (last - arrivals.begin() != rank) return;
      log::write(log::Level::info, text("rank {} came last to {}, {:.3f} ms after rank {}", rank, call.toString(),
                                        (*last - *first).count() * 1000, first - arrivals.begin()));
    } catch (const std::exception&) {
      health.conclude(currentError());
      health.throwIfFailed();
    }
  }
};

}  // namespace braid
