// The proxy carries the slots of a rank's relayed links to and from other hosts. It knows no algorithm: slots carry
// their length, and it accepts them before a receive is posted.
//
// A GPU rank's kernels fill the slots, and the proxy's thread finds them. A CPU rank's caller does the work itself
// while it is in a call, through send() and drive(), and leaves only the time between calls to the thread.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "algorithm/wiring.hpp"
#include "base/error.hpp"
#include "protocol/link.hpp"

namespace braid {

/// Where a device's relayed slots lie.
enum class SlotMemory : uint8_t {
  host,   ///< Host memory that the executor reaches at the same address; pinned, for a GPU.
  device  ///< GPU memory that a NIC can reach.
};

class Proxy {
 public:
  /// Called on the proxy's thread, which holds none of its locks meanwhile.
  class Observer {
   public:
    virtual ~Observer() = default;
    /// All that will ever come from this rank is in its slots. `cause` is empty if peerLeft() said that it had left,
    /// and else says how its connection broke. It comes once for a rank.
    virtual void peerDrained(int rank, const std::string& cause) = 0;
    /// A peer cannot be reached or sent nonsense, or this rank has run out of something.
    virtual void networkFailed(const Error& error) = 0;
  };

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

  /// Each is called once, before any call runs, in either order. The thread starts with start().
  virtual void start(Hooks hooks) = 0;
  virtual void reportTo(Observer& observer) = 0;

  /// Makes the thread look at kernelsRun again. It takes no lock, and makes a system call only if the thread sleeps.
  virtual void wake() = 0;
  /// Word that a rank has left can overtake its last data, so peerDrained() follows once that is in. It never blocks.
  virtual void peerLeft(int rank) = 0;
  /// Sends what is left, for a bounded time, and ends the thread. Neither hooks nor observer are used afterwards.
  /// The slots stay until the proxy is destroyed. It may be called again.
  virtual void close() = 0;

  /// Sends the link's next slot from `payload`, which is free again on return. The link must have room.
  virtual void send(const Link& link, uint64_t header, std::span<const std::byte> payload) = 0;
  /// Says that the link's credit was just stored.
  virtual void release(const Link& link) = 0;
  /// Moves what can move now, on the caller's thread. Returns whether anything did.
  virtual bool drive() = 0;
  /// Returns what credits are due, and says whether all that was sent has left this process.
  virtual bool flush() = 0;
  /// Lets the thread take over at once, as the caller is about to sleep.
  virtual void handOver() = 0;
};

}  // namespace braid
