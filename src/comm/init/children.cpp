#include "comm/init/children.hpp"

#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"
#include "comm/async/async_queue.hpp"

namespace braid {
namespace {

/// Every rank's value, by rank. It works on a revoked parent too. If it fails on one rank, the parent fails on all.
template <class T>
std::vector<T> gatherFromParent(Communicator& parent, const T& own) {
  Health& health = parent.health();
  if (parent.asyncQueue() && !health.isRevoked()) parent.asyncQueue()->flush();
  const auto lock = health.isRevoked() ? parent.holdEvenIfFailed() : parent.hold();
  parent.lifeCycle().requireOpen(health.failure());
  try {
    const FirstError& cancel = health.isRevoked() ? health.ending() : health.failure();
    return parent.asParent().ring->allGather(own, initDeadline(parent.settings(), cancel));
  } catch (const std::exception&) {
    health.fail(currentError());
    throw;
  }
}

/// A child lies on its parent's device.
std::shared_ptr<Communicator> createChild(const Communicator& parent, int rank, int ranks, const Config& config) {
  const int device = parent.deviceOrdinal();
  return Communicator::create(rank, ranks, {device == Device::kCpu ? DeviceChoice::cpu : DeviceChoice::gpu, device},
                              config);
}

/// Inits a child with the id that `agree` gives. It fails as soon as one of the parent's `members` is gone.
void initChild(Communicator& parent, Communicator& child, const RankMask& members,
               const std::function<UniqueId()>& agree) {
  Health::ParentWatch parentWatch(parent.health(), child.health(), members);
  bool hasJoined = false;
  try {
    child.init(agree(), [&] {
      hasJoined = true;
      parentWatch.forgetRanks();
    });
  } catch (const std::exception&) {
    // The bootstrap root knows only that a rank has disconnected. The parent may know which rank died.
    const Error thrown = currentError();
    const Error error = hasJoined || thrown.code() != ncclRemoteError
                            ? thrown
                            : parent.health().lossAmong(members, DepartureKind::died).value_or(thrown);
    child.health().failLocally(error);
    throw Error(error);
  }
}

// Split

struct ColorAndKey {
  int color;
  int key;
};

/// The parent's ranks that have the same colour as `rank`, in the child's order.
std::vector<int> siblingsOf(int rank, const std::vector<ColorAndKey>& all) {
  std::vector<int> siblings;
  for (int other = 0; other < std::ssize(all); ++other) {
    if (all[other].color == all[rank].color) siblings.push_back(other);
  }
  std::ranges::sort(siblings, {}, [&](int other) { return std::tuple(all[other].key, other); });
  return siblings;
}

/// Two all-gathers: the colours and keys, and then the id of the root that each child's first rank has started.
std::shared_ptr<Communicator> makeChild(Communicator& parent, const ColorAndKey& own, const Config& config) {
  const std::vector<int> siblings = siblingsOf(parent.rank(), gatherFromParent(parent, own));
  const bool joins = own.color != NCCL_SPLIT_NOCOLOR;
  const auto ids = gatherFromParent(parent, joins && siblings.front() == parent.rank() ? startRoot() : UniqueId{});
  if (!joins) return nullptr;
  const UniqueId& id = ids[siblings.front()];
  const auto ranks = static_cast<int>(siblings.size());
  const auto rank = static_cast<int>(std::ranges::find(siblings, parent.rank()) - siblings.begin());
  auto child = createOrCancelRoot(id, rank, ranks, [&] { return createChild(parent, rank, ranks, config); });
  RankMask members;
  for (const int sibling : siblings) members.set(sibling);
  try {
    initChild(parent, *child, members, [&] { return id; });
  } catch (const std::exception&) {
    child->close();
    throw;
  }
  return child;
}

// Shrink

/// How long an invitation for a different set of ranks may stand before it counts as a disagreement, and not as left
/// over from an earlier attempt.
constexpr Seconds kTimeToAgree{3};

std::vector<int> ranksIn(const RankMask& mask, int ranks) {
  std::vector<int> members;
  for (int rank = 0; rank < ranks; ++rank) {
    if (mask[rank]) members.push_back(rank);
  }
  return members;
}

/// Reports that the ranks exclude different ranks. It also cancels the leader's root, which would wait for this rank.
[[noreturn]] void refuse(const Communicator& parent, const Invitation& invitation, const RankMask& members) {
  const std::vector<int> invited = ranksIn(invitation.members, parent.ranks());
  const std::string cause = text("the lists of excluded ranks differ: rank {} excludes {}; rank {} excludes {}",
                                 invited.front(), formatRanks(ranksIn(~invitation.members, parent.ranks())),
                                 parent.rank(), formatRanks(ranksIn(~members, parent.ranks())));
  const auto place = static_cast<int>(std::ranges::find(invited, parent.rank()) - invited.begin());
  cancelRoot(invitation.id, place, static_cast<int>(invited.size()), {ncclInvalidUsage, cause});
  throw Error(ncclInvalidUsage, cause);
}

UniqueId awaitInvitation(Communicator& parent, const RankMask& members, int leader, const Deadline& deadline) {
  for (Deadline agreement(kTimeToAgree);;) {
    if (const auto id = parent.asParent().invitations.take(members)) return *id;
    deadline.check(text("{} to shrink the communicator too", parent.health().describe(leader)));
    const auto other = parent.asParent().invitations.latestFrom(leader);
    if (!other || parent.health().lossAmong(other->members)) {
      agreement = Deadline(kTimeToAgree);
    } else if (agreement.expired()) {
      refuse(parent, *other, members);
    }
  }
}

UniqueId agreeOnRoot(Communicator& parent, const RankMask& members, Communicator& child) {
  const std::vector<int> ordered = ranksIn(members, parent.ranks());
  if (child.rank() > 0) {
    // The excluded ranks may be stopped and so forward nothing. Connecting each member to the one before it gives the
    // invitation a path.
    if (const auto lock = parent.holdEvenIfFailed()) parent.asParent().ring->reach(ordered[child.rank() - 1]);
    return awaitInvitation(parent, members, ordered.front(), initDeadline(child.settings(), child.health().failure()));
  }
  const auto lock = parent.holdEvenIfFailed();
  const Invitation invitation{members, startRoot()};
  parent.asParent().ring->publish(static_cast<uint8_t>(Topic::invitation), randomValue<uint64_t>(),
                                  bytesOf(invitation));
  return invitation.id;
}

// Grow

struct GrowId {
  UniqueId id;
  int32_t hasId = 0;
};

UniqueId chooseId(const std::vector<GrowId>& all) {
  const auto holder = std::ranges::find(all, 1, &GrowId::hasId);
  if (holder == all.end()) fail(ncclInvalidArgument, "no rank has an id to grow with; see ncclCommGetUniqueId");
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    if (all[rank].hasId != 0 && all[rank].id.secret != holder->id.secret) {
      fail(ncclInvalidUsage, "ranks {} and {} have different ids to grow with", holder - all.begin(), rank);
    }
  }
  return holder->id;
}

UniqueId agreeOnGrowth(Communicator& parent, const GrowId& own, int ranks) {
  try {
    return chooseId(gatherFromParent(parent, own));
  } catch (const std::exception&) {
    if (own.hasId != 0) cancelRoot(own.id, parent.rank(), ranks, currentError());  // New ranks may wait there.
    throw;
  }
}

/// The common part of shrink and grow, whose child exists before the ranks have agreed on its id.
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

Setup splitSetup(Communicator& parent, int color, int key, const Config& config, ncclComm_t* handle) {
  *handle = nullptr;
  const auto run = [&parent, own = ColorAndKey{color, key}, config, handle] {
    const std::shared_ptr<Communicator> child = makeChild(parent, own, config);
    if (!child) return;
    try {
      // Once the parent has been aborted, the caller's variable may be gone, so it is written only under the parent's
      // lock. The store releases, since the caller of a non-blocking split may be polling it.
      const auto lock = parent.holdEvenIfFailed();
      storeRelease(*handle, child->handle());
    } catch (const std::exception&) {
      child->close();
      throw;
    }
  };
  const auto undo = [handle](const Error&, bool) {
    if (ncclComm_t made = std::exchange(*handle, nullptr)) Communicator::from(made).close();
  };
  return {parent.shared_from_this(), run, undo};
}

Setup shrinkSetup(Communicator& parent, std::span<const int> excluded, const Config& config, ncclComm_t* handle) {
  RankMask members = ~RankMask() >> (kMaxRanks - parent.ranks());
  for (const int rank : excluded) {
    if (rank < 0 || rank >= parent.ranks()) {
      fail(ncclInvalidArgument, "excluded rank {} is out of range for {} ranks", rank, parent.ranks());
    }
    if (rank == parent.rank())
      fail(ncclInvalidArgument, "rank {} is excluded, and so takes no part in the shrink", rank);
    members.reset(rank);
  }
  const auto rank = static_cast<int>((members << (kMaxRanks - parent.rank())).count());
  const auto child = createChild(parent, rank, static_cast<int>(members.count()), config);
  return childSetup(
      parent, child, members, [&parent, members, child] { return agreeOnRoot(parent, members, *child); }, handle);
}

Setup growSetup(Communicator& parent, int ranks, const std::optional<UniqueId>& id, const Config& config,
                ncclComm_t* handle) {
  const auto child = createChild(parent, parent.rank(), ranks, config);
  const std::optional<UniqueId> made = std::exchange(parent.asParent().idForGrowth, std::nullopt);
  const GrowId own{id.value_or(made.value_or(UniqueId())), id || made ? 1 : 0};
  return childSetup(
      parent, child, ~RankMask(), [&parent, own, ranks] { return agreeOnGrowth(parent, own, ranks); }, handle);
}

}  // namespace braid
