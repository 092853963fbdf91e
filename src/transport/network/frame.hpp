// What travels between hosts: frames, each a slot or a credit for one link.
#pragma once

#include <cstdint>

namespace braid {

struct Frame {
  enum class Kind : uint8_t { slot = 1, credit };

  Kind kind = Kind::slot;
  uint8_t protocol = 0;
  // The recipient's end of the link:
  uint8_t route = 0;
  uint8_t channel = 0;
  uint32_t port = 0;

  uint32_t sequence = 0;  ///< The low bits of the slot's number, or of how many slots have been freed.
  uint32_t bytes = 0;     ///< Of the payload that follows.
  uint64_t header = 0;
};
static_assert(sizeof(Frame) == 24);

}  // namespace braid
