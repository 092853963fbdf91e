#include "comm/health/watchdog.hpp"

#include "base/log.hpp"
#include "comm/health/diagnosis.hpp"
#include "comm/health/local_processes.hpp"

namespace braid {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kSampleInterval{200};
constexpr milliseconds kBusyInterval{10};  ///< While reports are being collected.

// Bounds on what a summary or a report holds.
constexpr size_t kCallsInSummary = 8;
constexpr size_t kSummariesKept = 64;
constexpr size_t kCallsInMismatch = 64;
constexpr size_t kCallsInStatus = 8;
constexpr size_t kMostWaits = 64;
constexpr size_t kMostLinks = 1024;  ///< Those that have carried the most.
constexpr size_t kLongestCause = 2048;

/// How long a wait lasts before the rank publishes a summary. That goes to every rank, so large jobs wait longer.
double secondsBeforeSummary(int ranks) { return ranks <= 32 ? 0.15 : 1; }

/// How long a wait must stand still before a departed rank's open connection counts as drained. A rank that left in
/// good order closes its connections once it has sent everything, so it gets the most time.
Seconds timeToDeliver(DepartureKind how) {
  if (how == DepartureKind::silent) return Seconds(0);
  return Seconds(how == DepartureKind::left ? 10 : 0.7);
}

/// A data connection ends a little before the control message that its rank has left. A break is given this long to be
/// explained in that way.
constexpr Seconds kTimeForGoodbye{1};

template <class T>
T fixedBody(const ControlMessage& notice) {
  T value{};
  if (notice.body.size() != sizeof value) fail(ncclInternalError, "rank {} sent a malformed notice", notice.origin);
  std::ranges::copy(notice.body, writableBytesOf(value).begin());
  return value;
}

RankReport reportIn(const ControlMessage& message, int ranks) {
  std::span<const std::byte> rest = message.body;
  return RankReport::decode(rest, ranks);
}

}  // namespace

Watchdog::Watchdog(Health& health, SetupNotices& setupNotices, int rank, int ranks, const DiagnosticSettings& settings)
    : health_(health),
      setupNotices_(setupNotices),
      rank_(rank),
      ranks_(ranks),
      stallWarning_(settings.stallWarning),
      timeout_(settings.callTimeout) {}

void Watchdog::listenTo(ControlRing& ring) {
  ring_ = &ring;
  collector_ = std::make_unique<ReportCollector>(ring, health_, rank_, ranks_,
                                                 [this](const Query& query, bool now) { return report(query, now); });
}

void Watchdog::attach(Subject subject) {
  subject_ = std::move(subject);
  try {
    server_.emplace(subject_.job, rank_, ranks_);
  } catch (const Error& error) {
    log::warn("'braid status' will not find rank {}: {}", rank_, error.what());
  }
  attached_.store(true, std::memory_order_release);
  ring_->wake();
}

void Watchdog::publishLastCalls() {
  if (!isAttached()) return;
  publishSummary();
  logCredits(true);
}

void Watchdog::peerDeparted(int rank, DepartureKind how) {
  health_.noteDeparture(rank, how);
  unsettled_.try_emplace(rank, Clock::now());
  if (!vanished_ && (how == DepartureKind::died || how == DepartureKind::silent)) vanished_ = rank;
}

bool Watchdog::noticed(const ControlMessage& notice) {
  const auto topic = static_cast<Topic>(notice.topic);
  if (topic == Topic::summary) {
    if (summaries_.size() == kSummariesKept) summaries_.pop_front();
    summaries_.push_back(reportIn(notice, ranks_));
    return true;
  }
  if (topic == Topic::setup) {
    setupNotices_.receive(notice);
    return true;
  }
  const auto query = fixedBody<Query>(notice);
  if (topic != Topic::query || query.purpose > Purpose::status || query.asker != notice.origin) {
    fail(ncclInternalError, "rank {} sent a malformed notice", notice.origin);
  }
  if (query.purpose == Purpose::stall) {
    stallReportedAt_ = Clock::now();
    stallReportedIn_ = query.call;
  }
  return collector_->receiveQuery(notice.number, query);
}

void Watchdog::answered(const ControlMessage& answer) { collector_->take(answer.number, reportIn(answer, ranks_)); }

void Watchdog::watch(std::vector<pollfd>& watched) {
  if (isAttached() && server_) server_->watch(watched);
}

