// Finds the frames in a stream of bytes from one peer, however it is cut.
#pragma once

#include <algorithm>
#include <cstring>

#include "transport/network/network_links.hpp"

namespace braid {

class FrameReader {
 public:
  FrameReader(NetworkLinks& links, int peer) : links_(links), peer_(peer) {}

  /// Where the stream's next bytes belong, if it is inside a payload. They can be put there with no copy.
  [[nodiscard]] std::span<std::byte> landing() const { return landing_; }

  /// Takes note of bytes that were put there.
  void landed(size_t bytes) {
    landing_ = landing_.subspan(bytes);
    if (!landing_.empty() || received_ < sizeof frame_) return;
    links_.deliver(frame_);
    received_ = 0;
  }

  /// Throws on a frame that the peer may not send.
  void read(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const bool isPayload = received_ == sizeof frame_;
      const auto room = isPayload ? landing_ : std::as_writable_bytes(std::span(&frame_, 1)).subspan(received_);
      const size_t taken = std::min(room.size(), bytes.size());
      std::memcpy(room.data(), bytes.data(), taken);
      bytes = bytes.subspan(taken);
      if (!isPayload) received_ += taken;
      if (!isPayload && received_ == sizeof frame_) landing_ = links_.admit(peer_, frame_);
      landed(isPayload ? taken : 0);
    }
  }

 private:
  NetworkLinks& links_;
  int peer_;
  Frame frame_;
  size_t received_ = 0;  ///< Of the frame itself.
  std::span<std::byte> landing_;
};

}  // namespace braid
