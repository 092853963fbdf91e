// The first error of a communicator, or of another activity that several threads share. Later errors are mostly
// consequences of the first, so they are dropped.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "base/error.hpp"

namespace braid {

/// Keeps the first error that it is given. Any thread may use it, and reading takes no lock.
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

  /// Returns null until an error is set. The error never changes afterwards.
  [[nodiscard]] const Error* get() const {
    return isSet_.load(std::memory_order_acquire) && error_ ? &*error_ : nullptr;
  }

  void throwIfSet() const {
    if (const Error* error = get()) throw Error(*error);
  }

 private:
  std::mutex mutex_;
  std::optional<Error> error_;
  /// Stored with release and loaded with acquire, which publishes `error_` to readers that take no lock.
  std::atomic<bool> isSet_{false};
};

}  // namespace braid
