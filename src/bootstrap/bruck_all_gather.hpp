// One rank's state in one all-gather by Bruck's algorithm. Each rank contributes one block. There is a round for each
// distance d = 1, 2, 4...: a rank sends the first d blocks that it holds, starting with its own, to rank - d, and
// receives as many from rank + d. The last round may need fewer. This class does no I/O.
//
// A message holds the blocks of consecutive ranks, each after its 32-bit length. They stay in the bodies in which they
// came, so a block costs no allocation of its own.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <list>
#include <utility>

#include "base/error.hpp"
#include "bootstrap/control_message.hpp"

namespace braid {

class BruckAllGather {
 public:
  using Block = std::span<const std::byte>;
  using Send = std::function<void(const ControlMessage&)>;

  static constexpr size_t kMaxBlockBytes = size_t{65} * 1024;

  BruckAllGather(uint64_t number, int rank, int ranks) : number_(number), rank_(rank), blocks_(ranks) {}
  BruckAllGather(BruckAllGather&&) = default;

  /// Adds a block to the body of a message.
  static void append(Block block, Bytes& body) {
    if (block.size() > kMaxBlockBytes) fail(ncclInternalError, "{} bytes are too many to gather", block.size());
    const auto length = static_cast<uint32_t>(block.size());
    for (const Block part : {Block(std::as_bytes(std::span(&length, 1))), block})
      body.insert(body.end(), part.begin(), part.end());
  }

  /// Calls `visit(rank, block)` for each block of a message from `origin`. Throws if the body is malformed.
  template <class Visitor>
  static void forEachBlock(int origin, Block body, int ranks, Visitor visit) {
    for (int rank = origin; !body.empty(); rank = rank + 1 == ranks ? 0 : rank + 1) {
      uint32_t length = 0;
      if (body.size() >= sizeof length) std::memcpy(&length, body.data(), sizeof length);
      if (body.size() < sizeof length + length) fail(ncclInternalError, "the block of rank {} is cut short", rank);
      visit(rank, body.subspan(sizeof length, length));
      body = body.subspan(sizeof length + length);
    }
  }

  /// Stores the blocks of a message. A duplicate, as is sent after a reconnection, is ignored.
  void add(int origin, Bytes body) {
    bool isNew = false;
    forEachBlock(origin, bodies_.emplace_back(std::move(body)), ranks(), [&](int rank, Block block) {
      Block& stored = blocks_[aheadOf(rank)];
      if (stored.data() != nullptr) return;
      stored = block;
      isNew = true;
    });
    if (!isNew) bodies_.pop_back();
    while (contiguous_ < ranks() && blocks_[contiguous_].data() != nullptr) ++contiguous_;
  }

  [[nodiscard]] bool isComplete() const { return contiguous_ == ranks(); }
  /// The distance of the round that will bring the first missing block, or 0 if the rank's own block is missing.
  [[nodiscard]] int awaitedDistance() const {
    return static_cast<int>(std::bit_floor(static_cast<unsigned>(contiguous_)));
  }
  /// Empty until the block has arrived. It lives as long as this object.
  [[nodiscard]] Block blockOf(int rank) const { return blocks_[aheadOf(rank)]; }

  /// Returns the distance of the next round to send once all its blocks are here, and otherwise 0. Each round is
  /// returned once.
  int takeReadyRound() {
    if (nextDistance_ >= ranks() || contiguous_ < lengthOf(nextDistance_)) return 0;
    return std::exchange(nextDistance_, 2 * nextDistance_);
  }

  /// Passes a round's messages to `send`. Does nothing unless takeReadyRound() has returned `distance`.
  void sendRound(int distance, const Send& send) const {
    if (!std::has_single_bit(static_cast<unsigned>(distance)) || distance >= nextDistance_) return;
    ControlMessage message{.kind = ControlMessage::Kind::blocks, .origin = rank_, .number = number_};
    for (int ahead = 0; ahead < lengthOf(distance);) {
      append(blocks_[ahead++], message.body);
      if (message.body.size() < kFullBodyBytes && ahead < lengthOf(distance)) continue;
      send(message);
      message.origin = (rank_ + ahead) % ranks();
      message.body.clear();
    }
  }

 private:
  /// A message takes no further block once it is this long.
  static constexpr size_t kFullBodyBytes = size_t{32} * 1024;
  static_assert(kFullBodyBytes + sizeof(uint32_t) + kMaxBlockBytes <= ControlMessage::maxBodyBytes(1));

  [[nodiscard]] int ranks() const { return static_cast<int>(blocks_.size()); }
  [[nodiscard]] int aheadOf(int rank) const { return rank - rank_ + (rank < rank_ ? ranks() : 0); }
  [[nodiscard]] int lengthOf(int distance) const { return std::min(distance, ranks() - distance); }

  uint64_t number_;
  int rank_;
  std::list<Bytes> bodies_;
  std::vector<Block> blocks_;  ///< Entry i is the block of rank + i, and points nowhere until that has arrived.
  int contiguous_ = 0;         ///< How many entries at the front of `blocks_` have arrived.
  int nextDistance_ = 1;       ///< Of the first round that has not been sent.
};

}  // namespace braid
