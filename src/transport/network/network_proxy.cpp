#include "transport/network/network_proxy.hpp"

#include <sched.h>

#include "base/log.hpp"
#include "base/system.hpp"
#include "transport/network/ucx_wire.hpp"

namespace braid {
namespace {

using namespace std::chrono_literals;

/// While a caller drives, the thread stays off the sockets, lest each message wake it. It looks this often whether the
/// caller has gone.
constexpr auto kTimeForCaller = 10ms;
/// A thread that serves kernels spins for this long after the last traffic, then yields its core while they run, and in
/// a long wait naps.
constexpr auto kSpinTime = 500us;
constexpr auto kYieldTime = 20ms;
constexpr auto kShortNap = 100us;
/// A spinning thread looks at its gate this often.
constexpr auto kGatePeriod = 200us;
/// Closing gives up after this long without progress, so that an abort returns within a second.
constexpr auto kTimeToFlush = 400ms;
/// Word that a rank has left explains more than its refusing a connection does, and comes within this time.
constexpr auto kTimeForNews = 2s;
constexpr auto kForEver = Clock::duration::max();

class NetworkProxy : public Proxy, private Wire::Owner {
 public:
  explicit NetworkProxy(ProxyParts parts) : parts_(std::move(parts)), peers_(parts_.paths.size()) {
    const auto ranks = static_cast<int>(peers_.size());
    for (const auto kind : {PeerPath::Kind::tcp, PeerPath::Kind::ucx}) {
      if (std::ranges::count(parts_.paths, kind, &PeerPath::kind) == 0) continue;
      wires_.push_back(kind == PeerPath::Kind::tcp ? makeTcpWire(*this, *parts_.links, ranks, parts_.stripes)
                                                   : makeUcxWire(*this, parts_, hooks_));
      for (int peer = 0; peer < ranks; ++peer) {
        if (parts_.paths[peer].kind == kind) peers_[peer].wire = wires_.back().get();
      }
    }
  }
  NetworkProxy(const NetworkProxy&) = delete;
  NetworkProxy& operator=(const NetworkProxy&) = delete;
  ~NetworkProxy() override { NetworkProxy::close(); }

  [[nodiscard]] bool carries(int peer) const override { return parts_.paths[peer].kind != PeerPath::Kind::local; }
  [[nodiscard]] Link link(const Terminal& near, Direction direction) const override {
    return parts_.links->link(near, direction);
  }

  void start(Hooks hooks) override {
    hooks_ = std::move(hooks);
    thread_ = startThread("braid-proxy", [this] { serve(); });
    topology::pinThread(thread_.native_handle(), parts_.cores);
  }

  void wake() override {
    // With the thread's exchange, this makes it either see the kernel or be seen to sleep.
    if (isAsleep_.exchange(false, std::memory_order_acq_rel)) waker_.wake();
  }

  void close() override {
    const std::scoped_lock once(closing_);
    isClosing_.store(true, std::memory_order_relaxed);
    waker_.wake();
    if (thread_.joinable()) thread_.join();
    const std::scoped_lock lock(mutex_);
    wires_.clear();
    parts_.ucx.reset();
    parts_.dialer.reset();
    hooks_ = {};
  }

  [[nodiscard]] ConnectionState stateOf(int peer) const override {
    if (!carries(peer)) return {};
    const std::scoped_lock lock(stateMutex_);
    return {.mayDeliver = peers_[peer].connections > 0 || isAdmitting_, .breakage = peers_[peer].breakage};
  }

  [[nodiscard]] const Error* failure() const override { return failure_.get(); }

  void send(const Link& link, uint64_t header, std::span<const std::byte> payload) override {
    noteCaller();
    locked([&] {
      parcels_.clear();
      parts_.links->collectCredits(link.peer, parcels_);
      parcels_.push_back(parts_.links->wrap(link, header, payload.size()));
      peers_[link.peer].wire->send(parcels_, payload.data());
      return true;
    });
  }

  bool drive() override {
    noteCaller();
    return locked([&] { return pump(); });
  }

  bool flush() override {
    return !locked([&] {
      sendPressingCredits();
      return !isFlushed();
    });
  }

  std::vector<int> backloggedPeers() override {
    std::vector<int> ranks;
    locked([&] {
      for (int peer = 0; peer < std::ssize(peers_); ++peer) {
        if (carries(peer) && peers_[peer].wire->hasBacklog(peer)) ranks.push_back(peer);
      }
      return true;
    });
    return ranks;
  }

  void handOver() override {
    if (isCallerNear_.exchange(false, std::memory_order_relaxed) || !isAsleep_.load(std::memory_order_relaxed)) {
      waker_.wake();
    }
  }

