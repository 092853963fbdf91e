// The proxy carries the slots of a rank's relayed links to and from other hosts. It knows no algorithm: slots carry
// their length, and it accepts them before a receive is posted.
//
// A GPU rank's kernels fill the slots, and the proxy's thread finds them. A CPU rank's caller does the work itself
// while it is in a call, through send() and drive(), and leaves only the time between calls to the thread.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "algorithm/wiring.hpp"
#include "base/error.hpp"
#include "protocol/connection_state.hpp"
#include "protocol/link.hpp"

namespace braid {

/// Where a device's relayed slots lie.
enum class SlotMemory : uint8_t {
  host,   ///< Host memory that the executor reaches at the same address; pinned, for a GPU.
  device  ///< GPU memory that a NIC can reach.
};

class Proxy {
 public:
  /// What an executor lends the proxy's thread, until close().
  struct Hooks {
    /// Whether a kernel may still fill or free slots. It must hold from before wake() until that kernel has ended.
    /// Set only by executors that never call drive().
    std::function<bool()> kernelsRun;
    /// Called when the thread has delivered slots or credits.
    std::function<void()> delivered;
    /// Makes what a NIC wrote into SlotMemory::device visible to running kernels.
    std::function<void()> flushDeviceWrites;
  };

  virtual ~Proxy() = default;

  [[nodiscard]] virtual bool carries(int peer) const = 0;
  /// The executor's end of a link to a peer that it carries.
  [[nodiscard]] virtual Link link(const Terminal& near, Direction direction) const = 0;

  /// Starts the thread. Call it once, before any call runs.
  virtual void start(Hooks hooks) = 0;
  /// Makes the thread look at kernelsRun again. It takes no lock, and makes a system call only if the thread sleeps.
  virtual void wake() = 0;
  /// Sends what is left, for a bounded time, and ends the thread. The hooks are not used afterwards.
  /// The slots stay until the proxy is destroyed. It may be called again.
  virtual void close() = 0;

  /// Any thread may call these two. A failure is one that no wait for a peer need ever show.
  [[nodiscard]] virtual ConnectionState stateOf(int peer) const = 0;
  [[nodiscard]] virtual const Error* failure() const = 0;

  /// Sends the link's next slot from `payload`, which is free again on return. The link must have room.
  virtual void send(const Link& link, uint64_t header, std::span<const std::byte> payload) = 0;
  /// Moves what can move now, on the caller's thread. Returns whether anything did.
  virtual bool drive() = 0;
  /// Returns what credits are due, and says whether all that was sent has left this process.
  virtual bool flush() = 0;
  /// The peers that flush() is waiting for.
  [[nodiscard]] virtual std::vector<int> backloggedPeers() = 0;
  /// Lets the thread take over at once, as the caller is about to sleep.
  virtual void handOver() = 0;
};

}  // namespace braid
