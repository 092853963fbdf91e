// How a long send gets large slots on first use. A rank has a link for the sends of every peer, so those links' own
// Simple areas are small. It also has a pool of a few large buffers, which it lends to the sends that are under way:
//
//   1. The sender starts on the link's own areas.
//   2. The receiver takes a free buffer from its pool, and stores a grant beside the link's credit.
//   3. Once the sender has seen the grant, it puts several chunks into each slot, in that buffer, and marks the
//   headers.
//   4. The receiver frees the buffer after the send's last slot.
//
// Nobody waits for a buffer, so a pool that is used up only leaves a send on its small areas. Headers and credits stay
// the link's own. Kernels take all four steps, so a graph's sends borrow buffers as any others do. A network link has
// slots at both ends, so there the sender also takes a buffer, from a second pool.
#pragma once

#include "protocol/link.hpp"

namespace braid {

/// The mark in the header of a slot that lies in a buffer. A send's digest is its size, which is far below this bit.
constexpr uint64_t kPooledHeaderBit = uint64_t{1} << 63;

/// Lends a buffer to the send that began at one slot of a link.
struct Grant {
  static constexpr int kPlaceBits = 24;
  /// Within a host, `place` is the buffer's offset from the link's Simple areas, in units of this size.
  static constexpr uint32_t kPlaceBytes = 128;

  uint64_t word = 0;

  /// Over a network, `place` is the buffer's number plus 1.
  static BRAID_PORTABLE Grant of(uint64_t firstSequence, uint32_t place) {
    return {firstSequence << kPlaceBits | place};
  }
  /// The grant's word follows the credit's, in the sender's memory. Proxies copy it across a network.
  static BRAID_PORTABLE uint64_t& wordOf(const Link& link) { return link.credit[1]; }

  /// 0 until the link's first grant.
  [[nodiscard]] BRAID_PORTABLE uint32_t place() const { return word & ((1U << kPlaceBits) - 1); }
  [[nodiscard]] BRAID_PORTABLE bool isFor(uint64_t firstSequence) const {
    return place() != 0 && word == of(firstSequence, place()).word;
  }
};

/// In a network link's Link::filling(), the number of the sender's buffer starts at this bit.
constexpr int kFillingBufferShift = 40;

/// The Simple area of the link's slot, in a buffer of the pool.
BRAID_PORTABLE std::byte* pooledArea(std::byte* buffer, const SlotPool& pool, const Link& link) {
  return buffer + static_cast<size_t>(link.slot() * pool.slotBytes(link.slots));
}

}  // namespace braid
