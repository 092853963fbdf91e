// The two ends of the plugin connection that carries one link's Simple payloads from slot to slot, with no copy. Their
// headers travel on the pair's frame stream.
//
// A plugin's receiver must say where a message is to land before it is sent, and messages meet receives in order. So
// the receiver keeps a receive posted on the Simple area of each free slot, in the order of the link's sequence. A slot
// that carried no Simple payload leaves its receive unused, and before its next payload the sender uses up those in
// the way with empty messages. Both ends work out their number from the sequence numbers of the payloads:
//
//   message    data   data   empty   empty   empty   data
//   area       0      1      2       3       0       1
//   slot       8      9                              21
//
// This link has 4 areas, and slots 10 to 20 used LL. Slot 21 lies in area 1, so three receives were in its way.
//
// The stream ends with one more empty message for each slot, so that no receive stays open.
#pragma once

#include "protocol/link.hpp"
#include "transport/network/frame.hpp"
#include "transport/network/plugin/plugin_connection.hpp"

namespace braid {

inline void requireAnnouncedSize(int peer, const Frame& frame, size_t bytes) {
  if (bytes != frame.bytes)
    fail(ncclRemoteError, "rank {} announced {} bytes, and the network plugin brought {}", peer, frame.bytes, bytes);
}

/// What both ends have: a link's Simple areas, its connection, and the messages that the frames have called for.
class SlotStream {
 public:
  /// `first` is the stream's first frame, which must then be added like the others.
  SlotStream(const PluginAccess& access, const Link& link, Direction direction, SlotMemory kind, const Frame& first)
      : link_(link),
        next_(first.sequence),
        connection_(access, first.channel, direction, {link.bulk, size_t{link.bulkStride} * link.slots}, kind) {}

  /// Adds a frame's payload. Frames must come in the order of their sequence numbers.
  void add(const Frame& frame) {
    addEmpty((frame.sequence - next_) % link_.slots);
    messages_.push_back(frame);
    next_ = frame.sequence + 1;
  }
  /// Nothing may be added afterwards.
  void end() {
    addEmpty(link_.slots);
    hasEnded_ = true;
  }

  [[nodiscard]] bool isIdle() const { return messages_.empty(); }
  [[nodiscard]] PluginConnection& connection() { return connection_; }
  [[nodiscard]] size_t openRequests() const { return connection_.openRequests(); }

 protected:
  [[nodiscard]] std::span<std::byte> area(uint32_t sequence, size_t bytes) const {
    return {link_.bulk + size_t{sequence % link_.slots} * link_.bulkStride, bytes};
  }

  Link link_;
  uint32_t next_;               ///< The sequence number after the last that was added. Like a frame's, it wraps.
  std::deque<Frame> messages_;  ///< Those that have not ended, oldest first. An empty one has only a sequence number.
  bool hasEnded_ = false;

 private:
  void addEmpty(uint32_t count) {
    for (; count > 0; --count) messages_.push_back({.sequence = next_++});
  }

  PluginConnection connection_;
};

class SlotSender : public SlotStream {
 public:
  SlotSender(const PluginAccess& access, const Link& link, SlotMemory kind, const Frame& first)
      : SlotStream(access, link, Direction::out, kind, first) {}

  /// Returns whether anything moved.
  bool advance() {
    bool moved = false;
    while (connection().openRequests() < messages_.size()) {
      const Frame& next = messages_[connection().openRequests()];
      if (!connection().post(area(next.sequence, next.bytes))) break;
      moved = true;
    }
    for (; connection().complete(); moved = true) messages_.pop_front();
    return moved;
  }
};

class SlotReceiver : public SlotStream {
 public:
  SlotReceiver(const PluginAccess& access, const Link& link, SlotMemory kind, const Frame& first)
      : SlotStream(access, link, Direction::in, kind, first) {}

  /// Calls `deliver` with each frame whose payload has arrived, and returns whether anything moved. A receive is looked
  /// at only once its frame has come, so an idle link costs the plugin nothing.
  template <class Deliver>
  bool advance(bool mayPost, Deliver deliver) {
    bool moved = false;
    while (!messages_.empty()) {
      const std::optional<size_t> bytes = connection().complete();
      if (!bytes) break;
      const Frame frame = messages_.front();
      messages_.pop_front();
      requireAnnouncedSize(link_.peer, frame, *bytes);
      if (frame.bytes > 0) deliver(frame);
      moved = true;
    }
    while (mayPost && postReceive()) moved = true;
    return moved;
  }

 private:
  bool postReceive() {
    const size_t open = connection().openRequests();
    if (open == link_.slots) return false;
    if (open < messages_.size()) {
      // The sender had a credit for an announced payload, so its area is free. An empty message needs no area.
      return connection().post(area(messages_[open].sequence, messages_[open].bytes));
    }
    // A plugin may write anywhere in a receive's memory, so the area's last payload must have been used. The acquire
    // pairs with the executor's release of the slot.
    const auto sequence = static_cast<uint32_t>(next_ + open - messages_.size());
    const auto ahead = static_cast<int32_t>(sequence - static_cast<uint32_t>(loadAcquire(*link_.credit)));
    return !hasEnded_ && ahead < link_.slots && connection().post(area(sequence, link_.bulkStride));
  }
};

}  // namespace braid
