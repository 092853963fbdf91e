// A CPU communicator's asynchronous calls, which run in order as a stream's would.
//
// Small all-reduces that queue up are fused. How many have queued up differs between ranks, so the first, the leader,
// runs alone and is checked as any call is. The ranks then agree on the least number that all have behind it, and run
// those as one group. Whether a call leads depends only on the calls and on earlier agreements, never on timing.
#pragma once

#include <deque>

#include "comm/async/async_queue.hpp"

namespace braid {

class CallQueue final : public AsyncQueue {
 public:
  explicit CallQueue(Communicator& communicator);

  /// The calls run as one group. With `awaited`, the caller goes on to wait() without a deadline.
  std::shared_ptr<Request> submit(std::vector<Call> calls, bool awaited);

  void flush() override;
  void close() override;

 private:
  struct Entry {
    std::vector<Call> calls;
    std::shared_ptr<Request> request;
    Clock::time_point submitted;
  };

  Clock::duration takeTurn(Lock& lock) override;
  [[nodiscard]] bool hasBriefTurns() const override { return false; }
  [[nodiscard]] bool hasWork() const override { return !entries_.empty(); }

  [[nodiscard]] bool isSmall(const Entry& entry) const;
  [[nodiscard]] bool isWorthDelaying() const;
  [[nodiscard]] uint32_t countFollowers() const;
  bool peerIsWaiting();
  void lead(Lock& lock);
  std::optional<Error> run(std::span<const Call> calls, Lock& lock);
  void end(size_t count, const std::optional<Error>& error);

  const uint64_t batchBytes_;  ///< 0 where nothing is fused.
  const std::chrono::microseconds delay_;

  std::deque<Entry> entries_;  ///< An entry stays until it has ended.
  uint64_t smallBytes_ = 0;
  size_t otherEntries_ = 0;

  /// An agreement costs a round, so after one that gained nothing, some small all-reduces run without.
  uint32_t restLength_ = 0;
  uint32_t restLeft_ = 0;
};

}  // namespace braid
