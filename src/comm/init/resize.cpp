#include "comm/init/resize.hpp"

#include "bootstrap/rendezvous.hpp"

namespace braid {
namespace {

/// How long an invitation for other ranks may stand before it counts as a disagreement, and not as an earlier attempt.
constexpr Seconds kTimeToAgree{3};

std::vector<int> ranksIn(const RankMask& mask, int ranks) {
  std::vector<int> members;
  for (int rank = 0; rank < ranks; ++rank) {
    if (mask[rank]) members.push_back(rank);
  }
  return members;
}

/// Fails the host's meeting too, which would wait for this rank.
[[noreturn]] void refuse(const Communicator& parent, const Invitation& invitation, const RankMask& guests) {
  const std::vector<int> invited = ranksIn(invitation.guests, parent.ranks());
  const std::string cause = text("the lists of excluded ranks differ: rank {} excludes {}; rank {} excludes {}",
                                 invited.front(), formatRanks(ranksIn(~invitation.guests, parent.ranks())),
                                 parent.rank(), formatRanks(ranksIn(~guests, parent.ranks())));
  const auto place = static_cast<int>(std::ranges::find(invited, parent.rank()) - invited.begin());
  cancelRoot(invitation.id, place, static_cast<int>(invited.size()), {ncclInvalidUsage, cause});
  throw Error(ncclInvalidUsage, cause);
}

UniqueId awaitInvitation(Communicator& parent, const RankMask& guests, int host, const Deadline& deadline) {
  for (Deadline agreement(kTimeToAgree);;) {
    if (const auto id = parent.invitations().take(guests)) return *id;
    deadline.check(text("{} to shrink the communicator too", parent.health().describe(host)));
    const auto other = parent.invitations().latestFrom(host);
    if (!other || parent.health().lossAmong(other->guests)) {
      agreement = Deadline(kTimeToAgree);
    } else if (agreement.expired()) {
      refuse(parent, *other, guests);
    }
  }
}

UniqueId agreeOnMeeting(Communicator& parent, const RankMask& guests, Communicator& child) {
  const std::vector<int> members = ranksIn(guests, parent.ranks());
  if (child.rank() > 0) {
    // The excluded ranks may be stopped, and so pass nothing on.
    if (const auto lock = parent.holdEvenIfFailed()) parent.ring().reach(members[child.rank() - 1]);
    return awaitInvitation(parent, guests, members.front(), child.deadlineUntil(child.health().failure()));
  }
  const auto lock = parent.holdEvenIfFailed();
  const Invitation invitation{guests, startRoot()};
  parent.ring().publish(static_cast<uint8_t>(Topic::invitation), randomValue<uint64_t>(), bytesOf(invitation));
  return invitation.id;
}

struct Growth {
  UniqueId id;
  int32_t hasId = 0;
};

UniqueId chooseId(const std::vector<Growth>& all) {
  const auto holder = std::ranges::find(all, 1, &Growth::hasId);
  if (holder == all.end()) fail(ncclInvalidArgument, "no rank has an id to grow with; see ncclCommGetUniqueId");
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    if (all[rank].hasId != 0 && all[rank].id.secret != holder->id.secret) {
      fail(ncclInvalidUsage, "ranks {} and {} have different ids to grow with", holder - all.begin(), rank);
    }
  }
  return holder->id;
}

UniqueId agreeOnGrowth(Communicator& parent, const Growth& own, int ranks) {
  try {
    return chooseId(parent.allGather(own));
  } catch (const std::exception&) {
    if (own.hasId != 0) cancelRoot(own.id, parent.rank(), ranks, currentError());  // New ranks may wait there.
    throw;
  }
}

Setup childSetup(Communicator& parent, const std::shared_ptr<Communicator>& child, const RankMask& members,
                 std::function<UniqueId()> agree, ncclComm_t* handle) {
  *handle = child->handle();
  const auto undo = [child, handle](const Error&, bool) {
    *handle = nullptr;
    child->close();
  };
  return {parent.shared_from_this(),
          [&parent, child, members, agree = std::move(agree)] { initChild(parent, *child, members, agree); }, undo};
}

}  // namespace

Setup shrinkSetup(Communicator& parent, std::span<const int> excluded, const Config& config, ncclComm_t* handle) {
  RankMask guests = ~RankMask() >> (kMaxRanks - parent.ranks());
  for (const int rank : excluded) {
    if (rank < 0 || rank >= parent.ranks()) {
      fail(ncclInvalidArgument, "excluded rank {} is out of range for {} ranks", rank, parent.ranks());
    }
    if (rank == parent.rank())
      fail(ncclInvalidArgument, "rank {} is excluded, and so takes no part in the shrink", rank);
    guests.reset(rank);
  }
  const auto rank = static_cast<int>((guests << (kMaxRanks - parent.rank())).count());
  const auto child = Communicator::create(rank, static_cast<int>(guests.count()), parent.placement(), config);
  return childSetup(
      parent, child, guests, [&parent, guests, child] { return agreeOnMeeting(parent, guests, *child); }, handle);
}

Setup growSetup(Communicator& parent, int ranks, const std::optional<UniqueId>& id, const Config& config,
                ncclComm_t* handle) {
  const auto child = Communicator::create(parent.rank(), ranks, parent.placement(), config);
  const std::optional<UniqueId> made = std::exchange(parent.idForGrowth(), std::nullopt);
  const Growth own{id.value_or(made.value_or(UniqueId())), id || made ? 1 : 0};
  return childSetup(
      parent, child, ~RankMask(), [&parent, own, ranks] { return agreeOnGrowth(parent, own, ranks); }, handle);
}

}  // namespace braid
