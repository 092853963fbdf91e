// A CPU rank's ends of its links. LinkEnds says whether they are ready for a step, reports a fault if they never will
// be, and counts the traffic. Headers and credits are loaded with acquire, to pair with the peers' releases in
// moves.hpp.
#pragma once

#include <atomic>

#include "base/deadline.hpp"
#include "executor/cpu/doorbell.hpp"
#include "executor/executor.hpp"

namespace braid::cpu {

/// Ordered from best to worst, so that a step's outcome is the maximum over its links.
enum class Outcome : uint8_t { done, blocked, faulted };

/// Where and for which call a step runs.
struct Context {
  const Task* task = nullptr;
  int channel = 0;
  uint64_t number = 0;   ///< 0 for a send or receive.
  uint64_t digest = 0;   ///< What the slots' headers must carry: the digest of the calls, or a send's size.
  bool mayStall = true;  ///< False for a tagged message, whose waiting for data is not a stall.
};

class LinkEnds {
 public:
  /// `driven` is the proxy if the calling thread drives it, and null if there is none or its own thread does all the
  /// work.
  LinkEnds(const Connections& connections, uint64_t firstSequence, Status& status, Proxy* driven);

  /// Calls `visit(link, index)` for each of the ports that has a link.
  template <class Visitor>
  BRAID_PORTABLE void forEach(const Ports& ports, int channel, Direction direction, Visitor visit) {
    const int count = ports.count;
    if (count == 0) return;
    Link* first = firstLinks_[channel][indexOf(ports.route)][indexOf(direction)] + ports.first;
    // Each rank starts at its own neighbour, so that the ranks do not all contend for one peer's cache lines at once.
    const int after = rank_ + 1 - ports.first;
    const int start = after > 0 && after < count ? after : 0;
    int i = start;
    do {
      if (first[i].peer >= 0) visit(first[i], i);
      i = i + 1 == count ? 0 : i + 1;
    } while (i != start);
  }

  /// Returns `done` if the step can run. With `thorough`, a link that is not ready is noted in the status page as a
  /// wait, and is a fault if its peer has left.
  Outcome check(const Step& step, const Context& context, bool thorough);
  /// The same for one link that is ready once `isReady()`. `direction` says whether that is a wait for a credit.
  template <class Condition>
  Outcome await(const Link& link, Direction direction, const Context& context, bool thorough, Condition isReady) {
    // The departure is read before the link: all that a peer sent is visible once it counts as departed.
    const bool left = thorough && peerStatus().hasDeparted(link.peer);
    if (isReady()) return Outcome::done;
    if (thorough) peerStatus().noteWait(link, direction == Direction::out, context.number);
    return left ? fault(FaultKind::peerLeft, link, 0, context) : Outcome::blocked;
  }
  /// Whether the link has a free slot. This also times the wait for a credit.
  bool hasRoom(Link& link) { return link.hasRoom() || readCredit(link); }
  /// For a step of a swap (see BlockTransfer) whose link is ready. Returns whether it may run, and if so counts it.
  [[nodiscard]] bool claimSwapStep(const Context& context);
  /// Whether a slot waits in one of a route's links on the first channel: at `port`, or at any if that is negative.
  [[nodiscard]] bool hasArrival(Route route, int port);

  /// The protocol that a link really uses. A network link falls back to Simple in two cases: flags gain nothing where
  /// the reading thread itself fills the slot from a socket, and the proxy's thread does not handle LL128.
  [[nodiscard]] Protocol protocolOn(const Link& link, Protocol wanted) const {
    return link.isNetwork && (driven_ != nullptr || wanted == Protocol::ll128) ? Protocol::simple : wanted;
  }
  [[nodiscard]] Proxy* driven() const { return driven_; }

  PeerStatus peerStatus() { return {departed_, waits_}; }

  void ring(const Link& link) const { peers_[link.peer].doorbell.ring(); }
  void countSent(const Link& link, uint32_t bytes) { add(peers_[link.peer].traffic.bytes, bytes); }
  void countPut(int peer, uint64_t bytes) { add(peers_[peer].traffic.bytes, bytes); }
  /// Any thread may call it. The counters are read relaxed.
  [[nodiscard]] std::vector<PeerTraffic> traffic() const;

  /// Set around every loop that can note a wait in the status page. Relaxed: it only decides what a report shows.
  std::atomic<bool> isWaiting{false};

 private:
  struct Peer {
    Doorbell doorbell;
    PeerTraffic traffic;
    Clock::time_point withoutCreditSince;
  };

  /// Adds to a counter that has one writer, and so needs only a relaxed load and store.
  static void add(uint64_t& counter, uint64_t amount) { storeRelaxed(counter, loadRelaxed(counter) + amount); }

  bool readCredit(Link& link);
  Outcome checkRoom(Link& link, const Context& context, bool thorough);
  Outcome checkSlot(const Link& link, uint32_t bytes, const Context& context, bool thorough);
  Outcome fault(FaultKind kind, const Link& link, uint64_t header, const Context& context);

  int rank_;
  LinkTable table_;
  /// By channel, route and direction.
  std::vector<std::array<std::array<Link*, 2>, kRouteCount>> firstLinks_;
  std::vector<Peer> peers_;
  Proxy* driven_;
  Status& status_;
  std::vector<uint32_t> departed_;
  std::vector<PeerStatus::Waits> waits_;
};

}  // namespace braid::cpu
