// The first error of a communicator, and waits that end on it.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>

#include "base/error.hpp"

namespace braid {

/// Keeps the first error it is given. Any thread may use it.
class FirstError {
 public:
  /// Returns whether this error was the first.
  bool set(const Error& error) {
    const std::scoped_lock lock(mutex_);
    if (error_) return false;
    error_ = error;
    isSet_.store(true, std::memory_order_release);
    return true;
  }

  /// Null until an error is set; it never changes afterwards.
  [[nodiscard]] const Error* get() const {
    return isSet_.load(std::memory_order_acquire) && error_ ? &*error_ : nullptr;
  }

  void throwIfSet() const {
    if (const Error* error = get()) throw Error(*error);
  }

 private:
  std::mutex mutex_;
  std::optional<Error> error_;
  std::atomic<bool> isSet_{false};
};

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// Bounds a wait on the host: it ends at a deadline, or as soon as `cancel` holds an error.
class Deadline {
 public:
  /// How long a wait may sleep between two calls of check().
  static constexpr std::chrono::milliseconds kNap{20};

  explicit Deadline(Seconds limit, const FirstError* cancel = nullptr)
      : limit_(limit), start_(Clock::now()), cancel_(cancel) {}

  [[nodiscard]] bool expired() const { return Clock::now() - start_ > limit_; }
  [[nodiscard]] Seconds limit() const { return limit_; }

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
