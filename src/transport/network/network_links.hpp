// A rank's links to other hosts: their memory, and the turning of slots into frames and back. It does no I/O.
//
// Each end of such a link has slots and a credit of its own, so to the executor the proxy looks like a peer that shares
// memory. Only the receiver of a frame checks it, and nothing in one is trusted.
#pragma once

#include <span>

#include "algorithm/wiring.hpp"
#include "plan/machine.hpp"
#include "protocol/link.hpp"
#include "transport/network/frame.hpp"

namespace braid {

class NetworkLinks {
 public:
  struct Parcel {
    int peer;
    Frame frame;
    std::span<std::byte> payload;  ///< It stays as it is until the peer has returned the slot's credit.
  };

  /// The channels that are `index` modulo `count`.
  struct ChannelSubset {
    int index;
    int count;
  };

  /// `remote` is indexed by rank. Without `takesLl`, slots have room only for Simple.
  NetworkLinks(const Machine& machine, const Wiring& wiring, int rank, const std::vector<bool>& remote, bool takesLl,
               ChannelSubset channels = {0, 1});

  /// Headers, credits and LL areas, which processors must reach.
  [[nodiscard]] size_t lineBytes() const { return lineBytes_; }
  [[nodiscard]] size_t bulkBytes() const { return bulkBytes_; }
  /// Takes that much zeroed memory. Call it once, before all that follows.
  void place(std::byte* lines, std::byte* bulk, uint64_t firstSequence);

  /// Its peer is -1 if there is no such link.
  [[nodiscard]] Link link(const Terminal& near, Direction direction) const;

  /// Adds the slots that the executor has filled.
  void collectFilled(std::vector<Parcel>& parcels);
  /// For a slot that the executor sends itself; the payload is the slot's area, which it has not filled.
  Parcel wrap(const Link& link, uint64_t header, uint32_t bytes);
  /// Adds the credits that a peer is owed. They cost nothing beside its data.
  void collectCredits(int peer, std::vector<Parcel>& parcels);
  /// Adds those of links that have used more than half their slots, and so cannot wait for data to join.
  void collectPressingCredits(std::vector<Parcel>& parcels);

  /// Where the frame's payload must go. Throws unless the peer may send this frame now.
  std::span<std::byte> admit(int peer, const Frame& frame);
  /// Shows an admitted frame to the executor, once its payload is there.
  void deliver(const Frame& frame);

 private:
  struct End {
    Link link;  ///< Its sequence counts the slots sent or admitted, and its creditSeen those credited.
    Terminal far{};
    size_t lineOffset = 0;
    size_t bulkOffset = 0;
    PerProtocol<uint32_t> capacity{};
    uint32_t occupied = 0;  ///< A bit for each slot that was admitted and is not yet credited.
    bool isOwed = false;
    bool isPressing = false;
  };

  [[nodiscard]] uint32_t find(size_t route, int channel, uint32_t port, Direction direction) const;
  End* endOf(const Frame& frame);
  static Parcel parcelFor(const End& end, Frame::Kind kind, uint64_t sequence);
  static void collectCredit(End& end, std::vector<Parcel>& parcels);

  static constexpr uint32_t kNone = UINT32_MAX;

  std::vector<End> ends_;  ///< In the order of their memory.
  /// For each route, by channel, direction and port.
  std::array<std::vector<uint32_t>, kRouteCount> indices_;
  std::array<uint32_t, kRouteCount> ports_{};
  std::vector<uint32_t> outbound_;
  std::vector<std::vector<End*>> owed_;  ///< By peer.
  std::vector<End*> pressing_;
  std::byte* lines_ = nullptr;
  size_t lineBytes_ = 0;
  size_t bulkBytes_ = 0;
};

}  // namespace braid
