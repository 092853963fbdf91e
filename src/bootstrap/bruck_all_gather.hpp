// One rank's state in one all-gather by Bruck's algorithm. Each rank contributes one block. There is a round for each
// distance d = 1, 2, 4...: a rank sends the first d blocks that it holds, starting with its own, to rank - d, and
// receives as many from rank + d. The last round may need fewer. This class does no I/O.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "bootstrap/control_message.hpp"

namespace braid {

class BruckAllGather {
 public:
  BruckAllGather(uint64_t number, int rank, int ranks) : number_(number), rank_(rank), blocks_(ranks) {}

  /// Stores `origin`'s block. A duplicate, as is sent after a reconnection, is ignored.
  void add(int origin, Bytes block) {
    std::optional<Bytes>& stored = blocks_[(origin - rank_ + ranks()) % ranks()];
    if (!stored) stored = std::move(block);
    while (contiguous_ < ranks() && blocks_[contiguous_]) ++contiguous_;
  }

  [[nodiscard]] bool isComplete() const { return contiguous_ == ranks(); }
  /// The distance of the round that will bring the first missing block, or 0 if the rank's own block is missing.
  [[nodiscard]] int awaitedDistance() const {
    return static_cast<int>(std::bit_floor(static_cast<unsigned>(contiguous_)));
  }
  /// Returns null if the block has not arrived.
  [[nodiscard]] const Bytes* blockOf(int origin) const {
    const std::optional<Bytes>& block = blocks_[(origin - rank_ + ranks()) % ranks()];
    return block ? &*block : nullptr;
  }

  /// Returns the distance of the next round to send once all its blocks are here, and otherwise 0. Each round is
  /// returned once.
  int takeReadyRound() {
    if (nextDistance_ >= ranks() || contiguous_ < lengthOf(nextDistance_)) return 0;
    return std::exchange(nextDistance_, 2 * nextDistance_);
  }

  /// Appends a round's encoded messages to `frames`. Appends nothing unless takeReadyRound() has returned `distance`.
  void appendRound(int distance, Bytes& frames) const {
    if (!std::has_single_bit(static_cast<unsigned>(distance)) || distance >= nextDistance_) return;
    for (int ahead = 0; ahead < lengthOf(distance); ++ahead) {
      const ControlMessage message{.kind = ControlMessage::Kind::block,
                                   .origin = (rank_ + ahead) % ranks(),
                                   .number = number_,
                                   .body = blocks_[ahead].value_or(Bytes())};
      message.appendTo(frames);
    }
  }

 private:
  [[nodiscard]] int ranks() const { return static_cast<int>(blocks_.size()); }
  [[nodiscard]] int lengthOf(int distance) const { return std::min(distance, ranks() - distance); }

  uint64_t number_;
  int rank_;
  std::vector<std::optional<Bytes>> blocks_;  ///< Entry i is the block of rank + i.
  int contiguous_ = 0;                        ///< How many entries at the front of `blocks_` have arrived.
  int nextDistance_ = 1;                      ///< Of the first round that has not been sent.
};

}  // namespace braid
