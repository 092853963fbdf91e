// A communicator's first error, from whichever source: its executor, its own host, or another rank.
#pragma once

#include <list>

#include "bootstrap/control_ring.hpp"
#include "comm/init/rank_facts.hpp"
#include "protocol/report.hpp"

namespace braid {

using RankMask = std::bitset<kMaxRanks>;

/// Any thread may use it.
class Health {
 public:
  /// Ties a communicator that is being made to its parent. While this lives, the child stops if the parent is ended, or
  /// if one of the parent's `ranks` is gone.
  class Dependence {
   public:
    Dependence(Health& parent, Health& child, const RankMask& ranks);
    Dependence(const Dependence&) = delete;
    Dependence& operator=(const Dependence&) = delete;
    ~Dependence();

    /// From now on the child watches its ranks for itself.
    void forgetRanks();

   private:
    friend Health;
    Health& parent_;
    Health& child_;
    RankMask ranks_;
  };

  explicit Health(int rank) : rank_(rank) {}

  /// From now on, errors stop this executor's waits. Null detaches.
  void watch(Executor* executor);
  /// From now on, errors are told to the other ranks. Null detaches.
  void announceOn(ControlRing* ring);
  void learnRanks(std::span<const RankFacts> ranks);

  /// It takes no lock.
  [[nodiscard]] bool isWell() const {
    if (first_.get() != nullptr) return false;
    const Status* status = status_.load(std::memory_order_acquire);
    return status == nullptr || loadAcquire(status->hasFault) == 0;
  }
  /// Null while all is well. After the executor's fault, it waits briefly for the ranks to agree on the cause.
  const Error* error() { return isWell() ? nullptr : awaitVerdict(); }
  void throwIfFailed() {
    if (const Error* found = error()) throw Error(*found);
  }
  /// Waits a moment for word that a rank has failed or departed, and throws that.
  void throwCauseIfOneComes();

  /// Fails the communicator on all ranks, as this rank's fault.
  void fail(const Error& error);
  /// Fails it on all ranks, with these very words.
  void conclude(const Error& error);
  /// Fails it on this rank alone; the others fail only if they come to need this one.
  void stop(const Error& error);
  /// Like stop(), but the communicator can still be split, shrunk and grown.
  void revoke();
  /// Like stop(), and it also ends those.
  void end(const Error& error);
  /// Tells the others that this rank makes no more calls.
  void announceAbsence();
  [[nodiscard]] bool isRevoked() const { return revoked_.load(std::memory_order_acquire); }

  /// Ends a wait on any error.
  [[nodiscard]] const FirstError& failure() const { return first_; }
  /// Also ends it when any rank leaves; for work that no rank can finish without all the others.
  [[nodiscard]] const FirstError& failureOrDeparture() const { return firstOrDeparture_; }
  /// Ends it only on end().
  [[nodiscard]] const FirstError& ending() const { return ending_; }

  void noteDeparture(int rank, DepartureKind how);
  /// Lets waits for the rank end, now that all it sent is visible.
  void releaseWaitsFor(int rank);
  void alertDependents();
  [[nodiscard]] DepartureKind absenceOf(int rank) const;
  /// Names one of these ranks that is gone, by choice one that did not leave, and in no later way than `most`.
  [[nodiscard]] std::optional<Error> lossAmong(const RankMask& ranks, DepartureKind most = DepartureKind::left) const;

  /// As in "rank 2 (host a, process 77)".
  [[nodiscard]] std::string describe(int rank) const;
  [[nodiscard]] std::string describeDeparture(int rank, DepartureKind how) const;
  /// What this rank knows of one without asking it.
  [[nodiscard]] RankReport knownOf(int rank) const;

 private:
  struct Member {
    std::string host;
    int32_t process = 0;
  };

  const Error* awaitVerdict();
  bool record(const Error& error);
  void announce(const Error& error);

  const int rank_;
  FirstError first_;
  FirstError firstOrDeparture_;
  FirstError ending_;
  std::atomic<bool> revoked_{false};
  std::atomic<const Status*> status_{nullptr};

  mutable std::mutex mutex_;
  std::condition_variable failed_;
  Executor* executor_ = nullptr;
  std::vector<Member> members_;
  std::map<int, DepartureKind> absences_;

  std::mutex dependentsMutex_;
  std::list<const Dependence*> dependents_;

  std::mutex ringMutex_;  ///< Apart from `mutex_`, which the ring may ask for under its own lock.
  ControlRing* ring_ = nullptr;
};

}  // namespace braid