milliseconds Watchdog::tick() {
  // Until attach() wakes the thread there is nothing to sample, and a large job's init needs the cores.
  if (!isAttached()) return std::max(kSampleInterval, 5 * Deadline::checkIntervalAmong(ranks_));
  if (Clock::now() >= nextSample_) sample();
  health_.alertSubscribers();
  if (!hasFailed()) {
    checkSummaries();
    explainFault();
  }
  if (server_ && server_->serve()) {
    collector_->ask(Purpose::status, 0, [this](const auto& reports) {
      if (server_) server_->reply(reports);
    });
  }
  settleDepartures();
  if (collector_->advance()) return kBusyInterval;
  return std::max(std::chrono::ceil<milliseconds>(nextSample_ - Clock::now()), milliseconds(0));
}

/// This rank's answer to a query. For a mismatch in a call that it has yet to reach, it declines unless `now` is set.
std::optional<RankReport> Watchdog::report(const Query& query, bool now) {
  const CallLog log(status());
  const uint64_t last = log.last();
  const bool isMismatch = query.purpose == Purpose::mismatch;
  if (isMismatch && last < query.call && !now && health_.isHealthy()) return std::nullopt;

  RankReport own = health_.knownOf(rank_);
  own.head.lastCall = last;
  own.head.barriers = ring_->gathers().first;
  own.head.device = subject_.device;
  own.head.state = subject_.lifeCycle->isSuspended() ? RankReport::State::suspended : RankReport::State::running;
  if (const Error* error = health_.failure().get()) {
    own.head.state = health_.isRevoked() ? RankReport::State::revoked : RankReport::State::failed;
    own.cause = std::string_view(error->what()).substr(0, kLongestCause);
  }
  own.calls = log.upTo(query.call != 0 ? query.call : last, isMismatch ? kCallsInMismatch : kCallsInStatus);
  if (isMismatch && !own.calls.empty()) {
    std::ranges::copy(enqueued_.restOfGroup(own.calls.back()), std::back_inserter(own.calls));
  }
  // The asking rank may have had unexpected data from any other, so it lists its transfers with all of them.
  const bool isAsker = query.asker == rank_ && query.purpose != Purpose::status;
  own.transfers = isAsker      ? enqueued_.latestTransfers(Status::kLogSize)
                  : isMismatch ? enqueued_.latestTransfers(kCallsInMismatch, query.asker)
                               : enqueued_.latestTransfers(kCallsInStatus);
  own.waits = waits_.current();
  // The last sample may hold a wait that has ended since.
  if (query.purpose == Purpose::status && !subject_.executor->mayBeWaiting()) {
    std::erase_if(own.waits, [](const Wait& wait) { return wait.kind != Wait::Kind::barrier; });
  }
  own.waits.resize(std::min(own.waits.size(), kMostWaits));
  if (query.purpose != Purpose::status) return own;
  own.group = name();
  const std::vector<PeerTraffic> traffic = subject_.executor->traffic();
  for (size_t peer = 0; peer < traffic.size(); ++peer) {
    const auto& [bytes, waited] = traffic[peer];
    if (bytes != 0 || waited != 0) own.traffic.push_back({peer, bytes, waited});
  }
  if (own.traffic.size() > kMostLinks) {
    std::ranges::nth_element(own.traffic, own.traffic.begin() + kMostLinks, std::greater(), &LinkTraffic::bytes);
    own.traffic.resize(kMostLinks);
    std::ranges::sort(own.traffic, {}, &LinkTraffic::peer);
  }
  return own;
}

// Waits

void Watchdog::sample() {
  nextSample_ = Clock::now() + kSampleInterval;
  const auto [started, finished] = ring_->gathers();
  waits_.sample(status(), subject_.executor->peerStatus(), started > finished && !hasFailed() ? started : 0,
                health_.meeting());
  if (subject_.streams != nullptr) subject_.streams->limitStreamWaits();
  logCredits(false);
  if (subject_.tracer != nullptr) subject_.tracer->flush(Seconds(0));
  if (!health_.isHealthy()) return;
  if (const Error* failure = subject_.streams != nullptr ? subject_.streams->failure() : nullptr)
    health_.fail(*failure);
  if (subject_.proxy != nullptr) {
    checkProxy();
    checkConnections();
  }
  if (waits_.current().empty() || waits_.current().front().milliseconds == 0) return;
  const Wait& longest = waits_.current().front();
  if (longest.seconds() >= secondsBeforeSummary(ranks_)) publishSummary();
  checkAwaitedRanks();
  checkForStall(longest);
}

