// The unit that travels between hosts. A frame carries one slot, or returns credits, for one network link. It is this
// header followed by `bytes` of payload.
#pragma once

#include <cstdint>
#include <span>

namespace braid {

struct Link;

struct Frame {
  enum class Kind : uint8_t { slot = 1, credit };

  Kind kind = Kind::slot;
  uint8_t protocol = 0;
  // These three name the link, by its end at the rank that receives the frame.
  uint8_t route = 0;
  uint8_t channel = 0;
  uint32_t port = 0;

  uint32_t sequence = 0;  ///< The low bits of the slot's sequence number, or of the count of freed slots.
  uint32_t bytes = 0;     ///< The size of the payload.
  uint64_t header = 0;    ///< The slot's header word (see headerWord()), or with credits the link's last Grant.

  /// What the frame adds to DeliveryState's counts. Credits add nothing, since a rank that leaves owes none.
  [[nodiscard]] uint64_t slotBytes() const { return kind == Kind::slot ? sizeof(Frame) + bytes : 0; }
};
static_assert(sizeof(Frame) == 24);

/// A frame that is ready to send.
struct OutgoingFrame {
  int peer;
  Frame frame;
  std::span<std::byte> payload;  ///< Lies in the slot, so it stays unchanged until the peer returns the slot's credit.
  const Link* link = nullptr;    ///< The sender's end.
  uint64_t target = 0;           ///< The payload's place in the peer's memory, if NetworkLinks::aimAt() has told it.
};

}  // namespace braid
