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

#include <algorithm>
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

/// How far the slots that a rank has sent to one peer have come. The counts include the frames' headers.
struct DeliveryState {
  /// What may yet become of the unacknowledged bytes. Of several connections' outlooks, the last in this list counts.
  enum class Outlook : uint8_t {
    unknown,     ///< They have left this host, and the connection has ended abruptly: they may have arrived.
    underWay,    ///< Their connection is open.
    connecting,  ///< Their connection has yet to be made.
    lost         ///< They will never arrive.
  };

  uint64_t sent = 0;
  uint64_t acknowledged = 0;  ///< What the peer gets even if this process ends now.
  Outlook outlook = Outlook::unknown;

  /// Includes another connection with the same peer.
  void add(const DeliveryState& part) {
    sent += part.sent;
    acknowledged += part.acknowledged;
    if (part.acknowledged < part.sent) outlook = std::max(outlook, part.outlook);
  }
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
  };

  virtual ~Proxy() = default;

  /// Whether the links with this peer are network links.
  [[nodiscard]] virtual bool carries(int peer) const = 0;
  /// The executor's end of a network link.
  [[nodiscard]] virtual Link link(const Terminal& near, Direction direction) const = 0;

  /// The pool (protocol/slot_pool.hpp) for the sends to a peer or for those from it. It is the same for all peers that
  /// have one, and empty for the others.
  [[nodiscard]] virtual std::span<std::byte> pool(int peer, Direction direction) const = 0;

  /// Starts the thread. Call it once, before any call runs.
  virtual void start(Hooks hooks) = 0;
  /// Makes the thread check Hooks::kernelsRun again. This takes no lock, and makes a system call only if the thread is
  /// asleep.
  virtual void wake() = 0;
  /// Ends the thread and the connections at once, which loses what is unacknowledged. The hooks are not used
  /// afterwards, but the slots stay valid until the proxy is destroyed. Calling close() again is harmless.
  virtual void close() = 0;

  /// Prepares for deliveryTo(): sends the slots that are filled, acknowledges what has arrived, and leaves the rest to
  /// the proxy's thread. The proxy stays usable. Any thread may call this and the next function, even in a signal
  /// handler's call of exit(): they throw if the proxy's lock stays taken.
  virtual void startDelivery() = 0;
  /// Call it repeatedly, since the first call may only ask the peer. After close(), nothing counts as sent.
  [[nodiscard]] virtual DeliveryState deliveryTo(int peer) = 0;

  /// For the process's exit, in which UCX shuts down: keeps the proxy's thread out of UCX until the proxy is next used.
  /// The thread that uses it then first calls `onResume`.
  virtual void pause(void (*onResume)()) = 0;
  [[nodiscard]] virtual bool isPaused() const = 0;

  /// The state of the connections with a peer. Any thread may call this.
  [[nodiscard]] virtual ConnectionState stateOf(int peer) const = 0;
  /// Says that a peer is gone, so that a dial to it that fails is not tried again. Any thread may call this.
  virtual void stopDialling(int peer) = 0;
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
