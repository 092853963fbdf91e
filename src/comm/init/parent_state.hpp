// How the ranks that remain in a shrink learn where to meet: the lowest of them publishes an invitation.
#pragma once

#include "comm/health/health.hpp"

namespace braid {

struct Invitation {
  RankMask guests;
  UniqueId id;
};

/// Those that include this rank and that it has not yet taken up. Any thread may use it.
class Invitations {
 public:
  /// It replaces an earlier one for the same ranks, whose meeting must have failed.
  void add(const Invitation& invitation) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(open_, [&](const Invitation& earlier) { return earlier.guests == invitation.guests; });
    if (open_.size() == kMostKept) open_.pop_front();
    open_.push_back(invitation);
    arrived_.notify_all();
  }

  /// Takes the invitation for exactly these ranks, waiting no longer than a nap.
  std::optional<UniqueId> take(const RankMask& guests) {
    std::unique_lock lock(mutex_);
    const auto find = [&] { return std::ranges::find(open_, guests, &Invitation::guests); };
    if (!arrived_.wait_for(lock, Deadline::kCheckInterval, [&] { return find() != open_.end(); })) return std::nullopt;
    const UniqueId id = find()->id;
    open_.erase(find());
    return id;
  }

  /// The latest of those that `host` has sent.
  [[nodiscard]] std::optional<Invitation> latestFrom(int host) const {
    const std::scoped_lock lock(mutex_);
    std::optional<Invitation> latest;
    for (const Invitation& invitation : open_) {
      // The host is the lowest guest.
      if (invitation.guests[host] && (invitation.guests << (kMaxRanks - host)).none()) latest = invitation;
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