/// Looks for deaths that the control connections would not show.
void Watchdog::checkAwaitedRanks() {
  const int awaited = waits_.current().front().peer;
  // After one death, the neighbours that would notice the awaited rank's death may be dead too, so connect to it.
  if (vanished_ && awaited >= 0) ring_->reach(awaited);
  for (const auto& [peer, process] : subject_.processes) {
    const bool matters = awaited < 0 || std::ranges::count(waits_.current(), peer, &Wait::peer) > 0;
    if (matters && hasExited(process)) ring_->announceDeath(peer);
  }
}

void Watchdog::checkForStall(const Wait& longest) {
  if (const auto verdict = timeout_.verdictOn(longest.seconds())) {
    collector_->ask(Purpose::timeout, longest.call, [this, longest, words = *verdict](const auto& reports) {
      health_.conclude({ncclRemoteError, text("{}: {}", words, describeStall(reports, rank_, longest))});
    });
    return;
  }
  const bool isNew = Clock::now() - milliseconds(longest.milliseconds) > stallReportedAt_ &&
                     (longest.call == 0 || longest.call != stallReportedIn_);
  if (stallWarning_ == 0 || longest.seconds() < stallWarning_ || !isNew) return;
  stallReportedAt_ = Clock::now();
  stallReportedIn_ = longest.call;
  collector_->ask(Purpose::stall, longest.call, [this, longest](const auto& reports) {
    const std::string group = name().empty() ? "" : text(", {},", name());
    log::alert(text("job {:016x}{} is stalled: {}", subject_.job, group, describeStall(reports, rank_, longest)));
  });
}

/// Lets the executor's waits for a departed rank fail, but only once no more of its data can arrive over the network.
void Watchdog::settleDepartures() {
  std::erase_if(unsettled_, [&](const auto& entry) {
    const int rank = entry.first;
    if (subject_.proxy != nullptr && isGone(health_.absenceOf(rank))) subject_.proxy->stopDialling(rank);
    if (subject_.proxy != nullptr && subject_.proxy->stateOf(rank).mayDeliver) {
      const auto wait = std::ranges::find_if(
          waits_.withTagged(), [&](const Wait& each) { return each.peer == rank || each.kind == Wait::Kind::stream; });
      const Seconds limit = timeToDeliver(health_.absenceOf(rank));
      if (wait == waits_.withTagged().end() || wait->seconds() < limit.count() || Clock::now() - entry.second < limit) {
        return false;
      }
    }
    health_.releaseWaitsFor(rank);
    return true;
  });
}

void Watchdog::checkProxy() {
  const Error* failure = subject_.proxy->failure();
  if (failure == nullptr) return;
  // The proxy may have failed because a rank is gone. That is the better explanation, so give it time to arrive.
  if (!proxyFailedAt_) proxyFailedAt_ = Clock::now();
  if (Clock::now() - *proxyFailedAt_ < kTimeForGoodbye) return;
  if (!vanished_) {
    health_.fail(*failure);
    return;
  }
  health_.conclude(
      {ncclRemoteError, text("{}, and on rank {}: {}", describeDeparture(*vanished_, health_.absenceOf(*vanished_)),
                             rank_, failure->what())});
}

void Watchdog::checkConnections() {
  for (const Wait& wait : waits_.withTagged()) {
    if (wait.peer < 0 || health_.absenceOf(wait.peer) != DepartureKind::none) continue;
    const std::string breakage = subject_.proxy->stateOf(wait.peer).breakage;
    if (breakage.empty()) continue;
    const Seconds brokenFor = Clock::now() - broken_.try_emplace(wait.peer, Clock::now()).first->second;
    if (brokenFor < kTimeForGoodbye || wait.milliseconds == 0) continue;
    health_.conclude({ncclRemoteError, text("the connection to {} broke while rank {} waited {}: {}",
                                            health_.describe(wait.peer), rank_, wait.toString(), breakage)});
  }
}

