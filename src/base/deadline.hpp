// The clock, and the deadline that bounds every wait on the host.
#pragma once

#include <algorithm>
#include <chrono>

#include "base/first_error.hpp"

namespace braid {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// Ends a wait on the host once `limit` has passed, or as soon as `cancel` holds an error. The waiting thread must call
/// check() regularly, since nothing interrupts it.
class Deadline {
 public:
  /// How long a wait may sleep between two calls of check().
  static constexpr std::chrono::milliseconds kCheckInterval{20};
  /// The same for a set-up wait in which all of a job's ranks take part. A large job's waits are long, and where its
  /// ranks share cores, the checks of those that wait would take much of the time that the others need.
  static constexpr std::chrono::milliseconds checkIntervalAmong(int ranks) {
    return kCheckInterval * std::clamp(ranks / 100, 1, 10);
  }

  explicit Deadline(Seconds limit, const FirstError* cancel = nullptr)
      : limit_(limit), start_(Clock::now()), cancel_(cancel) {}

  [[nodiscard]] bool expired() const { return Clock::now() - start_ > limit_; }

  /// Throws if the wait must end. `awaited` completes "waiting for ...".
  void check(std::string_view awaited) const {
    if (cancel_ != nullptr) cancel_->throwIfSet();
    if (expired()) fail(ncclSystemError, "gave up after {:g} s waiting for {}", limit_.count(), awaited);
  }

 private:
  Seconds limit_;
  Clock::time_point start_;
  const FirstError* cancel_;
};

}  // namespace braid
