// A rank's network links: the layout of their memory, and the conversion of slots to frames and back. This class does
// no I/O.
//
// Both ends of a network link have their own slots and credit, so to the executor the proxy looks like a peer that
// shares memory. The receiver of a frame trusts nothing in it, and checks every field before it stores a byte.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>

#include "algorithm/wiring.hpp"
#include "base/deadline.hpp"
#include "plan/machine.hpp"
#include "protocol/slot_pool.hpp"
#include "transport/network/frame.hpp"

namespace braid {

/// Whether the frame's payload lies in a buffer of a pool, at both ends.
inline bool isPooled(const Frame& frame) {
  return frame.kind == Frame::Kind::slot && frame.route == indexOf(Route::pair) &&
         (frame.header & kPooledHeaderBit) != 0;
}

class NetworkLinks {
 public:
  /// The channels whose number is `index` modulo `count`: those of one thread of a proxy pool.
  struct ChannelSubset {
    int index;
    int count;
  };

  /// `remote` says for each rank whether it is reached over the network. Without `takesLl`, slots have only a Simple
  /// area. `onDevice`, unless it is empty, says for each rank whether the Simple areas for it lie in GPU memory.
  NetworkLinks(const Machine& machine, const Wiring& wiring, int rank, const std::vector<bool>& remote, bool takesLl,
               ChannelSubset channels = {0, 1}, const std::vector<bool>& onDevice = {});

  /// The size of the headers, credits and LL areas, which both the proxy and the executor must be able to access.
  [[nodiscard]] size_t lineBytes() const { return lineBytes_; }
  /// The size of the Simple areas in host memory, and of those in GPU memory.
  [[nodiscard]] size_t bulkBytes() const { return bulkBytes_; }
  [[nodiscard]] size_t deviceBytes() const { return deviceBytes_; }
  /// Gives the links zeroed memory of those three sizes. Call it once, before any function below.
  void place(std::byte* lines, std::byte* bulk, uint64_t firstSequence, std::byte* deviceBulk = nullptr);

  /// Gives the memory of the machine's two network pools, which all of a rank's proxy threads share.
  void placePools(std::byte* pools) { pools_ = pools; }
  [[nodiscard]] std::span<std::byte> pool(Direction direction) const;

  /// For one-sided writes: the addresses of the pool for receives, and of the Simple areas of each link from the peer.
  [[nodiscard]] std::vector<uint64_t> targetsFor(int peer) const;
  /// Takes the peer's targetsFor() this rank. Throws if they do not match the links.
  void aimAt(int peer, std::span<const uint64_t> targets);

  /// The executor's end of a link. Its peer is -1 if there is no such link.
  [[nodiscard]] Link link(const Terminal& near, Direction direction) const;

  /// Adds a frame for each slot that the executor has filled since the last call.
  void collectFilled(std::vector<OutgoingFrame>& frames);
  /// The same for the links that were active lately, and for a few of the others in turn. So a pass stays short however
  /// many links a rank has, and repeated passes miss no slot.
  void collectFromActive(std::vector<OutgoingFrame>& frames);
  /// The frame for a slot that a CPU caller sends straight from its own buffer. The frame's payload is the slot's area,
  /// still unfilled, into which a wire copies what it cannot send at once.
  OutgoingFrame frameForCaller(const Link& link, uint64_t header, uint32_t bytes);
  /// Adds all credits that are owed to a peer. Call it before sending data there, which they join at almost no cost.
  void collectCredits(int peer, std::vector<OutgoingFrame>& frames);
  /// Adds the credits that cannot wait for data to travel with: those of links that have more than half their slots in
  /// use, and on a GPU's wire those of large slots.
  void collectUrgentCredits(std::vector<OutgoingFrame>& frames);

