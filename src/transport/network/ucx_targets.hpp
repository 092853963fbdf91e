// What two ranks tell each other so that each can write into the other's slots through UCX, without the other's CPU.
// These messages follow the worker's address on their side channel:
//
//   1. the addresses, from NetworkLinks::targetsFor()
//   2. UCX's remote key for the Simple areas
//   3. its key for the pool
//
// A key is empty if its memory must not be written.
#pragma once

#include "transport/network/network_links.hpp"
#include "transport/network/side_channel.hpp"
#include "transport/network/ucx_context.hpp"

namespace braid {

/// Where to write at one peer. It must outlive the puts to that peer, and be reset before the worker is destroyed.
class UcxTargets {
 public:
  static void offer(SideChannel& channel, const Ucx::Context& context, std::span<const uint64_t> addresses,
                    const Ucx::Context::Registration& areas, const Ucx::Context::Registration& pool) {
    channel.send(std::as_bytes(addresses));
    for (const auto* memory : {&areas, &pool}) channel.send(context.remoteKeyOf(*memory));
  }

  [[nodiscard]] bool isComplete() const { return messages_ == 1 + keys_.size(); }

  /// Takes the peer's next message. Without an endpoint the keys are dropped.
  void take(std::span<const std::byte> message, int peer, NetworkLinks& links, const Ucx::Context& context,
            ucp_ep_h endpoint) {
    if (messages_++ == 0) {
      std::vector<uint64_t> addresses(message.size() / sizeof(uint64_t));
      std::memcpy(addresses.data(), message.data(), addresses.size() * sizeof(uint64_t));
      links.aimAt(peer, addresses);
    } else if (endpoint != nullptr && !message.empty()) {
      keys_[messages_ - 2] = context.unpackKey(endpoint, message);
    }
  }

  /// Null if the frame's payload cannot be written.
  [[nodiscard]] ucp_rkey_h keyFor(const OutgoingFrame& outgoing) const {
    return outgoing.target != 0 ? keys_[isPooled(outgoing.frame) ? 1 : 0].get() : nullptr;
  }

  void reset() { keys_ = {}; }

 private:
  std::array<Ucx::Context::RemoteKey, 2> keys_;
  size_t messages_ = 0;
};

}  // namespace braid
