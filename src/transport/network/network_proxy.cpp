// The proxy and its thread. It connects three parts: NetworkLinks turns slots into frames and back, the wires move the
// frames, and the Dialer opens connections when a wire asks for them. Only the proxy's thread uses the Dialer.
//
// The thread runs one of two loops. serveKernels() polls the slots for as long as the executor has kernels running.
// assistCaller() serves a CPU rank, whose calling thread does the work during a call: it stays out of the way then, and
// takes over between calls.
#include "transport/network/network_proxy.hpp"

#include <sched.h>

#include "base/log.hpp"
#include "base/system.hpp"

namespace braid {
namespace {

using namespace std::chrono_literals;

/// While a caller does the proxy's work, the thread does not poll the wires, or every message would wake it. It checks
/// this often whether the caller has stopped.
constexpr auto kCallerPollInterval = 10ms;
/// While kernels run, the thread spins until kSpinTime after the last traffic, then yields its core between polls until
/// kYieldTime, and then sleeps for kShortSleep between polls.
constexpr auto kSpinTime = 500us;
constexpr auto kYieldTime = 20ms;
constexpr auto kShortSleep = 100us;
/// A spinning thread checks this often for incoming connections.
constexpr auto kListenerPollInterval = 200us;
/// After this long without an event, the thread acknowledges what has come through UCX. A peer can then leave without
/// asking, even if this process has been stopped meanwhile.
constexpr auto kQuietTime = 20ms;
constexpr Seconds kTimeToPause{0.2};
/// A failed connection is reported only after this delay. If the peer has left or died, the control ring says so within
/// that time, which makes a better error.
constexpr auto kUnreachableGrace = 2s;
constexpr auto kForEver = Clock::duration::max();

class NetworkProxy : public Proxy, private Wire::Owner {
 public:
  explicit NetworkProxy(ProxyParts parts) : parts_(std::move(parts)), peers_(parts_.paths.size()) {
    const auto ranks = static_cast<int>(peers_.size());
    for (const auto kind : PeerPath::kRemoteKinds) {
      if (std::ranges::count(parts_.paths, kind, &PeerPath::kind) == 0) continue;
      wires_.push_back(kind == PeerPath::Kind::tcp   ? makeTcpWire(*this, *parts_.links, ranks, parts_.stripes)
                       : kind == PeerPath::Kind::ucx ? makeUcxWire(*this, parts_)
                                                     : makePluginWire(*this, parts_));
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

  [[nodiscard]] std::span<std::byte> pool(int peer, Direction direction) const override {
    const bool isAlike = parts_.paths[peer].usesDeviceSlots == parts_.isPoolOnDevice;
    return carries(peer) && isAlike ? parts_.links->pool(direction) : std::span<std::byte>();
  }

  void start(Hooks hooks) override {
    hooks_ = std::move(hooks);
    thread_ = startThread("braid-proxy", [this] { serve(); });
    topology::pinThread(thread_.native_handle(), parts_.cores);
  }

  void wake() override {
    resume();
    // This exchange and the thread's are both acquire-release. So either the thread sees the new kernel before it
    // sleeps, or this call sees that it is asleep and wakes it.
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
    parts_.plugin.reset();
    parts_.dialer.reset();
    hooks_ = {};
  }

  void pause(void (*onResume)()) override {
    const std::unique_lock notClosing(closing_, std::try_to_lock);
    if (!notClosing || (!parts_.ucx && !parts_.plugin)) return;
    isCallerActive_.store(false, std::memory_order_relaxed);
    onResume_.store(onResume, std::memory_order_relaxed);
    waker_.wake();
    // The thread may have ended, or another may go on using the proxy.
    for (const Deadline wait(kTimeToPause); !isParked_.load(std::memory_order_acquire) && !wait.expired();)
      std::this_thread::sleep_for(100us);
  }

  [[nodiscard]] bool isPaused() const override { return onResume_.load(std::memory_order_relaxed) != nullptr; }

  void startDelivery() override {
    resume();
    const std::unique_lock lock = lockUnlessStuck();
    if (wires_.empty()) return;
    frames_.clear();
    if (hooks_.kernelsRun) parts_.links->collectFilled(frames_);
    if (failure_.get() == nullptr) {
      dispatch();
    } else {
      for (const OutgoingFrame& each : frames_) peers_[each.peer].droppedBytes += each.frame.slotBytes();
    }
    for (const auto& wire : wires_) wire->acknowledge();
    isCallerActive_.store(false, std::memory_order_relaxed);
    waker_.wake();
  }

  [[nodiscard]] DeliveryState deliveryTo(int peer) override {
    DeliveryState whole;
    if (!carries(peer)) return whole;
    const std::unique_lock lock = lockUnlessStuck();
    if (wires_.empty()) return whole;
    whole.add(peers_[peer].wire->deliveryTo(peer));
    whole.add({peers_[peer].droppedBytes, 0, DeliveryState::Outlook::lost});
    return whole;
  }

  [[nodiscard]] ConnectionState stateOf(int peer) const override {
    if (!carries(peer)) return {};
    const std::scoped_lock lock(stateMutex_);
    return {.mayDeliver = peers_[peer].connections > 0 || isAccepting_, .breakage = peers_[peer].breakage};
  }

  void stopDialling(int peer) override {
    const std::scoped_lock lock(stateMutex_);
    peers_[peer].isGone = true;
  }

  [[nodiscard]] const Error* failure() const override { return failure_.get(); }

  void send(const Link& link, uint64_t header, std::span<const std::byte> payload) override {
    noteCaller();
    const bool isTaken = locked([&] {
      frames_.clear();
      parts_.links->collectCredits(link.peer, frames_);
      frames_.push_back(parts_.links->frameForCaller(link, header, payload.size()));
      peers_[link.peer].wire->send(frames_, payload.data());
      return true;
    });
    if (isTaken) return;
    const std::scoped_lock lock(mutex_);
    peers_[link.peer].droppedBytes += sizeof(Frame) + payload.size();
  }

  bool drive() override {
    noteCaller();
    return locked([&] { return progressOnce(); });
  }

  /// A proxy that has failed is never flushed, so a call whose data it has dropped waits for the watchdog's error.
  bool flush() override {
    return locked([&] {
      sendUrgentCredits();
      return isFlushed();
    });
  }

  std::vector<int> backloggedPeers() override {
    std::vector<int> ranks;
    const std::scoped_lock lock(mutex_);
    for (int peer = 0; peer < std::ssize(peers_) && !wires_.empty(); ++peer) {
      if (carries(peer) && (peers_[peer].droppedBytes > 0 || peers_[peer].wire->hasBacklog(peer)))
        ranks.push_back(peer);
    }
    return ranks;
  }

  void handOver() override {
    if (isCallerActive_.exchange(false, std::memory_order_relaxed) || !isAsleep_.load(std::memory_order_relaxed)) {
      waker_.wake();
    }
  }

 private:
  struct Peer {
    Wire* wire = nullptr;
    uint64_t droppedBytes = 0;  ///< Of the slots that no wire took because the proxy had failed. mutex_ guards it.
    int connections = 0;        ///< The open ones. stateMutex_ guards this count and the rest.
    std::string breakage;
    bool isGone = false;
  };

  /// The first connection that could not be made.
  struct Unreachable {
    Clock::time_point reportAt;
    std::string cause;
  };

  /// Runs `work` under the lock and returns its result, which is a bool or nothing. An exception becomes the proxy's
  /// failure. Once the proxy has failed or closed, `work` is not run. In both cases the result is false.
  template <class Work>
  auto locked(Work work) -> decltype(work()) {
    const std::scoped_lock lock(mutex_);
    try {
      if (!wires_.empty() && failure_.get() == nullptr) return work();
    } catch (const std::exception&) {
      failure_.set(currentError());
    }
    return decltype(work())();
  }

  /// A signal handler that calls exit() may have interrupted this very thread while it held the lock. The tries are
  /// counted and not timed, so that a stopped process does not give up.
  std::unique_lock<std::mutex> lockUnlessStuck() {
    constexpr int kTries = 20'000;
    std::unique_lock lock(mutex_, std::defer_lock);
    for (int tries = 0; !lock.try_lock(); ++tries) {
      if (tries == kTries) fail(ncclSystemError, "a call on the communicator was interrupted while it moved data");
      std::this_thread::sleep_for(100us);
    }
    return lock;
  }

  void resume() {
    if (onResume_.load(std::memory_order_relaxed) == nullptr) return;
    if (const auto onResume = onResume_.exchange(nullptr, std::memory_order_relaxed)) onResume();
    waker_.wake();
  }

  void noteCaller() {
    if (isCallerActive_.load(std::memory_order_relaxed)) return;
    isCallerActive_.store(true, std::memory_order_relaxed);
    // Once another thread makes progress on the wires, the events that the proxy's thread sleeps on are out of date.
    wake();
  }

  void connect(int peer, int stripe) override {
    requests_.emplace_back(peer, stripe);
    hasRequests_.store(true, std::memory_order_relaxed);
    waker_.wake();
  }

  void runOnThread(std::function<void()> work) override {
    errand_ = std::move(work);
    hasErrand_.store(true, std::memory_order_relaxed);
    // The thread gets to it after its next sleep. If it woke itself, a wire that keeps asking would make it spin.
    if (std::this_thread::get_id() != threadId_) waker_.wake();
  }

  void pollWithin(Clock::duration limit) override { wiresLimit_ = std::min(wiresLimit_, limit); }

  void disconnected(int peer, const std::string& cause) override {
    parts_.links->releaseDelayed(Clock::time_point::max());
    const std::scoped_lock lock(stateMutex_);
    --peers_[peer].connections;
    if (peers_[peer].breakage.empty()) peers_[peer].breakage = cause;
  }

  [[nodiscard]] bool isFlushed() const {
    return std::ranges::all_of(wires_, [](const auto& wire) { return wire->isFlushed(); });
  }

  /// Sends `frames_`, as one batch for each peer, together with the credits owed to that peer.
  void dispatch() {
    const auto peerOf = &OutgoingFrame::peer;
    if (!std::ranges::is_sorted(frames_, {}, peerOf)) std::ranges::stable_sort(frames_, {}, peerOf);
    for (auto first = frames_.begin(); first != frames_.end();) {
      const int peer = first->peer;
      const auto end = std::ranges::upper_bound(first, frames_.end(), peer, {}, peerOf);
      batch_.clear();
      parts_.links->collectCredits(peer, batch_);
      batch_.insert(batch_.end(), first, end);
      peers_[peer].wire->send(batch_, nullptr);
      first = end;
    }
  }

  void sendUrgentCredits() {
    frames_.clear();
    parts_.links->collectUrgentCredits(frames_);
    dispatch();
  }

  /// A pass may overlook a link that has long been idle, unless it `isThorough`.
  bool progressOnce(bool isThorough = false) {
    frames_.clear();
    if (hooks_.kernelsRun) isThorough ? parts_.links->collectFilled(frames_) : parts_.links->collectFromActive(frames_);
    parts_.links->collectUrgentCredits(frames_);
    dispatch();
    bool moved = !frames_.empty();
    for (const auto& wire : wires_) moved |= wire->progress();
    // No descriptor tells when a delayed frame is due, so nobody may sleep while there is one.
    if (parts_.links->holdsDelayed()) {
      parts_.links->releaseDelayed(Clock::now());
      moved = true;
    }
    return moved;
  }

  bool progressOnThread(bool isThorough = false) {
    const bool moved = locked([&] { return progressOnce(isThorough); });
    if (moved && hooks_.delivered) hooks_.delivered();
    hasAcknowledged_ &= !moved;
    return moved;
  }

  void setAccepting(bool value) {
    const std::scoped_lock lock(stateMutex_);
    isAccepting_ = value;
  }

  void makeConnections() {
    Dialer& dialer = *parts_.dialer;
    locked([&] {
      hasRequests_.store(false, std::memory_order_relaxed);
      for (const auto& [peer, stripe] : std::exchange(requests_, {})) dialer.connect(peer, stripe);
    });
    // A connection that is being accepted may hold a peer's last data, so stateOf() must not rule out more from it.
    setAccepting(true);
    const auto isGone = [&](int peer) {
      const std::scoped_lock lock(stateMutex_);
      return peers_[peer].isGone;
    };
    for (Dialer::Outcome& outcome : dialer.advance(isGone)) locked([&] { adoptOutcome(outcome); });
    setAccepting(dialer.isAccepting());
    if (hooks_.delivered) hooks_.delivered();
  }

  void runErrand() {
    hasErrand_.store(false, std::memory_order_relaxed);
    std::exchange(errand_, {})();
  }

  void adoptOutcome(Dialer::Outcome& outcome) {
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
      if (!unreachable_) unreachable_ = {Clock::now() + kUnreachableGrace, outcome.failure};
      const std::scoped_lock lock(stateMutex_);
      peer.breakage = outcome.failure;
    }
  }

  /// Sleeps for up to `limit` on the waker, the dialer and, if `watchesWires`, the wires. Then opens or accepts any
  /// connections that are due. The wires' events are left to the next progressOnce(). Returns whether a descriptor was
  /// ready.
  bool waitForEvents(Clock::duration limit, bool watchesWires) {
    Dialer& dialer = *parts_.dialer;
    watched_.assign(1, waker_.readable());
    dialer.watch(watched_);
    const size_t own = watched_.size();
    const auto isBusy = [&] {
      return !std::ranges::all_of(wires_, [&](const auto& wire) { return wire->watch(watched_); });
    };
    if (watchesWires && locked(isBusy)) limit = {};
    // The end of a pause clears the waker, and with it the wake-up of any request that was made meanwhile.
    if (hasRequests_.load(std::memory_order_relaxed)) limit = {};
    limit = std::min(limit, std::exchange(wiresLimit_, kForEver));
    if (dialer.isConnecting() || unreachable_) limit = std::min<Clock::duration>(limit, Connector::kStagger);
    const timespec timeout{limit / 1s, std::chrono::nanoseconds(limit % 1s).count()};
    const int ready = ppoll(watched_.data(), watched_.size(), limit == kForEver ? nullptr : &timeout, nullptr);
    isAsleep_.store(false, std::memory_order_relaxed);

    if (watched_.front().revents != 0) waker_.clear();
    const auto isReady = [](const pollfd& each) { return each.revents != 0; };
    if (hasRequests_.load(std::memory_order_relaxed) || dialer.isConnecting() ||
        std::ranges::any_of(std::span(watched_).subspan(1, own - 1), isReady)) {
      makeConnections();
    }
    if (hasErrand_.load(std::memory_order_relaxed)) locked([&] { runErrand(); });
    if (unreachable_ && Clock::now() > unreachable_->reportAt) fail(ncclRemoteError, "{}", unreachable_->cause);
    return ready != 0;
  }

  /// Sleeps until there is work. With UCX, a first and short sleep shows whether it is time to acknowledge.
  void rest() {
    const bool mayOwe = parts_.ucx && !hasAcknowledged_;
    if (waitForEvents(mayOwe ? kQuietTime : kForEver, true) || !mayOwe) return;
    locked([&] {
      for (const auto& wire : wires_) wire->acknowledge();
    });
    hasAcknowledged_ = true;
  }

  /// One pass of the thread's loop on a CPU rank.
  void assistCaller() {
    if (isCallerActive_.exchange(false, std::memory_order_relaxed)) {
      // The caller may still be at work after this wait. If it is about to sleep, handOver() ends the wait early.
      waitForEvents(kCallerPollInterval, false);
      hasAcknowledged_ = false;
    } else if (progressOnThread()) {
      waitForEvents({}, false);
    } else {
      isAsleep_.exchange(true, std::memory_order_acq_rel);
      if (!isCallerActive_.load(std::memory_order_relaxed)) return rest();
      waitForEvents({}, true);
    }
  }

  /// One pass of the thread's loop for an executor that fills slots but never calls drive().
  void serveKernels() {
    // Between sleeps, a link that is overlooked would have to wait for many of them.
    const bool moved = progressOnThread(std::exchange(hasSlept_, false));
    const auto now = Clock::now();
    if (moved) lastTraffic_ = now;
    if (now > lastTraffic_ + kSpinTime) {
      isAsleep_.exchange(true, std::memory_order_acq_rel);
      if (!hooks_.kernelsRun()) {
        // The last kernel may have filled a slot just before it ended.
        if (progressOnThread(true)) {
          waitForEvents({}, true);
        } else {
          rest();
        }
        lastTraffic_ = Clock::now();
        return;
      }
      isAsleep_.store(false, std::memory_order_relaxed);
      if (now > lastTraffic_ + kYieldTime) {
        waitForEvents(kShortSleep, true);
        hasSlept_ = true;
        return;
      }
    }
    if (!moved && (parts_.crowded || now > lastTraffic_ + kSpinTime)) sched_yield();
    if (now < lastListenerPoll_ + kListenerPollInterval && !hasRequests_.load(std::memory_order_relaxed)) return;
    lastListenerPoll_ = now;
    waitForEvents({}, false);
  }

  void stayPaused() {
    isParked_.store(true, std::memory_order_release);
    pollfd woken = waker_.readable();
    poll(&woken, 1, -1);
    isParked_.store(false, std::memory_order_relaxed);
    waker_.clear();
  }

  void serve() {
    locked([&] { threadId_ = std::this_thread::get_id(); });
    try {
      while (!isClosing_.load(std::memory_order_relaxed) && failure_.get() == nullptr) {
        if (onResume_.load(std::memory_order_relaxed) != nullptr) {
          stayPaused();
        } else {
          hooks_.kernelsRun ? serveKernels() : assistCaller();
        }
      }
    } catch (const std::exception&) {
      failure_.set(currentError());
    }
  }

  ProxyParts parts_;
  Hooks hooks_;
  FirstError failure_;
  Waker waker_;
  // The flags are relaxed hints that publish no data, except in the exchanges that wake() describes.
  std::atomic<bool> isAsleep_{false};
  std::atomic<bool> isCallerActive_{false};    ///< A caller has called send() or drive() since the thread last looked.
  std::atomic<void (*)()> onResume_{nullptr};  ///< Null unless the thread is to pause.
  std::atomic<bool> isParked_{false};          ///< Set with release, after the thread's last use of the wires.
  std::atomic<bool> hasRequests_{false};       ///< `requests_` is not empty.
  std::atomic<bool> hasErrand_{false};         ///< `errand_` is not empty.
  std::atomic<bool> isClosing_{false};

  std::mutex mutex_;  ///< Guards the links, the wires and the rest of the members in this block.
  std::vector<std::unique_ptr<Wire>> wires_;
  std::vector<OutgoingFrame> frames_;
  std::vector<OutgoingFrame> batch_;
  std::vector<std::pair<int, int>> requests_;  ///< The peer and stripe of each connection that a wire wants.
  std::function<void()> errand_;               ///< What a wire wants the thread to do.
  std::thread::id threadId_;

  mutable std::mutex stateMutex_;
  std::vector<Peer> peers_;
  bool isAccepting_ = false;

  // Only the proxy's thread uses these.
  std::vector<pollfd> watched_;
  Clock::duration wiresLimit_ = kForEver;  ///< How long the wires let the next sleep last.
  std::optional<Unreachable> unreachable_;
  Clock::time_point lastTraffic_;
  Clock::time_point lastListenerPoll_;
  bool hasSlept_ = false;        ///< Whether the thread has slept while kernels run, since its last pass.
  bool hasAcknowledged_ = true;  ///< Whether nothing can have arrived since rest() acknowledged.

  std::mutex closing_;  ///< Makes concurrent calls of close() run one after the other.
  std::thread thread_;
};

}  // namespace

std::shared_ptr<Proxy> makeNetworkProxy(ProxyParts parts) { return std::make_shared<NetworkProxy>(std::move(parts)); }

}  // namespace braid
