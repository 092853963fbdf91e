// The two ends of the plugin connection that carries frames from one rank to another. Frames are packed into a ring of
// small messages, for all of which the receiver keeps receives posted. A payload may continue in the next message; a
// frame's header is never split.
//
// A plugin cannot cancel a receive, and takes it badly if a connection is closed with one open. So the sender ends the
// stream with an empty message for each place of the ring, after which the receiver posts nothing anew.
#pragma once

#include "transport/network/network_links.hpp"
#include "transport/network/plugin/plugin_connection.hpp"

namespace braid {

/// Set in Frame::protocol when the payload does not follow the header, but comes on its link's SlotStream.
constexpr uint8_t kPayloadApart = 0x80;

/// The memory of a stream's messages, and its connection.
class MessageRing {
 public:
  static constexpr size_t kMessages = 16;
  /// Room for the largest inline Simple payload with its header and some credits. It bounds the memory for each peer.
  static constexpr size_t kMessageBytes = 8 * kKiB;

  MessageRing(const PluginAccess& access, Direction direction);

  [[nodiscard]] PluginConnection& connection() { return connection_; }
  [[nodiscard]] const PluginConnection& connection() const { return connection_; }

 protected:
  [[nodiscard]] std::span<std::byte> message(uint64_t number) const {
    return {memory_.get() + number % kMessages * kMessageBytes, kMessageBytes};
  }

  uint64_t posted_ = 0;  ///< The number of the next message to post.

 private:
  std::shared_ptr<std::byte> memory_;
  PluginConnection connection_;
};

class FrameSender : public MessageRing {
 public:
  explicit FrameSender(const PluginAccess& access) : MessageRing(access, Direction::out) {}

  /// The payload must stay as it is until the frame has left.
  void enqueue(const Frame& frame, std::span<const std::byte> payload);
  /// Nothing may be enqueued afterwards.
  void end() { emptyMessagesLeft_ = kMessages; }
  /// Returns whether anything moved.
  bool advance();

  [[nodiscard]] bool hasPostedAll() const { return queue_.empty() && packed_ == 0; }
  /// Whether the plugin has finished with every frame that is a slot.
  [[nodiscard]] bool hasSentSlots() const {
    const auto isSlot = [](const Queued& each) { return each.frame.kind == Frame::Kind::slot; };
    return posted_ - connection().openRequests() >= slotsEnd_ && std::ranges::none_of(queue_, isSlot);
  }
  [[nodiscard]] bool isIdle() const { return hasPostedAll() && connection().openRequests() + emptyMessagesLeft_ == 0; }

 private:
  struct Queued {
    Frame frame;
    std::span<const std::byte> payload;  ///< The part that is not packed yet.
    bool isStarted = false;
  };

  void pack();

  std::deque<Queued> queue_;
  size_t packed_ = 0;      ///< The size of the next message, if it is packed and the plugin has yet to take it.
  uint64_t slotsEnd_ = 0;  ///< The number of the message after the last that holds part of a slot.
  size_t emptyMessagesLeft_ = 0;
};

class FrameReceiver : public MessageRing {
 public:
  class Sink {
   public:
    virtual ~Sink() = default;
    /// Checks a frame's header. Returns where the payload that follows it must go, or nothing if that comes apart.
    virtual std::optional<std::span<std::byte>> begin(const Frame& frame) = 0;
    /// The payload that followed the header is in place.
    virtual void finish(const Frame& frame) = 0;
  };

  FrameReceiver(const PluginAccess& access, int peer, Sink& sink)
      : MessageRing(access, Direction::in), peer_(peer), sink_(sink) {}

  /// Returns whether anything moved. With `mayPost`, it also posts receives for the messages that it has read.
  bool advance(bool mayPost);

  /// How many frames have been read whole.
  [[nodiscard]] uint64_t frames() const { return frames_; }
  /// Whether the stream's last frame has been read.
  [[nodiscard]] bool hasEnded() const { return emptyMessages_ > 0; }
  [[nodiscard]] bool isDrained() const { return emptyMessages_ == kMessages; }

 private:
  void read(std::span<const std::byte> bytes);

  int peer_;
  Sink& sink_;
  Frame frame_;
  std::span<std::byte> payloadSpace_;  ///< What is left to fill of the payload of `frame_`.
  uint64_t frames_ = 0;
  size_t emptyMessages_ = 0;
};

}  // namespace braid
