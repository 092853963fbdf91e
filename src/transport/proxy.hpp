// The proxy, as in NCCL, is the host code that moves a rank's data to and from other hosts. A network link has slots
// and a credit at both ends, and the proxy copies them across. It knows no algorithm: each slot says how many bytes it
// holds, and slots are accepted before any receive is posted.
//
//   executor -> slots -> proxy ======= TCP or UCX ======> proxy -> slots -> executor
//            <- credit <-      <=========================       <- credit <-
//
// On a GPU rank, kernels fill the slots and the proxy's thread polls for them. On a CPU rank, the thread that makes a
// call (the caller) does the proxy's work itself through send() and drive(), and the proxy's thread covers only the
// time between calls.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "algorithm/wiring.hpp"
#include "base/error.hpp"
#include "protocol/connection_state.hpp"
#include "protocol/link.hpp"

namespace braid {

/// The kind of memory that holds the slots of network links.
enum class SlotMemory : uint8_t {
  host,   ///< Host memory that the executor reaches at the same address; pinned, for a GPU.
  device  ///< GPU memory that a NIC can reach.
};

class Proxy {
 public:
  /// The executor's callbacks, which the proxy's thread may use until close().
  struct Hooks {
    /// Whether a kernel may still fill or free slots. It must be true from before wake() until that kernel has ended.
    /// Only an executor that never calls drive() sets this hook.
    std::function<bool()> kernelsRun;
    /// Called when the thread has delivered slots or credits.
    std::function<void()> delivered;
    /// Makes what a NIC wrote into SlotMemory::device visible to running kernels.
    std::function<void()> flushDeviceWrites;
  };

  virtual ~Proxy() = default;

  /// Whether the links with this peer are network links.
  [[nodiscard]] virtual bool carries(int peer) const = 0;
  /// The executor's end of a network link.
  [[nodiscard]] virtual Link link(const Terminal& near, Direction direction) const = 0;

  /// Starts the thread. Call it once, before any call runs.
  virtual void start(Hooks hooks) = 0;
  /// Makes the thread check Hooks::kernelsRun again. This takes no lock, and makes a system call only if the thread is
  /// asleep.
  virtual void wake() = 0;
  /// Sends what is still queued, for a bounded time, and ends the thread. The hooks are not used afterwards, but the
  /// slots stay valid until the proxy is destroyed. Calling close() again is harmless.
  virtual void close() = 0;

  /// The state of the connections with a peer. Any thread may call this.
  [[nodiscard]] virtual ConnectionState stateOf(int peer) const = 0;
  /// The error that has stopped the proxy, or null. A wait for a peer may never show such an error, so it must be
  /// polled. Any thread may call this.
  [[nodiscard]] virtual const Error* failure() const = 0;

  /// Sends `payload` as the link's next slot. The link must have a free slot, and `payload` may be reused on return.
  virtual void send(const Link& link, uint64_t header, std::span<const std::byte> payload) = 0;
  /// Sends and receives what it can without blocking, on the caller's thread. Returns whether anything moved.
  virtual bool drive() = 0;
  /// Sends the credits that cannot wait, and returns whether everything sent so far has left this process.
  virtual bool flush() = 0;
  /// The peers that flush() is waiting for.
  [[nodiscard]] virtual std::vector<int> backloggedPeers() = 0;
  /// Lets the proxy's thread take over at once, because the caller is about to sleep.
  virtual void handOver() = 0;
};

}  // namespace braid
