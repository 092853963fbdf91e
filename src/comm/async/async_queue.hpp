// The base of a CPU communicator's asynchronous work: requests, the progress thread, and the rule for who makes
// progress. A communicator has at most one queue, either a CallQueue or TaggedMessages.
//
// One thread at a time makes progress. That is the queue's own progress thread, unless a caller is waiting for a
// request and can do the work itself: waking the progress thread would cost more than a small call does.
#pragma once

#include <condition_variable>
#include <thread>

#include "comm/communicator.hpp"

namespace braid {

/// The outcome of an asynchronous call. end() releases the result, and hasEnded() acquires it.
class Request {
 public:
  [[nodiscard]] bool hasEnded() const { return ended_.load(std::memory_order_acquire); }

  /// peer() and throwIfFailed() may be called only once hasEnded().
  [[nodiscard]] int peer() const { return peer_; }
  void throwIfFailed() const {
    if (error_) throw Error(*error_);
  }

  void end(std::optional<Error> error, int peer = -1) {
    error_ = std::move(error);
    peer_ = peer;
    ended_.store(true, std::memory_order_release);
  }

 private:
  std::optional<Error> error_;
  int peer_ = -1;
  std::atomic<bool> ended_{false};
};

/// Any thread may call the public functions, but not while it holds the communicator, which progress needs.
class AsyncQueue {
 public:
  using WaitLimit = std::optional<Clock::time_point>;

  virtual ~AsyncQueue() = default;

  /// Returns once a blocking call may run, or throws if this kind of queue allows none. A split or a grow passes
  /// `isSetup`, and then does not wait for the calls of its own group, nor for those made after it began.
  virtual void flush(bool isSetup) = 0;
  /// Ends the work and the progress thread. On a communicator that has failed it waits for no peer. It does not throw.
  virtual void close() = 0;
  /// Waits for the request, without limit if `deadline` is empty. Returns whether the request has ended.
  bool wait(const Request& request, WaitLimit deadline);

 protected:
  using Lock = std::unique_lock<std::mutex>;

  /// The caller must hold the communicator through Communicator::use().
  explicit AsyncQueue(Communicator& communicator);

  /// Does one piece of work. It is called and returns with `lock` held, and must release it while it works. Returns how
  /// long the progress thread may sleep before the next piece, unless it is woken.
  virtual Clock::duration makeProgress(Lock& lock) = 0;
  /// Whether makeProgress() always returns soon, whatever the peers do. If not, a waiter with a deadline must leave the
  /// work to the progress thread.
  [[nodiscard]] virtual bool progressIsBrief() const = 0;
  /// The caller must hold `mutex_`, as for the next four functions.
  [[nodiscard]] virtual bool hasWork() const = 0;

  [[nodiscard]] bool hasWaiters() const { return waiters_ > 0; }
  void requireOpen() const;
  /// Wakes the progress thread, and starts it on first use. Returns false if it cannot start. That fails the
  /// communicator, since the other ranks would otherwise wait for this one's calls without learning why.
  bool wakeThread();
  void announceEnds() { ended_.notify_all(); }

  /// Refuses further work, and returns once no thread is making progress.
  void stop();

  Communicator& communicator_;
  Executor& executor_;
  P2pEngine& p2pEngine_;
  std::mutex mutex_;

 private:
  void serve();
  Clock::duration progressOnce(Lock& lock);

  std::condition_variable woken_;
  std::condition_variable ended_;
  std::thread thread_;
  int waiters_ = 0;
  bool isProgressing_ = false;
  bool stopped_ = false;
};

}  // namespace braid
