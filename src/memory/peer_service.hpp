// A GPU rank's server for the other ranks of its host: a Unix socket, and a thread that sleeps on it. The thread lets a
// peer have a buffer mapped here whatever this rank's own threads are doing. Each request is one connection.
#pragma once

#include <thread>

#include "memory/service_address.hpp"

namespace braid::gpu {

class PeerService {
 public:
  struct Request {
    enum class Kind : uint8_t {
      map,          ///< The sender passes its memory's descriptor, and is told the address at which that was mapped.
      unmap,        ///< The sender has deregistered a buffer. There is no reply.
      remap,        ///< As map, after a suspend: the memory goes where it was.
      mapForeign,   ///< As map, but the sender passes a ForeignMemory.
      closeLegacy,  ///< As unmap, with a byte for a reply once the memory is closed.
      doorbellPage  ///< The reply is the descriptor of a StreamBarrier's doorbell page.
    };

    Kind kind = Kind::map;
    int32_t rank = 0;     ///< The sender's place in its WindowTeam.
    uint64_t serial = 0;  ///< Identifies one of the sender's registrations.
    uint64_t window = 0;  ///< The window's number, counted from 1; 0 for a plain buffer.
    uint64_t bytes = 0;   ///< The size of the memory whose descriptor follows; 0 if none follows.
  };

  using Handler = std::function<void(const Request&, const Socket&)>;
  /// Deferred work, which the thread runs after each request and each wake(). While it returns true, for "unfinished",
  /// the thread runs it again every 2 ms.
  using Cleanup = std::function<bool()>;

  /// How long a rank waits for a peer's service. The peer may be stopped, or its service blocked inside CUDA.
  static constexpr Seconds kTimeout{5};

  /// Starts to listen at once, but requests are queued until start().
  PeerService();
  ~PeerService() { stop(); }

  [[nodiscard]] ServiceAddress address() const { return {listener_->address(), secret_}; }
  /// Connects to a peer's service and sends the request. The rest of the exchange uses the returned socket.
  static Socket ask(const ServiceAddress& peer, const Request& request, const Deadline& deadline);

  void start(Handler handler, Cleanup cleanup);
  /// Makes the thread run its cleanup. Never blocks.
  void wake() const { waker_.wake(); }
  /// Ends the thread. Requests then wait until refuseAll(), which must not come sooner.
  void stop();
  void refuseAll() { listener_.reset(); }

 private:
  void serve(const Handler& handler, const Cleanup& cleanup);

  const Secret secret_;
  std::unique_ptr<Listener> listener_;
  Waker waker_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace braid::gpu
