// One end of the plugin connection that carries a peer's payloads between the two ranks' pools
// (protocol/slot_pool.hpp). Their headers travel on the pair's frame stream. Only a frame tells where its payload is to
// land, so unlike a slot stream's, a receive is posted once its frame has come.
#pragma once

#include "transport/network/frame.hpp"
#include "transport/network/plugin/plugin_connection.hpp"

namespace braid {

class PoolStream {
 public:
  PoolStream(const PluginAccess& access, Direction direction, std::span<std::byte> pool, SlotMemory kind,
             const Frame& first)
      : connection_(access, first.channel, direction, pool, kind) {}

  void add(const Frame& frame, std::span<std::byte> payload) { messages_.push_back({frame, payload}); }

  /// Calls `onEnd(frame, bytes)` for each message that has been sent or received, and returns whether anything moved.
  template <class OnEnd>
  bool advance(bool mayPost, OnEnd onEnd) {
    bool moved = false;
    while (mayPost && openRequests() < messages_.size() && connection_.post(messages_[openRequests()].payload))
      moved = true;
    for (std::optional<size_t> bytes; (bytes = connection_.complete()); moved = true) {
      const Frame frame = messages_.front().frame;
      messages_.pop_front();
      onEnd(frame, *bytes);
    }
    return moved;
  }

  [[nodiscard]] bool isIdle() const { return messages_.empty(); }
  [[nodiscard]] PluginConnection& connection() { return connection_; }
  [[nodiscard]] size_t openRequests() const { return connection_.openRequests(); }

 private:
  struct Message {
    Frame frame;
    std::span<std::byte> payload;
  };

  std::deque<Message> messages_;  ///< Those that have not ended, oldest first.
  PluginConnection connection_;
};

}  // namespace braid
