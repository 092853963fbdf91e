#include "comm/health/health.hpp"

#include "base/log.hpp"

namespace braid {
namespace {

/// Longer than collecting the ranks' reports takes, even after another rank began a collection and gave up.
constexpr Seconds kTimeForDiagnosis{4.5};
constexpr Seconds kTimeForCause{1.2};

std::string_view wordsFor(DepartureKind how) {
  if (how == DepartureKind::revoked) return "revoked the communicator";
  if (how == DepartureKind::silent) return "fell silent, with its host or network, for BRAID_PEER_TIMEOUT";
  return how == DepartureKind::left ? "left the communicator" : "died or exited";
}

}  // namespace

Health::Subscription::Subscription(Health& health, std::function<void()> onChange)
    : health_(health), onChange_(std::move(onChange)) {
  const std::scoped_lock lock(health_.subscribersMutex_);
  health_.subscribers_.push_back(this);
}

Health::Subscription::~Subscription() {
  const std::scoped_lock lock(health_.subscribersMutex_);
  health_.subscribers_.remove(this);
}

void Health::watch(Executor* executor) {
  const std::scoped_lock lock(mutex_);
  executor_ = executor;
  status_.store(executor != nullptr ? &executor->status() : nullptr, std::memory_order_release);
  if (executor != nullptr && first_.get() != nullptr) storeRelease(executor->status().abort, 1U);
}

void Health::announceOn(ControlRing* ring) {
  const std::scoped_lock lock(ringMutex_);
  ring_ = ring;
}

void Health::learnRanks(std::span<const RankFacts> ranks) {
  const std::scoped_lock lock(mutex_);
  processes_.reserve(ranks.size());
  for (const RankFacts& rank : ranks) processes_.emplace_back(rank.host.view(), rank.process);
}

/// Waits for the watchdog to explain the executor's fault, and falls back on a plainer text if it takes too long.
const Error* Health::awaitDiagnosis() {
  hasShownError_.store(true, std::memory_order_relaxed);
  if (const Error* known = first_.get()) return known;
  if (const std::scoped_lock lock(ringMutex_); ring_ != nullptr) ring_->wake();
  std::unique_lock lock(mutex_);
  if (!failed_.wait_for(lock, kTimeForDiagnosis, [&] { return first_.get() != nullptr; })) {
    const Fault fault = executor_->status().fault;
    lock.unlock();
    const bool differs = fault.kind == FaultKind::mismatch;
    conclude({differs ? ncclInvalidUsage : ncclRemoteError,
              text("{} {} while rank {} needed it", describe(fault.peer),
                   differs ? "sent data for a call that differs" : "was gone", rank_)});
  }
  return first_.get();
}

void Health::throwCauseIfOneComes() {
  std::unique_lock lock(mutex_);
  failed_.wait_for(lock, kTimeForCause, [&] { return firstOrDeparture_.get() != nullptr; });
  firstOrDeparture_.throwIfSet();
}

// fail() and conclude() tell the other ranks first: once the error shows here, the program may close the communicator.

void Health::fail(const Error& error) {
  // A departure is passed on as it is, since this rank only happened to notice it first.
  const Error* departure = firstOrDeparture_.get();
  const bool isDeparture = departure != nullptr && std::string_view(departure->what()) == error.what();
  if (first_.get() == nullptr)
    announce(isDeparture ? error : Error(ncclRemoteError, text("rank {} failed: {}", rank_, error.what())));
  failLocally(error);
}

void Health::conclude(const Error& error) {
  if (first_.get() != nullptr) return;
  log::warn("{}", error.what());
  announce(error);
  failLocally(error);
}

void Health::concludeSuspendMismatch(uint64_t call, int caller, int suspender) {
  conclude({ncclInvalidUsage, text("call {} differs: rank {} made a collective; rank {} called ncclCommSuspend", call,
                                   caller, suspender)});
}

void Health::revoke() {
  revoked_.store(true, std::memory_order_release);
  failLocally({ncclInvalidUsage, "the communicator was revoked"});
  announceAbsence();
  alertSubscribers();
}

void Health::announceAbsence() {
  if (const std::scoped_lock lock(ringMutex_); ring_ != nullptr) ring_->announceRevoked();
}

void Health::end(const Error& error) {
  ending_.set(error);
  failLocally(error);
  alertSubscribers();
}

void Health::failLocally(const Error& error) {
  const std::scoped_lock lock(mutex_);
  firstOrDeparture_.set(error);
  if (!first_.set(error)) return;
  failed_.notify_all();
  if (executor_ != nullptr) {
    storeRelease(executor_->status().abort, 1U);
    executor_->wake();
    executor_->refusePuts();
  }
}

void Health::announce(const Error& error) {
  if (const std::scoped_lock lock(ringMutex_); ring_ != nullptr) ring_->announceFailure(error);
}

void Health::noteDeparture(int rank, DepartureKind how) {
  firstOrDeparture_.set({ncclRemoteError, describeDeparture(rank, how) + " during set-up"});
  const std::scoped_lock lock(mutex_);
  if (!isGone(std::exchange(absences_[rank], how)) && isGone(how)) gone_.push_back(rank);
  failed_.notify_all();
}

void Health::releaseWaitsFor(int rank) {
  const std::scoped_lock lock(mutex_);
  executor_->peerStatus().noteDeparture(rank);
  executor_->wake();
}

void Health::alertSubscribers() {
  const std::scoped_lock lock(subscribersMutex_);
  for (const Subscription* each : subscribers_) each->onChange_();
}

std::optional<int> Health::lossAmong(const RankSet& ranks, DepartureKind most) const {
  std::optional<int> lost;
  const std::scoped_lock lock(mutex_);
  for (const int rank : gone_) {
    const DepartureKind how = absences_.at(rank);
    if (ranks.contains(rank) && how <= most && (!lost || how < absences_.at(*lost))) lost = rank;
  }
  return lost;
}

DepartureKind Health::absenceOf(int rank) const {
  const std::scoped_lock lock(mutex_);
  const auto found = absences_.find(rank);
  return found != absences_.end() ? found->second : DepartureKind::none;
}

std::string Health::describe(int rank) const {
  const RankReport known = knownOf(rank);
  return known.head.process != 0 ? known.name() : text("rank {}", rank);
}

std::string Health::describeDeparture(int rank, DepartureKind how) const {
  return text("{} {}", describe(rank), wordsFor(how));
}

RankReport Health::knownOf(int rank) const {
  RankReport report{.head = {.rank = rank}};
  if (const DepartureKind how = absenceOf(rank); isGone(how)) {
    report.head.state = RankReport::State::gone;
    report.cause = wordsFor(how);
  }
  const std::scoped_lock lock(mutex_);
  if (rank < std::ssize(processes_)) std::tie(report.host, report.head.process) = processes_[rank];
  return report;
}

}  // namespace braid