  /// Checks a received frame, reserves its slot, and returns where its payload must go. Throws unless the peer may send
  /// this frame now.
  std::span<std::byte> reserve(int peer, const Frame& frame);
  /// Publishes a frame to the executor, with a release store, once reserve() has accepted it and its payload is in
  /// place.
  void deliver(const Frame& frame);
  /// Under Machine::networkDelay, deliver() only queues a frame. This publishes those that are due by `now`.
  void releaseDelayed(Clock::time_point now);
  [[nodiscard]] bool holdsDelayed() const { return !delayed_.empty(); }

 private:
  struct LinkState {
    /// `link.sequence` counts the slots sent or reserved, and `link.creditSeen` those whose credits were returned.
    Link link;
    Terminal far{};
    size_t lineOffset = 0;
    size_t bulkOffset = 0;
    PerProtocol<uint32_t> capacity{};
    bool isOnDevice = false;   ///< Whether `bulkOffset` is into GPU memory.
    uint32_t occupied = 0;     ///< A bit for each slot that is reserved and not yet credited.
    uint32_t pooled = 0;       ///< Likewise, for those that lie in a pool.
    Grant grant;               ///< The last that was passed to the sender.
    uint64_t target = 0;       ///< The address of the Simple areas at the receiver, or 0.
    bool isOwed = false;       ///< Whether the link is in `owed_`.
    bool isUrgent = false;     ///< Whether the link is in `urgent_`.
    bool isStreaming = false;  ///< Whether its last slot suggests that the sender will need each credit.
    uint64_t activeUntil = 0;  ///< The last pass in which it is in `active_`.
  };

  [[nodiscard]] uint32_t find(size_t route, int channel, uint32_t port, Direction direction) const;
  LinkState* stateOf(const Frame& frame);
  void publish(const Frame& frame);
  static OutgoingFrame frameFor(const LinkState& state, Frame::Kind kind, uint64_t sequence);
  /// Points the frame at the Simple area of `link`'s slot, at both ends.
  static void useOwnArea(const LinkState& state, const Link& link, OutgoingFrame& outgoing);
  /// Returns whether the link had a filled slot, or has no room and so will have one soon.
  bool collectSlots(LinkState& state, std::vector<OutgoingFrame>& frames);
  /// The place of the link's slot within a pool. Empty unless there is such a buffer, and the payload fits.
  [[nodiscard]] std::optional<size_t> offsetInPool(const Link& link, uint64_t buffer, const Frame& frame) const;
  static void collectCredit(LinkState& state, std::vector<OutgoingFrame>& frames);

  static constexpr uint32_t kNone = UINT32_MAX;

  std::vector<LinkState> states_;  ///< In order of address.
  /// For each route, the index into `states_` or kNone, by port, channel and direction.
  std::array<std::vector<uint32_t>, kRouteCount> indices_;
  /// For each route, where each port starts in those, and then their count. Ports have unlike numbers of channels.
  std::array<std::vector<uint32_t>, kRouteCount> firstOfPort_;
  std::vector<uint32_t> active_;  ///< The part of `outbound_` that each pass looks at.
  size_t nextIdle_ = 0;           ///< Where in `outbound_` the next pass goes on.
  uint64_t passes_ = 0;
  bool creditsStreams_;
  Clock::duration delay_;
  std::deque<std::pair<Clock::time_point, Frame>> delayed_;  ///< Each with the time when it is due.
  std::vector<uint32_t> outbound_;                           ///< The indices of the links on which this rank sends.
  std::vector<std::vector<LinkState*>> owed_;  ///< By peer, the links with slots that are not yet credited.
  std::vector<LinkState*> urgent_;             ///< The links that collectUrgentCredits() has to look at.
  SlotPool poolSize_;
  std::byte* pools_ = nullptr;
  std::map<int, uint64_t> poolTargets_;  ///< By peer, the address of its pool for receives.
  std::byte* lines_ = nullptr;
  size_t lineBytes_ = 0;
  size_t bulkBytes_ = 0;
  size_t deviceBytes_ = 0;
};

}  // namespace braid
