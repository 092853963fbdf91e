// A communicator's first error, from whichever source: its executor, its own host, or another rank. Setting the error
// stops the executor's waits through the abort word of the status page, and ends the host's waits, whose deadlines
// watch it. Health also records which ranks have departed, which is no error until one of them is needed.
#pragma once

#include <list>

#include "bootstrap/control_ring.hpp"
#include "comm/init/rank_facts.hpp"
#include "comm/init/rank_set.hpp"
#include "protocol/report.hpp"

namespace braid {

/// Any thread may use it.
class Health {
 public:
  /// While this object lives, `onChange` is called soon after any error, revoke or departure, and may be called at
  /// other times too. It runs on any thread. A split, shrink or grow watches its parent in this way.
  class Subscription {
   public:
    Subscription(Health& health, std::function<void()> onChange);
    Subscription(const Subscription&) = delete;
    Subscription& operator=(const Subscription&) = delete;
    ~Subscription();

   private:
    friend Health;
    Health& health_;
    std::function<void()> onChange_;
  };

  /// While this object lives, reports name `meeting` as the call in which the rank waits for the others.
  class InMeeting {
   public:
    InMeeting(Health& health, Meeting meeting) : health_(health) {
      health_.meeting_.store(meeting, std::memory_order_release);
    }
    InMeeting(const InMeeting&) = delete;
    InMeeting& operator=(const InMeeting&) = delete;
    ~InMeeting() { health_.meeting_.store(Meeting::unknown, std::memory_order_release); }

   private:
    Health& health_;
  };

  explicit Health(int rank) : rank_(rank) {}

  /// From now on, errors stop this executor's waits. Null detaches.
  void watch(Executor* executor);
  /// From now on, errors are told to the other ranks. Null detaches.
  void announceOn(ControlRing* ring);
  void learnRanks(std::span<const RankFacts> ranks);

  /// Whether there is neither an error nor a fault of the executor. Every call asks, so it takes no lock, and the
  /// caller must keep the executor from being freed, as by holding the communicator.
  [[nodiscard]] bool isHealthy() const {
    if (first_.get() != nullptr) return false;
    const Status* status = status_.load(std::memory_order_acquire);
    return status == nullptr || loadAcquire(status->hasFault) == 0;
  }
  /// Null while the communicator is healthy. After a fault of the executor, it waits briefly for the watchdog to find
  /// the cause with the other ranks.
  const Error* error() { return isHealthyUnderLock() ? nullptr : awaitDiagnosis(); }
  /// As isHealthy(), for a thread that may run beside an abort.
  [[nodiscard]] bool isHealthyUnderLock() const {
    const std::scoped_lock lock(mutex_);
    return isHealthy();
  }
  void throwIfFailed() {
    if (const Error* found = error()) throw Error(*found);
  }
  /// Whether error() has returned an error, so that the program knows of it.
  [[nodiscard]] bool hasShownError() const { return hasShownError_.load(std::memory_order_relaxed); }
  /// Waits a moment for a message that a rank has failed or departed, and throws that error if one comes.
  void throwCauseIfOneComes();

  /// Fails the communicator on all ranks. The others get ncclRemoteError, with "rank N failed" before the cause.
  void fail(const Error& error);
  /// Fails the communicator on all ranks, which all get this same code and text.
  void conclude(const Error& error);
  /// Fails the communicator on this rank alone. The others fail only if they come to need this one.
  void failLocally(const Error& error);
  /// Like failLocally(), but the communicator can still be split, shrunk and grown.
  void revoke();
  /// Like failLocally(), for an abort or a destroy. It also ends any split, shrink or grow of this communicator.
  void end(const Error& error);
  /// Gives the other ranks this error, unless they have been given one already. It changes nothing on this rank.
  void announce(const Error& error);
  /// Tells the others that this rank makes no more calls.
  void announceAbsence();
  [[nodiscard]] bool isRevoked() const { return revoked_.load(std::memory_order_acquire); }
  [[nodiscard]] Meeting meeting() const { return meeting_.load(std::memory_order_acquire); }
  /// Concludes that `caller` has made collective number `call`, where `suspender` has called ncclCommSuspend.
  void concludeSuspendMismatch(uint64_t call, int caller, int suspender);

  /// The first error. This and the next two are what a Deadline can be cancelled by.
  [[nodiscard]] const FirstError& failure() const { return first_; }
  /// The first error or departure, for work that no rank can finish without all the others.
  [[nodiscard]] const FirstError& failureOrDeparture() const { return firstOrDeparture_; }
  /// The error that end() has set, for work that goes on after a failure.
  [[nodiscard]] const FirstError& ending() const { return ending_; }

  void noteDeparture(int rank, DepartureKind how);
  /// Tells the executor that the rank has departed and that all it sent is visible, so that waits for it end in a
  /// fault.
  void releaseWaitsFor(int rank);
  void alertSubscribers();
  [[nodiscard]] DepartureKind absenceOf(int rank) const;
  /// The rank among `ranks` to blame for being gone. Only kinds of departure up to `most` count, in the order of their
  /// enum. A death is preferred to an orderly leaving, and an earlier departure to a later, which may follow from it.
  [[nodiscard]] std::optional<int> lossAmong(const RankSet& ranks, DepartureKind most = DepartureKind::left) const;

  /// As in "rank 2 (host a, process 77)".
  [[nodiscard]] std::string describe(int rank) const;
  [[nodiscard]] std::string describeDeparture(int rank, DepartureKind how) const;
  /// What this rank knows of another without asking it.
  [[nodiscard]] RankReport knownOf(int rank) const;

 private:
  const Error* awaitDiagnosis();

  const int rank_;
  FirstError first_;
  FirstError firstOrDeparture_;
  FirstError ending_;
  std::atomic<bool> revoked_{false};            ///< Stored with release before the error is set.
  std::atomic<bool> hasShownError_{false};      ///< Relaxed: it publishes nothing.
  std::atomic<const Status*> status_{nullptr};  ///< Stored with release, and loaded with acquire.
  /// Stored with release, so that whoever sees a suspend also sees the log of the calls before it.
  std::atomic<Meeting> meeting_{Meeting::unknown};

  mutable std::mutex mutex_;
  std::condition_variable failed_;
  Executor* executor_ = nullptr;
  std::vector<std::pair<std::string, int32_t>> processes_;  ///< Each rank's host name and process id.
  std::map<int, DepartureKind> absences_;
  std::vector<int> gone_;  ///< In the order in which this rank learned of them.

  std::mutex subscribersMutex_;
  std::list<const Subscription*> subscribers_;

  std::mutex ringMutex_;  ///< Separate from `mutex_`, which the ring may take while it holds its own lock.
  ControlRing* ring_ = nullptr;
};

}  // namespace braid
