#include "comm/init/child_call.hpp"

#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"
#include "comm/async/async_queue.hpp"

namespace braid {
namespace {

using NoticeKind = SetupNotice::Kind;

/// How many all-gather numbers each call reserves on the parent's control ring. A split uses the most.
constexpr uint32_t kGathersInTurn = 3;
/// How long a rank whose child has failed through another rank waits for the parent to say which, and why.
constexpr Seconds kTimeForExplanation{0.4};
/// How long two ranks must be in shrinks with different lists before that is an error. The sender of one may be about
/// to find that its list lacks a dead rank, and to try again.
constexpr std::chrono::milliseconds kTimeToAgree{700};

std::string describeLists(int ranks, const std::map<int, RankSet>& membersByRank) {
  std::vector<std::string> lists;
  lists.reserve(membersByRank.size());
  for (const auto& [rank, members] : membersByRank)
    lists.push_back(text("rank {} excludes {}", rank, formatRanks((RankSet::first(ranks) - members).list())));
  return "the lists of excluded ranks differ: " + join(lists, "; ");
}

}  // namespace

ChildCall::ChildCall(Communicator& parent, Kind kind, const RankSet& members)
    : parent_(parent),
      kind_(kind),
      members_(members),
      wasRevoked_(parent.health().isRevoked() && !parent.backgroundJobs().isOvertakenByRevoke()),
      turn_(parent.asParent().notices.takeTurn(isShrink(), members)),
      deadline_(initDeadline(parent.settings(), ended_)),
      subscription_(parent.health(), [this] { check(); }) {}

void ChildCall::refuse(Communicator& parent, Kind kind, const RankSet& members, const Error& cause) {
  SetupNotices& notices = parent.asParent().notices;
  const bool isShrink = kind == Kind::shrink;
  notices.takeTurn(isShrink, RankSet::first(parent.ranks()));
  const SetupNotice notice{.kind = NoticeKind::refusal,
                           .isShrink = isShrink ? 1U : 0U,
                           .members = members,
                           .inEveryList = members,
                           .incident = randomValue<uint64_t>(),
                           .cause = text("rank {} failed: {}", parent.rank(), cause.what())};
  parent.asParent().withRing([&](ControlRing& ring) {
    ring.publish(static_cast<uint8_t>(Topic::setup), randomValue<uint64_t>(), notices.encode(notice));
  });
}

void ChildCall::run(const std::function<void()>& work) {
  try {
    Health& health = parent_.health();
    if (isShrink()) {
      reachPreviousMember();
    } else {
      if (parent_.asyncQueue() && !wasRevoked_) parent_.asyncQueue()->flush(/*isSetup=*/true);
      if (!wasRevoked_) health.throwIfFailed();
      parent_.lifeCycle().requireOpen(health.failure());
    }
    check();
    ended_.throwIfSet();
    work();
  } catch (const std::exception&) {
    const Fault fault = explain(currentError());
    tell(fault);
    throw Error(fault.error);
  }
}

// The stages of a call

void ChildCall::meet(const std::function<void(ControlRing&, uint32_t)>& allGather) {
  try {
    const Health::InMeeting meeting(parent_.health(), kind_ == Kind::split ? Meeting::split : Meeting::grow);
    const uint32_t number = turn_ * kGathersInTurn + gathers_++;
    if (!parent_.asParent().withRing([&](ControlRing& ring) { allGather(ring, number); }))
      parent_.health().ending().throwIfSet();
  } catch (const std::exception&) {
    if (currentError().code() == ncclRemoteError) awaitExplanation();
    // After a timeout or a mismatch, some rank may be in a call of another kind, which only the parent's failure ends.
    if (ended_.get() == nullptr) parent_.health().fail(currentError());
    throw;
  }
}

void ChildCall::finishTogether() {
  setFatalDeparture(DepartureKind::none);
  gather(uint8_t{0});
}

UniqueId ChildCall::startRoot() { return root_.emplace(startChildRoot()); }

/// The excluded ranks may be stopped and so forward nothing. Connecting each member to the one before it gives notices
/// a path, and shows the death of any member.
void ChildCall::reachPreviousMember() {
  const std::vector<int> ordered = members_.list();
  const auto own = std::ranges::find(ordered, parent_.rank());
  const int previous = own == ordered.begin() ? ordered.back() : *std::prev(own);
  parent_.asParent().withRing([&](ControlRing& ring) { ring.reach(previous); });
}

UniqueId ChildCall::agreeByInvitation() {
  const int leader = members_.list().front();
  if (leader == parent_.rank()) {
    const UniqueId id = startRoot();
    publish({.kind = NoticeKind::invitation, .members = members_, .id = id}, randomValue<uint64_t>());
    return id;
  }
  SetupNotices& notices = parent_.asParent().notices;
  for (bool hasSpoken = false;; notices.awaitNews()) {
    check();
    deadline_.check(text("{} to shrink the communicator too", parent_.health().describe(leader)));
    // An invitation with an earlier turn may be to a shrink that has failed, and then its sender's failure notice
    // removes it. So it is taken only after both it and this call have lasted kTimeToAgree.
    const Clock::time_point settled = Clock::now() - kTimeToAgree;
    if (const auto id = notices.takeInvitation(members_, start_ < settled ? settled : Clock::time_point::min()))
      return *id;
    // That leader may have invited ranks which this one waits for. Only they can tell.
    if (!hasSpoken && notices.isInvitedByOthers(members_)) {
      publish({.kind = NoticeKind::waiting, .members = members_}, randomValue<uint64_t>());
      hasSpoken = true;
    }
  }
}

void ChildCall::adopt(const std::shared_ptr<Communicator>& child) {
  const std::scoped_lock lock(mutex_);
  child_ = child;
}

void ChildCall::initChild(const UniqueId& id) {
  check();
  if (kind_ != Kind::grow) ended_.throwIfSet();  // New ranks learn of a fault only from the root, which init tells.
  isInChild_ = true;
  child_->init(id, [&] {
    // The child's own control ring now watches its ranks. In a split, no rank can finish before finishTogether().
    if (kind_ != Kind::split) setFatalDeparture(DepartureKind::none);
  });
  isInChild_ = false;
}

void ChildCall::setFatalDeparture(DepartureKind most) {
  const std::scoped_lock lock(mutex_);
  fatalDeparture_ = most;
}

// Faults

void ChildCall::check() {
  const std::scoped_lock lock(mutex_);
  if (!fault_) fault_ = findFault();
  if (!fault_) return;
  ended_.set(fault_->error);
  if (child_) child_->health().failLocally(fault_->error);
}

std::optional<ChildCall::Fault> ChildCall::findFault() const {
  const Health& health = parent_.health();
  // An abort or a revoke fails the parent too. This is read first, so that such a failure is seen with its cause.
  const Error* failure = health.failure().get();
  if (const Error* ending = health.ending().get()) return Fault{.error = *ending, .isOwn = true};
  if (child_ && child_->health().ending().get() != nullptr)
    return Fault{.error = {ncclInvalidUsage, "the new communicator was aborted"}, .isOwn = true};
  if (health.isRevoked() && !wasRevoked_)
    return Fault{.error = {ncclInvalidUsage, "the communicator was revoked"}, .isOwn = true};
  // A rank that has failed may leave or exit at once, so its notice counts before its departure.
  if (auto noticed = findFaultInNotices()) return noticed;
  if (const std::optional<int> lost = health.lossAmong(members_, fatalDeparture_)) {
    const std::string departure = health.describeDeparture(*lost, health.absenceOf(*lost));
    const std::string_view need =
        kind_ == Kind::split ? " while the others needed it for a split" : ", but was to be in the new communicator";
    return Fault{.error = {ncclRemoteError, text("{}{}", departure, need)}, .kind = NoticeKind::loss};
  }
  const bool needsHealthyParent = !isShrink() && !wasRevoked_ && fatalDeparture_ != DepartureKind::none;
  if (failure != nullptr && needsHealthyParent) return Fault{*failure};
  return std::nullopt;
}

std::optional<ChildCall::Fault> ChildCall::findFaultInNotices() const {
  const std::vector<SetupNotices::Received> notices = parent_.asParent().notices.about(isShrink(), members_, start_);
  if (const auto found = std::ranges::find_if(notices, &SetupNotice::isFailure); found != notices.end()) {
    const std::string& cause = found->cause;
    if (found->kind == NoticeKind::listsDiffer) {
      return Fault{.error = {ncclInvalidUsage, cause},
                   .kind = found->kind,
                   .alsoInvolved = found->members,
                   .alsoExcluded = allBut(found->inEveryList),
                   .incident = found->incident};
    }
    return Fault{.error = {ncclRemoteError, cause},
                 .kind = found->kind == NoticeKind::loss ? NoticeKind::loss : NoticeKind::fault,
                 .incident = found->incident};
  }
  for (const SetupNotices::Received& other : notices) {
    if (other.members == members_ || Clock::now() - std::max(other.since, start_) < kTimeToAgree) continue;
    const std::string cause =
        describeLists(parent_.ranks(), {{other.origin, other.members}, {parent_.rank(), members_}});
    return Fault{.error = {ncclInvalidUsage, cause},
                 .kind = NoticeKind::listsDiffer,
                 .alsoInvolved = other.members,
                 .alsoExcluded = allBut(other.members)};
  }
  return std::nullopt;
}

/// A rank that is missed may have left only because of another's fault, and word of that may be just behind.
void ChildCall::awaitExplanation() {
  std::unique_lock lock(mutex_);
  if (fatalDeparture_ == DepartureKind::none) {
    // A grown communicator keeps the parent's numbers, and once its ring has formed it knows of all its ranks.
    if (kind_ == Kind::grow) return;
    fatalDeparture_ = DepartureKind::died;
  }
  lock.unlock();
  check();
  for (const Deadline wait(kTimeForExplanation); !wait.expired() && ended_.get() == nullptr; check())
    parent_.asParent().notices.awaitNews();
}

/// An error from the child may only be a consequence, and has the child's rank numbers. So the parent's is preferred.
ChildCall::Fault ChildCall::explain(const Error& thrown) {
  const bool isRemote = thrown.code() == ncclRemoteError;
  if (isRemote && isInChild_) awaitExplanation();
  const std::scoped_lock lock(mutex_);
  if (fault_ && (isRemote || std::string_view(thrown.what()) == fault_->error.what())) return *fault_;
  if (isRemote && isInChild_ && kind_ != Kind::grow)
    return {.error = {thrown.code(), text("in the new communicator, {}", thrown.what())}};
  return {.error = thrown, .isOwn = !isRemote};
}

void ChildCall::tell(const Fault& fault) {
  const std::string cause = fault.isOwn ? blamedOn(parent_.rank(), fault.error) : fault.error.what();
  parent_.asParent().notices.takeTurn(isShrink(), fault.alsoInvolved - members_);
  // The control ring forwards only the first notice with a given id. One notice is enough for a split or a grow, so all
  // ranks use the turn as the id. A shrink's turns differ from rank to rank, so each rank's notice must arrive.
  publish({.kind = fault.kind,
           .members = members_ | fault.alsoInvolved,
           .inEveryList = members_ - fault.alsoExcluded,
           .incident = fault.incident.value_or(randomValue<uint64_t>()),
           .cause = cause},
          isShrink() ? randomValue<uint64_t>() : turn_);
  if (root_) stopRoot(*root_, {ncclRemoteError, cause});
  if (child_) {
    child_->health().announce({ncclRemoteError, cause});
    child_->health().failLocally(fault.error);
  }
  // As after a collective, a parent that needed a lost rank has failed.
  if (fault.kind == NoticeKind::loss && !isShrink()) parent_.health().conclude(fault.error);
}

void ChildCall::publish(SetupNotice notice, uint64_t id) {
  notice.isShrink = isShrink() ? 1 : 0;
  const Bytes body = parent_.asParent().notices.encode(notice);
  parent_.asParent().withRing([&](ControlRing& ring) { ring.publish(static_cast<uint8_t>(Topic::setup), id, body); });
}

}  // namespace braid
