// One rank's control connections. Nothing here waits for a peer, so a stopped rank holds up no other.
//
// A connection that ends is dialled again, which tells a cut from a death: a dead rank's gate refuses. A silent host is
// found by TCP's own probes, which the kernel answers even for a stopped process.
#pragma once

#include <list>
#include <map>

#include "bootstrap/control_message.hpp"
#include "bootstrap/unique_id.hpp"

namespace braid {

/// Its owner must lock it. Only one thread may call watch() and serve().
class ControlLinks {
 public:
  class Handler {
   public:
    virtual ~Handler() = default;
    /// There is a new connection to the peer. What was sent before it may have been lost.
    virtual void opened(int peer) = 0;
    virtual void received(int peer, ControlMessage message) = 0;
    /// `tried` lists the addresses of a dial that failed.
    virtual void lost(int peer, DepartureKind how, std::string_view tried) = 0;
  };

  ControlLinks(const Secret& secret, int rank, int ranks, Seconds peerTimeout, Handler& handler);

  [[nodiscard]] const AddressList& addressList() const { return listener_.addressList(); }
  void learn(int peer, const AddressList& addressList) { addressLists_[peer] = addressList; }
  /// Dials the peer, unless it is connected, being dialled, or has no known contact.
  void reach(int peer);
  /// Stops dialling a peer that is gone.
  void forget(int peer) { addressLists_[peer].reset(); }

  [[nodiscard]] bool isConnected(int peer) const;
  [[nodiscard]] std::vector<int> connectedPeers() const;
  /// Does nothing if the peer is not connected.
  void send(int peer, std::span<const std::byte> frames);
  /// Whether leaving now could lose what was sent, or leave nobody to tell.
  [[nodiscard]] bool isBusy() const;

  /// Adds what to poll before the next serve(), which takes those entries back, and may shorten the poll's limit.
  void watch(std::vector<pollfd>& watched, std::chrono::milliseconds& limit) const;
  void serve(std::span<const pollfd> polled);
  /// Ends that poll. Any thread may call it, with no lock.
  void wake() const { waker_.wake(); }

 private:
  struct Connection {
    Socket socket;
    int peer = 0;
    Bytes unread;
    Bytes unsent;
  };

  struct Dial {
    Connector connector;
    Clock::time_point start;
    bool followsEnd = false;  ///< Of a connection with that peer.
  };

  void admitGuests();
  void advanceDials();
  void add(Socket socket, int peer);
  /// Returns false once the connection has ended.
  bool read(Connection& connection);
  static void flush(Connection& connection);
  void drop(std::list<Connection>::iterator connection, bool timedOut);

  const Secret secret_;
  const int32_t rank_;
  const Seconds peerTimeout_;
  Handler& handler_;
  Listener listener_;
  Waker waker_;
  std::vector<std::optional<AddressList>> addressLists_;
  std::list<Connection> connections_;  ///< Two ranks may dial each other at once. Each sends on its first connection.
  std::map<int, Dial> dials_;
};

}  // namespace braid
