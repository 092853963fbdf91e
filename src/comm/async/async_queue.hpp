// What the two kinds of backlog share: requests, a thread, and the rule for who does the work.
#pragma once

#include <condition_variable>
#include <thread>

#include "comm/communicator.hpp"

namespace braid {

/// The outcome of an asynchronous call.
class Request {
 public:
  [[nodiscard]] bool hasEnded() const { return ended_.load(std::memory_order_acquire); }

  /// These two need hasEnded().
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

/// Work is done in turns, one at a time. The pump's own thread takes them, unless a waiter can: waking that thread
/// would cost more than a small call does.
class AsyncQueue {
 public:
  using Until = std::optional<Clock::time_point>;

  virtual ~AsyncQueue() = default;

  /// Returns once a blocking call may run, or throws if this kind of queue allows none.
  virtual void flush() = 0;
  /// Ends the work and the progress thread. On a communicator that has failed it waits for no peer. It does not throw.
  virtual void close() = 0;
  /// Returns whether the request has ended.
  bool wait(const Request& request, Until deadline);

 protected:
  using Lock = std::unique_lock<std::mutex>;

  /// Needs Communicator::use().
  explicit AsyncQueue(Communicator& communicator);

  /// Called and returns with the lock, which it must release while it works. Returns how long the next turn can wait,
  /// unless something happens.
  virtual Clock::duration takeTurn(Lock& lock) = 0;
  /// Whether every turn returns soon, whatever the peers do.
  [[nodiscard]] virtual bool hasBriefTurns() const = 0;
  /// Needs the lock, as do the next four.
  [[nodiscard]] virtual bool hasWork() const = 0;

  [[nodiscard]] bool hasWaiters() const { return waiters_ > 0; }
  void requireOpen() const;
  /// Has the thread take a turn, and starts it if need be.
  void rouse();
  void announceEnds() { ended_.notify_all(); }

  /// Returns when the last turn has ended.
  void stop();

  Communicator& communicator_;
  Executor& executor_;
  P2pEngine& p2pEngine_;
  std::mutex mutex_;

 private:
  void serve();
  Clock::duration turn(Lock& lock);

  std::condition_variable roused_;
  std::condition_variable ended_;
  std::thread thread_;
  int waiters_ = 0;
  bool inTurn_ = false;
  bool stopped_ = false;
};

}  // namespace braid
