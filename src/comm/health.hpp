// A communicator's first error, from whichever source: its executor, its own host, or another rank.
#pragma once

#include "bootstrap/control_ring.hpp"
#include "comm/rank_facts.hpp"

namespace braid {

/// Any thread may use it.
class Health : public ControlRing::Observer {
 public:
  explicit Health(int rank) : rank_(rank) {}

  /// From now on, errors stop this executor's waits and its faults become errors. Null detaches.
  void watch(Executor* executor);
  /// From now on, errors are told to the other ranks. Null detaches.
  void announceOn(ControlRing* ring);
  void learnRanks(std::vector<RankFacts> ranks);

  /// Null while all is well. It takes no lock then.
  const Error* error() {
    const Status* status = status_.load(std::memory_order_acquire);
    if (status != nullptr && first_.get() == nullptr && loadAcquire(status->hasFault) != 0) tick();
    return first_.get();
  }

  void throwIfFailed() {
    if (const Error* found = error()) throw Error(*found);
  }

  /// Fails the communicator on all ranks.
  void fail(const Error& error);
  /// Fails it on this rank alone; the others fail only if they come to need this one.
  void stop(const Error& error);

  /// Ends a wait on any error.
  [[nodiscard]] const FirstError& failure() const { return first_; }
  /// Also ends it when any rank leaves; for the part of init that no rank can finish without all the others.
  [[nodiscard]] const FirstError& failureOrDeparture() const { return firstOrDeparture_; }

  void peerFailed(const Error& error) override { stop(error); }
  void peerLeft(int rank, bool saidGoodbye) override;
  void tick() override;

 private:
  bool record(const Error& error);
  void announce(const Error& error);
  void publish();
  [[nodiscard]] Error explain(const Status& status) const;
  [[nodiscard]] std::string describe(int rank) const;
  [[nodiscard]] std::string describeDeparture(int rank) const;

  const int rank_;
  FirstError first_;
  FirstError firstOrDeparture_;
  std::atomic<const Status*> status_{nullptr};

  std::mutex mutex_;
  Executor* executor_ = nullptr;
  std::vector<RankFacts> ranks_;
  std::bitset<kMaxRanks> departed_;
  std::bitset<kMaxRanks> saidGoodbye_;

  std::mutex ringMutex_;  ///< Apart from `mutex_`, so that a slow send never delays an abort.
  ControlRing* ring_ = nullptr;
};

}  // namespace braid
