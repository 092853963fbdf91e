// One job's meeting, as the process that holds it sees it.
#pragma once

#include <map>

#include "bootstrap/listener.hpp"

namespace braid {

using Cause = FixedText<460>;

struct CheckIn {
  int32_t rank = 0;
  int32_t ranks = 0;
  int32_t code = ncclSuccess;  ///< Anything else calls the meeting off.
  uint32_t isOutOfTime = 0;    ///< Of a rank that asks again.
  AddressList listening;
  Cause cause;
};

struct Reply {
  int32_t code = ncclSuccess;  ///< ncclInProgress tells the rank to ask again later.
  AddressList successor;
  Cause cause;
};

/// What a waiting rank sends when its time is up, to learn who is missing.
constexpr std::byte kTimeIsUp{1};
/// What it sends when it is aborted.
constexpr std::byte kWithdraws{2};

class BootstrapRoot {
 public:
  void admit(Socket socket, const CheckIn& rank);
  void watch(std::vector<pollfd>& watched) const;
  /// Notices a waiting rank that has left or run out of time.
  void hear(int descriptor);
  void callOff(const Error& cause);

  [[nodiscard]] bool hasWaiting() const { return held_ > 0; }
  /// A meeting stays until every rank has come and heard the outcome, but not for ever once it has one.
  [[nodiscard]] bool isOver() const {
    return held_ == 0 && endsAt_ && (told_ >= expected_ || Clock::now() >= *endsAt_);
  }
  [[nodiscard]] bool isEnding() const { return endsAt_.has_value(); }

 private:
  struct Member {
    Socket socket;  ///< Empty while the rank is away, or once it has been told.
    AddressList listening;
  };

  [[nodiscard]] bool isComplete() const { return std::ssize(members_) == expected_; }
  [[nodiscard]] std::optional<Error> objectionTo(const CheckIn& rank) const;
  [[nodiscard]] Error timeIsUp(int rank) const;
  void tellOutcome(const Socket& socket, int rank);
  void releaseAll();

  int expected_ = 0;
  int held_ = 0;
  int told_ = 0;
  std::map<int, Member> members_;
  std::optional<Error> failure_;
  std::optional<Clock::time_point> endsAt_;
};

}  // namespace braid
