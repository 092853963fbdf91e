#include "comm/async/call_queue.hpp"

#include <map>

#include "base/log.hpp"

namespace braid {
namespace {

/// With the longest backoff, a job that never queues calls up makes one agreement for about this many all-reduces.
constexpr uint32_t kLongestBackoff = 16;
/// A rank counts its followers anew for each agreement, also if its peers have hardly any. This bounds that work.
constexpr uint32_t kMostFollowers = 1024;
/// How often a leader that waits for followers checks whether a peer has started the call already.
constexpr std::chrono::microseconds kPollInterval{200};

/// A set of memory ranges that do not overlap.
class DisjointRanges {
 public:
  /// Returns false, and takes nothing, if part of the range is taken.
  bool take(const std::byte* start, uint64_t bytes) {
    const auto next = ends_.lower_bound(start);
    if (next != ends_.end() && next->first < start + bytes) return false;
    if (next != ends_.begin() && std::prev(next)->second > start) return false;
    ends_.emplace_hint(next, start, start + bytes);
    return true;
  }

 private:
  std::map<const std::byte*, const std::byte*> ends_;
};

uint64_t batchBytesOf(const Communicator& communicator) {
  const Settings& settings = communicator.settings();
  return settings.fusionDisabled || communicator.ranks() == 1 ? 0 : settings.fusionBytes;
}

}  // namespace

CallQueue::CallQueue(Communicator& communicator)
    : AsyncQueue(communicator),
      batchBytes_(batchBytesOf(communicator)),
      delay_(communicator.settings().fusionMicroseconds) {}

std::shared_ptr<Request> CallQueue::submit(std::vector<Call> calls, bool awaited, Seconds timeout, bool setupsFollow) {
  // Only planning shows whether a rank's sends to itself pair up. If the group were refused when its turn came, the
  // calls behind it would already be queued, and would meet the peers' side of this one.
  const auto isToSelf = [&](const Call& call) {
    return isTransfer(call.signature.collective) && call.signature.root == communicator_.rank();
  };
  if (std::ranges::any_of(calls, isToSelf)) std::ignore = communicator_.dispatcher().planner.schedule(calls);

  awaited &= !setupsFollow;  // The caller waits only once they have ended.
  const uint64_t bytes = smallBytesOf(calls);
  Entry entry{std::move(calls),
              std::make_shared<Request>(),
              awaited ? Clock::time_point{} : Clock::now(),
              bytes,
              timeout,
              setupsFollow || communicator_.backgroundJobs().isBusy()};
  const Lock lock(mutex_);
  requireOpen();
  const bool isFusable = entry.isFusable();
  // While a leader waits for followers, the progress thread needs waking only if this call should end that wait.
  const bool needsThread = !awaited && (entries_.empty() || !isFusable || smallBytes_ + bytes >= batchBytes_);
  if (needsThread && !wakeThread()) communicator_.health().throwIfFailed();
  entries_.push_back(std::move(entry));
  smallBytes_ += bytes;
  otherEntries_ += isFusable ? 0 : 1;
  return entries_.back().request;
}

void CallQueue::flush(bool isSetup) {
  Lock lock(mutex_);
  const auto end = isSetup ? std::ranges::find(entries_, true, &Entry::isBesideSetup) : entries_.end();
  if (end == entries_.begin()) return;
  const std::shared_ptr<Request> last = std::prev(end)->request;
  lock.unlock();
  wait(*last, std::nullopt);
}

void CallQueue::close() {
  flush(/*isSetup=*/false);
  stop();
  const Lock lock(mutex_);  // Another thread's call may have raced with an abort.
  end(entries_.size(), Error(ncclInvalidUsage, "the communicator ended before the call had run"));
}

uint64_t CallQueue::smallBytesOf(std::span<const Call> calls) const {
  const auto isCollective = [](const Call& call) { return !isTransfer(call.signature.collective); };
  if (std::ranges::count_if(calls, isCollective) != 1) return 0;
  const Signature& signature = std::ranges::find_if(calls, isCollective)->signature;
  if (signature.root == Signature::kBarrier) return 0;  // Once fused, it would match any all-reduce of its size.
  if (signature.isNormed()) return 0;
  return signature.collective == Collective::allReduce && 2 * signature.bytes() <= batchBytes_ ? signature.bytes() : 0;
}

bool CallQueue::isWorthDelaying() const {
  return !hasWaiters() && otherEntries_ == 0 && smallBytes_ < batchBytes_ &&
         Clock::now() < entries_.front().submitted + delay_;
}

bool CallQueue::peerIsWaiting() {
  try {
    const auto held = communicator_.hold();
    return p2pEngine_.isAwaited();
  } catch (const Error&) {
    return true;  // Running the call will report the error.
  }
}

Clock::duration CallQueue::makeProgress(Lock& lock) {
  const Entry& first = entries_.front();
  const bool small = first.smallBytes > 0;
  if (!small || backoffLeft_ > 0) {
    backoffLeft_ -= small ? 1 : 0;
    applyTimeoutOf(1);
    end(1, run(first.calls, lock));
  } else if (isWorthDelaying() && !peerIsWaiting()) {
    return std::min<Clock::duration>(kPollInterval, first.submitted + delay_ - Clock::now());
  } else {
    lead(lock);
  }
  return {};
}

/// How many entries behind the first could run as one batch. The calls of a group run at the same time, so none may
/// touch another's memory.
uint32_t CallQueue::countFollowers() const {
  DisjointRanges ranges;
  uint64_t total = 0;
  uint32_t count = 0;
  for (auto entry = std::next(entries_.begin()); entry != entries_.end() && entry->isFusable(); ++entry, ++count) {
    const Call& call = entry->calls.front();
    const uint64_t bytes = call.signature.bytes();
    total += bytes;
    if (count == kMostFollowers || total > batchBytes_) break;
    if (call.factor == Factor::pointer || !ranges.take(call.output, bytes)) break;
    if (call.input != call.output && !ranges.take(call.input, bytes)) break;
  }
  return count;
}

void CallQueue::applyTimeoutOf(size_t count) {
  Seconds shortest{};
  for (size_t i = 0; i < count; ++i) {
    const Seconds own = entries_[i].timeout;
    if (own > Seconds::zero() && (shortest == Seconds::zero() || own < shortest)) shortest = own;
  }
  communicator_.timeout().setForCall(shortest);
}

/// Runs the leader, the agreement, and then the batch of followers.
void CallQueue::lead(Lock& lock) {
  const Entry& leader = entries_.front();
  uint32_t followers = 0;
  auto* const count = reinterpret_cast<std::byte*>(&followers);
  const Call agreement{
      {.count = 1, .root = Signature::kAgreement, .type = ncclUint32, .op = Operator::min}, count, count};
  applyTimeoutOf(1);
  // The agreement must not wait for the leader's sends and receives: a peer may begin its side of them only after it.
  std::optional<Error> error = run(leader.calls, lock, leader.isFusable() ? nullptr : &agreement);
  if (!error && leader.isFusable()) {
    followers = countFollowers();
    error = run({}, lock, &agreement);
  }
  // The leader's request ends only after the agreement. Otherwise the program could take its result and leave while the
  // other ranks still need this one to agree.
  end(1, error);
  if (error) return;

  backoffLength_ = followers > 1 ? 0 : std::clamp(2 * backoffLength_, 1U, kLongestBackoff);
  backoffLeft_ = backoffLength_ / 2 * 2;  // Rounds 1 down: one fruitless agreement is no reason to back off.
  if (followers == 0) return;
  log::info(log::kColl, "rank {} fuses {} queued all-reduces", communicator_.rank(), followers);
  std::vector<Call> batch(followers);
  for (size_t i = 0; i < followers; ++i) batch[i] = entries_[i].calls.front();
  applyTimeoutOf(followers);
  end(followers, run(batch, lock));
}

std::optional<Error> CallQueue::run(std::span<const Call> calls, Lock& lock, const Call* agreement) {
  std::optional<Error> error;
  lock.unlock();
  try {
    execute(calls, agreement);
  } catch (const std::exception&) {
    error = currentError();
    // If only this rank skipped the calls, its next ones would meet the peers' side of these.
    communicator_.health().fail(*error);
  }
  lock.lock();
  return error;
}

/// The SYNC barrier and the trace see only the user's calls, as they do for a blocking group.
void CallQueue::execute(std::span<const Call> calls, const Call* agreement) {
  const auto held = communicator_.hold();
  communicator_.lifeCycle().requireNotSuspended();  // A call may have been queued during a non-blocking suspend.
  Dispatcher& dispatcher = communicator_.dispatcher();
  Batch batch = dispatcher.batchOf(calls);
  std::vector<Task>& collectives = batch.schedule.collectives;
  if (dispatcher.barrier && !collectives.empty() && dispatcher.barrier->arrive(nullptr))
    dispatcher.barrier->wait(collectives.front().signature);
  std::optional<Tracer::Span> span;
  if (dispatcher.tracer && !calls.empty())
    span.emplace(*dispatcher.tracer, collectives, batch.schedule.transfers, nullptr);
  if (agreement != nullptr) collectives.push_back(dispatcher.batchOf({agreement, 1}).schedule.collectives.front());
  executor_.runGroup({&batch, 1});
  if (batch.gaveUp) communicator_.health().throwIfFailed();
}

void CallQueue::end(size_t count, const std::optional<Error>& error) {
  applyTimeoutOf(0);
  for (; count > 0; --count) {
    const Entry& entry = entries_.front();
    smallBytes_ -= entry.smallBytes;
    otherEntries_ -= entry.isFusable() ? 0 : 1;
    entry.request->end(error);
    entries_.pop_front();
  }
  announceEnds();
}

}  // namespace braid