/// The CREDIT subsystem's log: what has changed since the last sample, or with `totals` the sums at the end.
void Watchdog::logCredits(bool totals) {
  if (!log::enabled(log::kCredit)) return;
  const std::vector<PeerTraffic> traffic = subject_.executor->traffic();
  const std::scoped_lock lock(creditsMutex_);
  loggedTraffic_.resize(traffic.size());
  for (size_t peer = 0; peer < traffic.size(); ++peer) {
    const PeerTraffic before = totals ? PeerTraffic{} : std::exchange(loggedTraffic_[peer], traffic[peer]);
    const uint64_t bytes = traffic[peer].bytes - before.bytes;
    const uint64_t waited = traffic[peer].creditWaitNanoseconds - before.creditWaitNanoseconds;
    if (waited == 0 && (!totals || bytes == 0)) continue;
    log::info(log::kCredit, "rank {} sent {} to rank {}{} and waited {:.3f} ms for its credits", rank_,
              formatBytes(bytes), peer, totals ? " in all" : "", static_cast<double>(waited) / 1e6);
  }
  if (totals) return;
  for (const Wait& wait : waits_.current()) {
    const bool hasJustLasted = wait.milliseconds > 0 && milliseconds(wait.milliseconds) < 2 * kSampleInterval;
    if (wait.kind == Wait::Kind::credit && hasJustLasted) {
      log::info(log::kCredit, "rank {} is out of credits: it waits {}", rank_, wait.toString());
    }
  }
}

// Calls that differ

void Watchdog::publishSummary() {
  const CallLog log(status());
  const RankReport summary{.head = {.rank = rank_}, .calls = log.upTo(log.last(), kCallsInSummary)};
  if (summary.calls.empty()) return;
  CallDigest identity{.digest = summary.calls.back().number};
  for (const LoggedCall& call : summary.calls) identity = identity.then(call.signature.hash());
  Bytes body;
  summary.appendTo(body);
  ring_->publish(static_cast<uint8_t>(Topic::summary), identity.digest, body);
}

void Watchdog::checkSummaries() {
  const CallLog log(status());
  // A peer that waits in a later collective never comes to the suspend's all-gather, which would show the mismatch.
  const uint64_t lastAllowed = health_.meeting() == Meeting::suspend ? log.last() : UINT64_MAX;
  for (const RankReport& summary : summaries_) {
    for (const auto& [number, signature] : summary.calls) {
      if (number > lastAllowed) return health_.concludeSuspendMismatch(lastAllowed + 1, summary.head.rank, rank_);
      const auto own = log.find(number);
      if (own && own->hash() != signature.hash()) investigateMismatch(number);
    }
  }
}

/// Turns the executor's fault, if it has one, into the communicator's error.
void Watchdog::explainFault() {
  if (loadAcquire(status().hasFault) == 0) return;
  const Fault fault = status().fault;
  if (fault.kind == FaultKind::putOutlivedWindow) {
    return health_.conclude(
        {ncclInvalidUsage,
         text("rank {} deregistered a window before it had waited for a put to it from another host", rank_)});
  }
  if (fault.kind == FaultKind::mismatch) investigateMismatch(fault.call);
  // A peer may have left because its call differed. The mismatch is then the error to report.
  if (collector_->isUnderWay(Purpose::mismatch)) return;
  const auto call = CallLog(status()).find(fault.call);
  const std::string need = fault.kind == FaultKind::oneSidedPeerLeft ? "a put or a signal"
                           : fault.call == 0 ? "a send or receive"
                                             : text("call {}{}", fault.call, call ? ", " + call->toString() : "");
  health_.conclude({ncclRemoteError, text("{} while rank {} needed it for {}",
                                          describeDeparture(fault.peer, health_.absenceOf(fault.peer)), rank_, need)});
}

void Watchdog::investigateMismatch(uint64_t call) {
  collector_->ask(Purpose::mismatch, call, [this](std::vector<RankReport> reports) {
    for (const RankReport& summary : summaries_) {
      std::vector<LoggedCall>& calls = reports[summary.head.rank].calls;
      calls.insert(calls.end(), summary.calls.begin(), summary.calls.end());
    }
    if (const auto difference = describeDifferingCall(reports)) {
      health_.conclude({ncclInvalidUsage, *difference});
    } else if (loadAcquire(status().hasFault) != 0 && status().fault.kind == FaultKind::mismatch) {
      health_.conclude({ncclInvalidUsage, describeUnexpectedData(reports, rank_, status().fault)});
    }
  });
}

}  // namespace braid