 private:
  struct Peer {
    Wire* wire = nullptr;
    int connections = 0;  ///< This and `breakage` are under stateMutex_.
    std::string breakage;
  };

  struct Unreachable {
    Clock::time_point reportAt;
    std::string cause;
  };

  /// Returns false, and does nothing, once the wires have failed or closed.
  template <class Work>
  bool locked(Work work) {
    const std::scoped_lock lock(mutex_);
    if (wires_.empty() || failure_.get() != nullptr) return false;
    try {
      return work();
    } catch (const std::exception&) {
      failure_.set(currentError());
      return false;
    }
  }

  void noteCaller() {
    if (isCallerNear_.load(std::memory_order_relaxed)) return;
    isCallerNear_.store(true, std::memory_order_relaxed);
    // What the thread has armed for its sleep is out of date once another makes progress.
    wake();
  }

  void connect(int peer, int stripe) override {
    wanted_.emplace_back(peer, stripe);
    isWanting_.store(true, std::memory_order_relaxed);
    waker_.wake();
  }

  void disconnected(int peer, const std::string& cause) override {
    const std::scoped_lock lock(stateMutex_);
    --peers_[peer].connections;
    if (peers_[peer].breakage.empty()) peers_[peer].breakage = cause;
  }

  [[nodiscard]] bool isFlushed() const {
    return std::ranges::all_of(wires_, [](const auto& wire) { return wire->isFlushed(); });
  }

  /// Sends `parcels_`, with all of a peer's at once.
  void dispatch() {
    const auto peerOf = &NetworkLinks::Parcel::peer;
    if (!std::ranges::is_sorted(parcels_, {}, peerOf)) std::ranges::stable_sort(parcels_, {}, peerOf);
    for (auto first = parcels_.begin(); first != parcels_.end();) {
      const int peer = first->peer;
      const auto end = std::ranges::upper_bound(first, parcels_.end(), peer, {}, peerOf);
      batch_.clear();
      parts_.links->collectCredits(peer, batch_);
      batch_.insert(batch_.end(), first, end);
      peers_[peer].wire->send(batch_, nullptr);
      first = end;
    }
  }

  void sendPressingCredits() {
    parcels_.clear();
    parts_.links->collectPressingCredits(parcels_);
    dispatch();
  }

  bool pump() {
    parcels_.clear();
    if (hooks_.kernelsRun) parts_.links->collectFilled(parcels_);
    parts_.links->collectPressingCredits(parcels_);
    dispatch();
    bool moved = !parcels_.empty();
    for (const auto& wire : wires_) moved |= wire->progress();
    return moved;
  }

  bool pumpOnThread() {
    const bool moved = locked([&] { return pump(); });
    if (moved && hooks_.delivered) hooks_.delivered();
    return moved;
  }

  void setAdmitting(bool value) {
    const std::scoped_lock lock(stateMutex_);
    isAdmitting_ = value;
  }

  void makeConnections() {
    Dialer& dialer = *parts_.dialer;
    locked([&] {
      isWanting_.store(false, std::memory_order_relaxed);
      for (const auto& [peer, stripe] : std::exchange(wanted_, {})) dialer.connect(peer, stripe);
      return true;
    });
    setAdmitting(true);
    for (Dialer::Outcome& outcome : dialer.advance()) locked([&] { return take(outcome); });
    setAdmitting(dialer.isAdmitting());
    if (hooks_.delivered) hooks_.delivered();
  }

  bool take(Dialer::Outcome& outcome) {
    Peer& peer = peers_[outcome.peer];
    if (outcome.socket) {
      log::info(log::kNet, "rank {} has connection {} with rank {}", parts_.rank, outcome.stripe, outcome.peer);
      {
        const std::scoped_lock lock(stateMutex_);
        ++peer.connections;
      }
      peer.wire->adopt(outcome.peer, outcome.stripe, std::move(outcome.socket));
    } else if (outcome.stripe == 0) {
      peer.wire->abandon(outcome.peer);
      if (!unreachable_) unreachable_ = {Clock::now() + kTimeForNews, outcome.failure};
      const std::scoped_lock lock(stateMutex_);
      peer.breakage = outcome.failure;
    }
    return true;
  }

