// A CPU communicator's asynchronous calls, which run in order, as a stream's would.
//
// Small all-reduces that queue up are fused. How many have queued up differs between ranks, so the first one, the
// leader, runs alone and is checked as any call is. The ranks then make an agreement: a tiny all-reduce that finds the
// least number of followers that all of them have queued. Those run as one group. Whether a call leads depends only on
// the collectives and on earlier agreements. It never depends on timing, or on the sends and receives in its group,
// which differ between ranks. So all ranks make the same agreements.
#pragma once

#include <deque>

#include "comm/async/async_queue.hpp"

namespace braid {

class CallQueue final : public AsyncQueue {
 public:
  explicit CallQueue(Communicator& communicator);

  /// Queues calls that are to run as one group. `awaited` promises that the caller goes on to wait() without a
  /// deadline, so that the progress thread need not wake. Throws, and queues nothing, if the group is not valid.
  /// `timeout` is the calls' own, or 0. `setupsFollow` says that their group has setups still to run.
  std::shared_ptr<Request> submit(std::vector<Call> calls, bool awaited, Seconds timeout, bool setupsFollow);

  void flush(bool isSetup) override;
  void close() override;

 private:
  struct Entry {
    std::vector<Call> calls;
    std::shared_ptr<Request> request;
    Clock::time_point submitted;
    uint64_t smallBytes;  ///< The size of its only collective, if that is a small all-reduce; otherwise 0.
    Seconds timeout;
    /// Whether it came during a setup, or in one group with it. A peer may end either before it begins the other.
    bool isBesideSetup;

    [[nodiscard]] bool isFusable() const { return smallBytes > 0 && calls.size() == 1; }
  };

  Clock::duration makeProgress(Lock& lock) override;
  [[nodiscard]] bool progressIsBrief() const override { return false; }
  [[nodiscard]] bool hasWork() const override { return !entries_.empty(); }

  [[nodiscard]] uint64_t smallBytesOf(std::span<const Call> calls) const;
  [[nodiscard]] bool isWorthDelaying() const;
  [[nodiscard]] uint32_t countFollowers() const;
  bool peerIsWaiting();
  /// Gives the watchdog the shortest timeout of the first `count` entries, which are about to run.
  void applyTimeoutOf(size_t count);
  void lead(Lock& lock);
  /// `agreement` runs after the group's collective, and does not wait for its sends and receives.
  std::optional<Error> run(std::span<const Call> calls, Lock& lock, const Call* agreement = nullptr);
  void execute(std::span<const Call> calls, const Call* agreement);
  void end(size_t count, const std::optional<Error>& error);

  const uint64_t batchBytes_;              ///< The most bytes in a batch; 0 if nothing is fused.
  const std::chrono::microseconds delay_;  ///< How long a leader waits for followers.

  std::deque<Entry> entries_;  ///< Oldest first. An entry stays until it has ended.
  uint64_t smallBytes_ = 0;    ///< Of all the entries.
  size_t otherEntries_ = 0;    ///< The number of entries that cannot be fused.

  /// An agreement costs an extra all-reduce. After agreements that gained nothing, the queue backs off exponentially:
  /// the next `backoffLeft_` small all-reduces run without one.
  uint32_t backoffLength_ = 0;
  uint32_t backoffLeft_ = 0;
};

}  // namespace braid
