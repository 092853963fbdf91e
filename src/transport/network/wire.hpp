// A wire carries frames to some of a rank's peers. One thread at a time uses it, and none of its functions waits.
#pragma once

#include <memory>

#include "bootstrap/socket.hpp"
#include "transport/network/network_links.hpp"

namespace braid {

class Wire {
 public:
  /// What a wire needs of the proxy.
  class Owner {
   public:
    virtual ~Owner() = default;
    /// Asks for one of the connections with a peer. It comes through adopt(), unless the peer is out of reach.
    virtual void connect(int peer, int stripe) = 0;
    /// Says that a connection has ended, after all that came through it was delivered.
    virtual void disconnected(int peer, const std::string& cause) = 0;
  };

  virtual ~Wire() = default;

  /// Takes a connection that either end has asked for.
  virtual void adopt(int peer, int stripe, Socket socket) = 0;
  /// Sends parcels that are all for one peer. If `source` is given, the last one's payload is there and not yet in its
  /// place, and is free again on return.
  virtual void send(std::span<const NetworkLinks::Parcel> parcels, const std::byte* source) = 0;
  /// Forgets what waits to be sent to a peer.
  virtual void abandon(int peer) = 0;
  /// Returns whether anything has moved. Throws if a peer sends what it may not.
  virtual bool progress() = 0;
  /// Whether all that was sent would still go out if this thread stopped.
  [[nodiscard]] virtual bool isFlushed() const = 0;
  /// Whether something for this peer keeps isFlushed() false.
  [[nodiscard]] virtual bool hasBacklog(int peer) const = 0;
  /// Adds what to poll before the next progress(). Returns false if that should come at once.
  virtual bool watch(std::vector<pollfd>& watched) = 0;
  /// Ends sending. Returns a measure, 0 at the end, of what the peers' hosts have yet to confirm. It may be repeated.
  virtual size_t finish() = 0;
};

/// `stripes` is the most connections with one peer.
std::unique_ptr<Wire> makeTcpWire(Wire::Owner& owner, NetworkLinks& links, int ranks, int stripes);

}  // namespace braid
