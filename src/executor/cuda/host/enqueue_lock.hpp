// Makes the threads that use one CUDA context enqueue their calls one at a time.
//
// CUDA gives a stream a hardware queue when work is first put on it, and again whenever another stream has used that
// queue since. Two threads that enqueue at the same instant can be given the same queue, although others are free, as
// CUPTI's channel numbers show with driver 580. One thread's second kernel then blocks the queue until its first has
// ended. The first waits for the other thread's kernel, which is queued behind the second, and so none ever ends.
//
// A launch can itself wait for another thread's kernel: under CUDA_LAUNCH_BLOCKING, or when CUDA's buffer of pending
// launches is full. So a thread waits for the lock only for a time, the patience, and then goes ahead without it. After
// that no thread waits at all for a longer time, the pause, during which the lock gives no protection.
#pragma once

#include <atomic>
#include <mutex>

#include "base/deadline.hpp"

namespace braid::gpu {

class EnqueueLock {
 public:
  /// The patience outlasts a holder that has lost its core, and the pause keeps vain waits to 1% of the time.
  explicit EnqueueLock(Clock::duration patience = std::chrono::milliseconds(50),
                       Clock::duration pause = std::chrono::seconds(5))
      : patience_(patience), pause_(pause) {}

  /// The caller goes ahead whether or not the result owns the mutex.
  [[nodiscard]] std::unique_lock<std::timed_mutex> acquire() {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock || Clock::now() < pauseEnd_.load(std::memory_order_relaxed)) return lock;
    // GCC 12's ThreadSanitizer does not know pthread_mutex_clocklock, which a wait by the steady clock calls.
    if (!lock.try_lock_until(std::chrono::system_clock::now() + patience_))
      pauseEnd_.store(Clock::now() + pause_, std::memory_order_relaxed);
    return lock;
  }

 private:
  const Clock::duration patience_;
  const Clock::duration pause_;
  std::timed_mutex mutex_;
  std::atomic<Clock::time_point> pauseEnd_;  ///< Relaxed, since it publishes nothing else.
};

}  // namespace braid::gpu
