#include "bootstrap/root.hpp"

#include "base/log.hpp"
#include "bootstrap/limits.hpp"

namespace braid {
namespace {

/// Further ranks are sent away to ask again, so that no process holds a connection to every rank of a large job.
constexpr int kMostHeld = 64;
constexpr std::chrono::seconds kTimeForLatecomers{60};

void tell(const Socket& socket, const Reply& reply) {
  // A new connection always has room for so few bytes. If the rank is gone, its neighbours in the ring will miss it.
  if (!socket.sendSome(bytesOf(reply))) log::warn("a rank left the meeting without its answer: {}", whyEnded());
}

}  // namespace

void BootstrapRoot::admit(Socket socket, const CheckIn& rank) {
  const auto known = members_.find(rank.rank);
  const bool asksAgain = known != members_.end() && known->second.listening.token == rank.listening.token;
  if (!asksAgain && expected_ > 0 && isComplete() && !failure_) {
    // At a fixed place, this rank is early for the next meeting.
    tell(socket, {.code = ncclInProgress});
    return;
  }
  if (!asksAgain && !failure_) {
    if (const auto objection = objectionTo(rank)) callOff(*objection);
  }
  if (rank.ranks <= kMaxRanks) expected_ = std::max(expected_, rank.ranks);
  if (!failure_) members_[rank.rank].listening = rank.listening;
  if (!failure_ && !isComplete() && rank.isOutOfTime != 0) callOff(timeIsUp(rank.rank));

  if (failure_ || isComplete()) {
    tellOutcome(socket, rank.rank);
    releaseAll();
  } else if (Socket& held = members_[rank.rank].socket; held_ < kMostHeld && !held) {
    held = std::move(socket);
    ++held_;
  } else {
    tell(socket, {.code = ncclInProgress});
  }
}

void BootstrapRoot::tellOutcome(const Socket& socket, int rank) {
  ++told_;
  endsAt_ = Clock::now() + kTimeForLatecomers;
  if (failure_) {
    tell(socket, {.code = failure_->code(), .cause = Cause(failure_->what())});
  } else {
    tell(socket, {.successor = members_.at((rank + 1) % expected_).listening});
  }
}

void BootstrapRoot::releaseAll() {
  if (std::exchange(held_, 0) == 0) return;
  for (auto& [number, member] : members_) {
    if (member.socket) tellOutcome(std::exchange(member.socket, {}), number);
  }
}

void BootstrapRoot::watch(std::vector<pollfd>& watched) const {
  for (const auto& [number, member] : members_) {
    if (member.socket) watched.push_back(member.socket.readable());
  }
}

void BootstrapRoot::hear(int descriptor) {
  for (const auto& [number, member] : members_) {
    if (member.socket.number() != descriptor) continue;
    std::byte word{};
    const auto got = member.socket.receiveSome({&word, 1});
    if (!got || word == kWithdraws) {
      callOff({ncclRemoteError, text("rank {} left before all ranks had arrived", number)});
      if (got && members_.size() == 1) endsAt_ = Clock::now();  // Nobody else is known to care.
    } else if (*got > 0) {
      callOff(timeIsUp(number));
    }
    return;
  }
}

void BootstrapRoot::callOff(const Error& cause) {
  failure_ = cause;
  endsAt_ = Clock::now() + kTimeForLatecomers;
  releaseAll();
}

std::optional<Error> BootstrapRoot::objectionTo(const CheckIn& rank) const {
  if (rank.code != ncclSuccess) return Error(errorCode(rank.code), std::string(rank.cause.view()));
  if (rank.ranks < 1 || rank.ranks > kMaxRanks) {
    return Error(ncclInvalidArgument,
                 text("rank {} gave a rank count of {}; it must be from 1 to {}", rank.rank, rank.ranks, kMaxRanks));
  }
  if (rank.rank < 0 || rank.rank >= rank.ranks) {
    return Error(ncclInvalidArgument, text("rank {} is out of range for {} ranks", rank.rank, rank.ranks));
  }
  if (!members_.empty() && rank.ranks != expected_) {
    return Error(ncclInvalidUsage, text("rank counts differ: rank {} gave {} and rank {} gave {}",
                                        members_.begin()->first, expected_, rank.rank, rank.ranks));
  }
  if (members_.contains(rank.rank)) return Error(ncclInvalidUsage, text("rank {} was given twice", rank.rank));
  if (!rank.listening.isValid()) return Error(ncclInternalError, text("rank {} gave malformed addresses", rank.rank));
  return std::nullopt;
}

Error BootstrapRoot::timeIsUp(int rank) const {
  std::vector<int> absent;
  for (int other = 0; other < expected_; ++other) {
    if (!members_.contains(other)) absent.push_back(other);
  }
  return {ncclRemoteError, text("BRAID_INIT_TIMEOUT passed on rank {}, and rank{} {} never arrived", rank,
                                absent.size() == 1 ? "" : "s", formatRanks(absent))};
}

}  // namespace braid
