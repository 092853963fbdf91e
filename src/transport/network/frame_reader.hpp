// Parses the byte stream of one TCP connection into frames, wherever the reads happen to split it.
#pragma once

#include <algorithm>
#include <cstring>

#include "transport/network/network_links.hpp"

namespace braid {

class FrameReader {
 public:
  FrameReader(NetworkLinks& links, int peer) : links_(links), peer_(peer) {}

  /// If the stream is within a payload, the part of the slot that is still to fill. The caller can receive straight
  /// into it, which saves a copy.
  [[nodiscard]] std::span<std::byte> payloadSpace() const { return payloadSpace_; }

  /// Records that `bytes` were written to payloadSpace(), and delivers the frame if it is now complete.
  void commit(size_t bytes) {
    payloadSpace_ = payloadSpace_.subspan(bytes);
    if (!payloadSpace_.empty() || received_ < sizeof frame_) return;
    links_.deliver(frame_);
    received_ = 0;
  }

  /// Parses the stream's next bytes. Throws on a frame that the peer may not send.
  void read(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const bool isPayload = received_ == sizeof frame_;
      const auto room = isPayload ? payloadSpace_ : std::as_writable_bytes(std::span(&frame_, 1)).subspan(received_);
      const size_t taken = std::min(room.size(), bytes.size());
      std::memcpy(room.data(), bytes.data(), taken);
      bytes = bytes.subspan(taken);
      if (!isPayload) received_ += taken;
      if (!isPayload && received_ == sizeof frame_) payloadSpace_ = links_.reserve(peer_, frame_);
      commit(isPayload ? taken : 0);
    }
  }

 private:
  NetworkLinks& links_;
  int peer_;
  Frame frame_;
  size_t received_ = 0;  ///< How many bytes of `frame_` have arrived.
  std::span<std::byte> payloadSpace_;
};

}  // namespace braid
