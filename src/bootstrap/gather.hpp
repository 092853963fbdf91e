// One rank's part in one all-gather, by Bruck's algorithm: in the round of distance d it takes up to d blocks from rank
// + d, and gives as many to rank - d. It does no I/O.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "bootstrap/control_message.hpp"

namespace braid {

class Gather {
 public:
  Gather(uint64_t number, int rank, int ranks) : number_(number), rank_(rank), blocks_(ranks) {}

  /// A block that comes twice is ignored.
  void add(int origin, Bytes block) {
    std::optional<Bytes>& place = blocks_[(origin - rank_ + ranks()) % ranks()];
    if (!place) place = std::move(block);
    while (held_ < ranks() && blocks_[held_]) ++held_;
  }

  [[nodiscard]] bool isComplete() const { return held_ == ranks(); }
  /// The distance of the round that is still to bring the next block; 0 if the rank's own is missing.
  [[nodiscard]] int awaitedDistance() const { return static_cast<int>(std::bit_floor(static_cast<unsigned>(held_))); }
  /// Null if it has not come.
  [[nodiscard]] const Bytes* blockOf(int origin) const {
    const std::optional<Bytes>& block = blocks_[(origin - rank_ + ranks()) % ranks()];
    return block ? &*block : nullptr;
  }

  /// The distance of a round that has become ready to send, or 0. Each is returned once.
  int takeReadyRound() {
    if (unsent_ >= ranks() || held_ < lengthOf(unsent_)) return 0;
    return std::exchange(unsent_, 2 * unsent_);
  }

  /// Appends nothing unless takeReadyRound() has returned this distance.
  void appendRound(int distance, Bytes& frames) const {
    if (!std::has_single_bit(static_cast<unsigned>(distance)) || distance >= unsent_) return;
    for (int ahead = 0; ahead < lengthOf(distance); ++ahead) {
      ControlMessage{.kind = ControlMessage::Kind::block,
                     .origin = (rank_ + ahead) % ranks(),
                     .number = number_,
                     .body = blocks_[ahead].value_or(Bytes())}
          .appendTo(frames);
    }
  }

 private:
  [[nodiscard]] int ranks() const { return static_cast<int>(blocks_.size()); }
  [[nodiscard]] int lengthOf(int distance) const { return std::min(distance, ranks() - distance); }

  uint64_t number_;
  int rank_;
  std::vector<std::optional<Bytes>> blocks_;  ///< From this rank's own onwards.
  int held_ = 0;                              ///< How many at the front have come.
  int unsent_ = 1;
};

}  // namespace braid