  /// Waits for the gate, the waker and, if asked, the wires; then attends to the first two.
  void rest(Clock::duration limit, bool watchesWires) {
    Dialer& dialer = *parts_.dialer;
    watched_.assign(1, waker_.readable());
    dialer.watch(watched_);
    const size_t own = watched_.size();
    const auto isBusy = [&] {
      return !std::ranges::all_of(wires_, [&](const auto& wire) { return wire->watch(watched_); });
    };
    if (watchesWires && locked(isBusy)) limit = {};
    if (dialer.isKnocking() || unreachable_) limit = std::min<Clock::duration>(limit, Connector::kStagger);
    const timespec timeout{limit / 1s, std::chrono::nanoseconds(limit % 1s).count()};
    ppoll(watched_.data(), watched_.size(), limit == kForEver ? nullptr : &timeout, nullptr);
    isAsleep_.store(false, std::memory_order_relaxed);

    if (watched_.front().revents != 0) waker_.clear();
    const auto stirs = [](const pollfd& each) { return each.revents != 0; };
    if (isWanting_.load(std::memory_order_relaxed) || dialer.isKnocking() ||
        std::ranges::any_of(std::span(watched_).subspan(1, own - 1), stirs)) {
      makeConnections();
    }
    if (unreachable_ && Clock::now() > unreachable_->reportAt) fail(ncclRemoteError, "{}", unreachable_->cause);
  }

  void assistCaller() {
    if (isCallerNear_.exchange(false, std::memory_order_relaxed)) {
      // Unless the caller hands over, it may still be at work after this.
      rest(kTimeForCaller, false);
    } else if (pumpOnThread()) {
      rest({}, false);
    } else {
      isAsleep_.exchange(true, std::memory_order_acq_rel);
      rest(isCallerNear_.load(std::memory_order_relaxed) ? Clock::duration{} : kForEver, true);
    }
  }

  void serveKernels() {
    const bool moved = pumpOnThread();
    const auto now = Clock::now();
    if (moved) lastTraffic_ = now;
    if (now > lastTraffic_ + kSpinTime) {
      isAsleep_.exchange(true, std::memory_order_acq_rel);
      if (!hooks_.kernelsRun()) {
        // The last kernel may have filled a slot just before it ended.
        rest(pumpOnThread() ? Clock::duration{} : kForEver, true);
        lastTraffic_ = Clock::now();
        return;
      }
      isAsleep_.store(false, std::memory_order_relaxed);
      if (now > lastTraffic_ + kYieldTime) return rest(kShortNap, true);
    }
    if (!moved && (parts_.crowded || now > lastTraffic_ + kSpinTime)) sched_yield();
    if (now < lastGateVisit_ + kGatePeriod && !isWanting_.load(std::memory_order_relaxed)) return;
    lastGateVisit_ = now;
    rest({}, false);
  }

  void sendWhatIsLeft() {
    size_t unconfirmed = 0;
    for (auto deadline = Clock::now() + kTimeToFlush; Clock::now() < deadline;) {
      const size_t before = unconfirmed;
      const bool moved = pumpOnThread();
      const bool hasMore = locked([&] {
        if (!isFlushed()) return true;
        unconfirmed = 0;
        for (const auto& wire : wires_) unconfirmed += wire->finish();
        return unconfirmed > 0;
      });
      if (!hasMore) return;
      if (moved || unconfirmed < before) deadline = Clock::now() + kTimeToFlush;
      rest(1ms, true);
    }
  }

  void serve() {
    try {
      while (!isClosing_.load(std::memory_order_relaxed) && failure_.get() == nullptr) {
        hooks_.kernelsRun ? serveKernels() : assistCaller();
      }
      sendWhatIsLeft();
    } catch (const std::exception&) {
      failure_.set(currentError());
    }
  }

  ProxyParts parts_;
  Hooks hooks_;
  FirstError failure_;
  Waker waker_;
  std::atomic<bool> isAsleep_{false};
  std::atomic<bool> isCallerNear_{false};
  std::atomic<bool> isWanting_{false};
  std::atomic<bool> isClosing_{false};

  std::mutex mutex_;  ///< Over the links, the wires, and these:
  std::vector<std::unique_ptr<Wire>> wires_;
  std::vector<NetworkLinks::Parcel> parcels_;
  std::vector<NetworkLinks::Parcel> batch_;
  std::vector<std::pair<int, int>> wanted_;

  mutable std::mutex stateMutex_;
  std::vector<Peer> peers_;
  bool isAdmitting_ = false;

  // The thread's own:
  std::vector<pollfd> watched_;
  std::optional<Unreachable> unreachable_;
  Clock::time_point lastTraffic_;
  Clock::time_point lastGateVisit_;

  std::mutex closing_;
  std::thread thread_;
};

}  // namespace

std::shared_ptr<Proxy> makeNetworkProxy(ProxyParts parts) { return std::make_shared<NetworkProxy>(std::move(parts)); }

}  // namespace braid
