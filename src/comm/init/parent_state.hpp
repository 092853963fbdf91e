// What a communicator keeps only so that it can be split, shrunk or grown.
//
// A shrink cannot all-gather over its parent, since the excluded ranks may be dead. Instead the lowest remaining rank,
// the leader, starts a bootstrap root and publishes its id in an invitation to the other remaining ranks.
#pragma once

#include "comm/health/health.hpp"

namespace braid {

struct Invitation {
  RankMask members;
  UniqueId id;
};

/// The invitations that include this rank and that it has not yet taken. Any thread may use it.
class Invitations {
 public:
  /// A new invitation replaces an earlier one for the same ranks, whose shrink must have failed.
  void add(const Invitation& invitation) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(open_, [&](const Invitation& earlier) { return earlier.members == invitation.members; });
    if (open_.size() == kMostKept) open_.pop_front();
    open_.push_back(invitation);
    arrived_.notify_all();
  }

  /// Takes the invitation for exactly these ranks. It waits only briefly, so that the caller can check its deadline.
  std::optional<UniqueId> take(const RankMask& members) {
    std::unique_lock lock(mutex_);
    const auto find = [&] { return std::ranges::find(open_, members, &Invitation::members); };
    if (!arrived_.wait_for(lock, Deadline::kCheckInterval, [&] { return find() != open_.end(); })) return std::nullopt;
    const UniqueId id = find()->id;
    open_.erase(find());
    return id;
  }

  /// The latest invitation that `leader` has sent.
  [[nodiscard]] std::optional<Invitation> latestFrom(int leader) const {
    const std::scoped_lock lock(mutex_);
    std::optional<Invitation> latest;
    for (const Invitation& invitation : open_) {
      // The leader is the lowest member.
      if (invitation.members[leader] && (invitation.members << (kMaxRanks - leader)).none()) latest = invitation;
    }
    return latest;
  }

 private:
  static constexpr size_t kMostKept = 64;

  mutable std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Invitation> open_;
};

struct ParentState {
  ControlRing* ring = nullptr;  ///< Valid from init on, while the communicator is held.
  Invitations invitations;
  std::optional<UniqueId> idForGrowth;  ///< The id from ncclCommGetUniqueId that no grow has used yet.
};

}  // namespace braid
