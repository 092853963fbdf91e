#include "bootstrap/rendezvous.hpp"

#include <condition_variable>
#include <memory>
#include <memory_resource>

#include "base/portable.hpp"
#include "base/settings.hpp"
#include "base/system.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/relay.hpp"
#include "bootstrap/root.hpp"

namespace braid {
namespace {

constexpr std::string_view kFixedRootName = "rank 0's bootstrap root";
/// The limit on the short waits around a root's end, such as reporting a failure or timeout and hearing the reply.
constexpr Seconds kBriefWait{1};
/// How long a rank whose init has been ended waits for the root to confirm that.
constexpr Seconds kTimeToWithdraw{0.2};
/// In a job of more than kMaxRanksAtOnce ranks, check-ins are this far apart, so that they do not flood the root.
constexpr Seconds kCheckInTime{250e-6};
constexpr int kMaxRanksAtOnce = 64;
/// The root needs a descriptor for each id in use.
constexpr size_t kMaxIdsInUse = 256;
/// How long a rank retries while a fixed root's listener drops its connections. The listener does so briefly when it is
/// flooded, or between two roots at one address. If it goes on, the rank's secret is wrong.
constexpr Seconds kMaxRejectionTime{5};

/// The error, other than its expiry, that has ended a deadline.
std::optional<Error> cancellationOf(const Deadline& deadline) {
  try {
    deadline.check("");
  } catch (const Error& error) {
    if (!deadline.expired()) return error;
  }
  return std::nullopt;
}

/// Runs all the bootstrap roots of one process, on one thread that exists while there are any. Roots share listeners,
/// and a client's secret says which root it wants.
class RootServer {
 public:
  /// A forked child inherits its parent's server but not the thread, so it makes a server of its own. Servers are never
  /// destroyed.
  static RootServer& ofThisProcess() {
    // Release and acquire publish the constructed server to other threads.
    static std::atomic<RootServer*> current{nullptr};
    RootServer* known = current.load(std::memory_order_acquire);
    if (known != nullptr && known->process_ == getpid()) return *known;
    auto fresh = std::make_unique<RootServer>();
    const bool won =
        current.compare_exchange_strong(known, fresh.get(), std::memory_order_acq_rel, std::memory_order_acquire);
    return won ? *fresh.release() : *known;
  }

  /// Starts a root with a new secret. For `lingers`, see linger().
  UniqueId open(bool lingers) {
    const std::scoped_lock lock(mutex_);
    const auto secret = randomValue<Secret>();
    const UniqueId id{.secret = secret, .root = addRoot(secret, {})};
    roots_.at(secret).lingers = lingers;
    return id;
  }

  void openFixed(const UniqueId& id) {
    std::unique_lock lock(mutex_);
    // The previous root with this id may still have ranks to reply to. If it failed, some of them may never come, so
    // the wait is bounded.
    changed_.wait_for(lock, kBriefWait, [&] { return !roots_.contains(id.secret); });
    roots_.erase(id.secret);
    addRoot(id.secret, {.fixed = id.root});
  }

  /// If the failed root runs in this process, gives late ranks a moment to learn the cause before the process may exit.
  /// That ends early if `deadline` is cancelled, and is skipped for a root that was opened with `lingers` false.
  void linger(const Secret& secret, const Deadline& deadline) {
    std::unique_lock lock(mutex_);
    if (const auto found = roots_.find(secret); found != roots_.end() && !found->second.lingers) return;
    for (const Deadline brief(kBriefWait); roots_.contains(secret) && !brief.expired() && !cancellationOf(deadline);)
      changed_.wait_for(lock, Deadline::kCheckInterval);
  }

  bool hosts(const Secret& secret) {
    const std::scoped_lock lock(mutex_);
    return roots_.contains(secret);
  }

  void stop(const Secret& secret, const Error& cause) {
    const std::scoped_lock lock(mutex_);
    const auto found = roots_.find(secret);
    if (found == roots_.end()) return;
    found->second.root.cancel(cause);
    roots_.erase(found);
    waker_->wake();
  }

 private:
  struct Hosted {
    uint16_t port;  ///< The root's key in `listeners_`.
    bool lingers = true;
    BootstrapRoot root;
    std::unique_ptr<CheckInRelay> relay;  ///< Null unless a rank has used the id as a relay.

    void handleCheckIn(Socket socket, const CheckIn& request, bool relaysHaveRoom) {
      const bool isRelayed = request.relayedRanks != 0;
      if (isRelayed && !relay) relay = std::make_unique<CheckInRelay>(request);
      if (relay && (!isRelayed || root.isUsed() || request.root.secret != relay->root().secret)) {
        // The id may have failed before it was known to be a relay, as when a rank's encryption key differs.
        const Error error = root.failure().value_or(
            Error(ncclInvalidUsage, text("rank {} and another gave different lists of ids", request.rank)));
        relay->cancel(error);
        if (!isRelayed || root.isUsed()) root.cancel(error);
      }
      isRelayed ? relay->handleCheckIn(std::move(socket), request, relaysHaveRoom)
                : root.handleCheckIn(std::move(socket), request);
    }

    [[nodiscard]] bool isOver() const {
      return relay ? relay->isOver() && (!root.isUsed() || root.isOver()) : root.isOver();
    }

    /// How many milliseconds may pass before it needs attention, or -1. Only one with an outcome can end by the clock.
    [[nodiscard]] int pollTimeout() const {
      if (relay && relay->isDialing()) return Connector::kStagger.count();
      return root.hasOutcome() || (relay && relay->hasOutcome()) ? 1000 : -1;
    }
  };

  /// Adds a root, and starts its listener and the thread if need be. The caller holds the lock.
  AddressList addRoot(const Secret& secret, Listener::OnNetwork binding) {
    binding.onKeyMismatch = [this](uint64_t label, const Error& cause) {
      for (auto& [known, hosted] : roots_) {
        if (labelOf(known) != label) continue;
        if (hosted.relay && !hosted.relay->hasOutcome()) hosted.relay->cancel(cause);
        if (!hosted.relay && !hosted.root.hasOutcome()) hosted.root.cancel(cause);
      }
    };
    const uint16_t port = binding.fixed ? binding.fixed->ports[0] : 0;
    if (!listeners_.contains(port)) {
      auto listener = std::make_unique<Listener>(binding, sizeof(CheckIn),
                                                 [this](const Secret& given) { return roots_.contains(given); });
      if (!waker_) {
        auto waker = std::make_unique<Waker>();
        startThread("braid-bootstrap", [this] { serve(); }).detach();
        waker_ = std::move(waker);
      }
      listeners_[port] = std::move(listener);
      waker_->wake();
    }
    roots_.emplace(secret, Hosted{port});
    return listeners_[port]->addressList();
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (!roots_.empty()) {
      std::vector<pollfd> watched;
      int timeout = -1;
      for (const auto& [secret, hosted] : roots_) {
        hosted.root.watch(watched);
        if (hosted.relay) hosted.relay->watch(watched);
        if (const int own = hosted.pollTimeout(); own >= 0 && (timeout < 0 || own < timeout)) timeout = own;
      }
      const size_t waiting = watched.size();
      for (const auto& [port, listener] : listeners_) listener->watch(watched);
      watched.push_back(waker_->readable());
      lock.unlock();
      poll(watched.data(), watched.size(), timeout);
      lock.lock();
      waker_->clear();
      handleEvents(std::span(watched).first(waiting));
      std::erase_if(roots_, [](const auto& entry) { return entry.second.isOver(); });
      std::erase_if(listeners_, [&](const auto& listener) {
        return std::ranges::none_of(roots_, [&](const auto& entry) { return entry.second.port == listener.first; });
      });
      changed_.notify_all();
    }
    listeners_.clear();
    waker_.reset();
  }

  /// One process may have made all of a job's ids, so its relays share one allowance of descriptors.
  [[nodiscard]] bool relaysHaveRoom() const {
    size_t waiting = 0;
    for (const auto& [secret, hosted] : roots_) waiting += hosted.relay ? hosted.relay->waitingCount() : 0;
    return waiting < kMaxWaiting;
  }

  void handleEvents(std::span<const pollfd> waiting) {
    try {
      for (const pollfd& rank : waiting) {
        if (rank.revents == 0) continue;
        for (auto& [secret, hosted] : roots_) {
          hosted.root.serve(rank.fd);
          if (hosted.relay) hosted.relay->serve(rank.fd);
        }
      }
      for (const auto& [port, listener] : listeners_) {
        while (auto connection = listener->accept()) {
          const auto found = roots_.find(connection->secret);
          if (found == roots_.end()) continue;
          found->second.handleCheckIn(std::move(connection->socket), connection->helloAs<CheckIn>(), relaysHaveRoom());
          if (found->second.isOver()) roots_.erase(found);
        }
      }
      for (auto& [secret, hosted] : roots_) {
        if (hosted.relay) hosted.relay->advance();
      }
    } catch (const std::exception&) {
      // The process has most likely run out of descriptors. Cancelling the roots that hold connections frees some.
      const Error error = currentError();
      const Error cause(error.code(), text("{} failed: {}", kRootName, error.what()));
      for (auto& [secret, hosted] : roots_) {
        if (hosted.root.hasWaiting()) hosted.root.cancel(cause);
        if (hosted.relay && hosted.relay->hasWaiting()) hosted.relay->cancel(cause);
      }
      std::this_thread::sleep_for(Deadline::kCheckInterval);
    }
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Waker> waker_;                             ///< Exists while the thread runs.
  std::map<uint16_t, std::unique_ptr<Listener>> listeners_;  ///< By fixed port, or 0 for the shared one.
  /// The root of an id that is never used stays for good. A pool keeps such roots together: scattered over the heap,
  /// each would keep a page from being reused.
  std::pmr::unsynchronized_pool_resource pool_;
  std::pmr::map<Secret, Hosted> roots_{&pool_};
};

/// A rank's side of the rendezvous.
class RootClient {
 public:
  RootClient(const JobIds& ids, const CheckIn& request, const Deadline& deadline)
      : id_(ids.relay ? ids.relay->id : ids.id),
        share_(ids.share.value_or(request.ranks)),
        request_(request),
        deadline_(deadline),
        rootName_(id_.root.isFixed() ? kFixedRootName : kRootName) {
    request_.root = ids.id;
    if (!ids.relay) return;
    request_.relayedRanks = static_cast<uint16_t>(share_);
    rootName_ += text(" commIds[{}]", ids.relay->index);
  }

  /// Checks in, with exponential backoff, until the root replies with success or an error. After the deadline there is
  /// one last attempt, so that the root can say which ranks are missing.
  CheckInReply awaitOutcome() {
    request_.hostsRoot = RootServer::ofThisProcess().hosts(request_.root.secret) ? 1 : 0;
    // A failure, or a rank or count that the root will refuse, is reported at once.
    const bool isSound = request_.code == ncclSuccess && request_.rank >= 0 && request_.rank < request_.ranks &&
                         request_.ranks <= kMaxRanks;
    const int spread = std::max(isSound ? share_ : 0, kMaxRanksAtOnce);
    if (spread > kMaxRanksAtOnce) pause(kCheckInTime * (request_.rank % spread));
    const Seconds longestDelay = std::max(kCheckInTime * spread, kBriefWait / 2);
    for (Seconds delay = kCheckInTime * spread;; delay = std::min(2 * delay, longestDelay)) {
      request_.timedOut = deadline_.expired() ? 1 : 0;
      const std::optional<CheckInReply> reply = tryCheckIn();
      if (reply && reply->kind == CheckInReply::Kind::outcome) return *reply;
      if (reply && reply->kind == CheckInReply::Kind::rootLost) failLost(text("{} commIds[0]", kRootName));
      // A rank that reports a failure tries again only at a fixed address, where another root may follow this one.
      if (reply && request_.code != ncclSuccess && !id_.root.isFixed()) return *reply;
      if (request_.timedOut != 0) deadline_.check(rootName_);
      pause(delay);
    }
  }

  /// Whether the root has been told that this rank gives up.
  [[nodiscard]] bool hasWithdrawn() const { return hasWithdrawn_; }

 private:
  void pause(Seconds delay) const {
    for (const auto end = Clock::now() + delay; Clock::now() < end && !deadline_.expired();) {
      deadline_.check(rootName_);
      std::this_thread::sleep_for(std::min<Seconds>(end - Clock::now(), Deadline::kCheckInterval));
    }
  }

  /// Connects, checks in and waits for the reply. Returns nothing if the root was not ready and the rank should retry.
  std::optional<CheckInReply> tryCheckIn() {
    Socket socket;
    hasWithdrawn_ = false;
    try {
      socket = connectToListener(id_.root, id_.secret, bytesOf(request_),
                                 request_.timedOut != 0 ? Deadline(kBriefWait) : deadline_, rootName_);
    } catch (const Error& error) {
      if (error.code() == ncclRemoteError && isRecorded_ && !cancellationOf(deadline_)) failLost();
      const bool mayOpenYet = id_.root.isFixed() && request_.timedOut == 0;
      if (error.code() == ncclRemoteError && mayOpenYet) return std::nullopt;
      // The root that was rejecting this rank may have timed out too, and closed its listener. Or this rank's own time
      // ran out in the middle of this attempt. Either way the rejection is the cause.
      if (rejectionDeadline_ && deadline_.expired()) failRejected();
      throw;
    }
    std::optional<CheckInReply> reply = receiveReply(socket);
    if (!reply) {
      // A listener closes the connection without a reply if it does not know the secret.
      if (!rejectionDeadline_) rejectionDeadline_.emplace(id_.root.isFixed() ? kMaxRejectionTime : kBriefWait / 4);
      if (rejectionDeadline_->expired() || request_.timedOut != 0) failRejected();
      return std::nullopt;
    }
    rejectionDeadline_.reset();
    isRecorded_ = reply->kind == CheckInReply::Kind::waitHere || reply->kind == CheckInReply::Kind::comeBack;
    if (reply->kind != CheckInReply::Kind::waitHere) {
      hasWithdrawn_ = false;  // The root has closed this connection without reading on.
      return reply;
    }
    reply = receiveReply(socket);
    if (!reply) failLost();
    return reply;
  }

  /// Returns nothing if the root closes the connection. A rank that has to give up says so, and still takes the reply:
  /// it names the missing ranks, or shows that the others have gone on to the ring and must be told there.
  std::optional<CheckInReply> receiveReply(const Socket& socket) {
    const auto interval = static_cast<int>(Deadline::checkIntervalAmong(request_.ranks).count());
    for (pollfd answer = socket.readable(); !hasWithdrawn_ && poll(&answer, 1, interval) <= 0;) {
      const std::optional<Error> cancellation = cancellationOf(deadline_);
      if (cancellation || deadline_.expired()) withdraw(socket, cancellation);
    }
    try {
      CheckInReply reply;
      socket.receive(writableBytesOf(reply), Deadline(cancellationOf(deadline_) ? kTimeToWithdraw : kBriefWait * 5),
                     rootName_);
      return reply;
    } catch (const Error& error) {
      if (const auto cause = cancellationOf(deadline_)) throw Error(*cause);
      if (error.code() != ncclRemoteError) throw;
      return std::nullopt;
    }
  }

  void withdraw(const Socket& socket, const std::optional<Error>& cancellation) {
    using enum Withdrawal::Reason;
    Withdrawal withdrawal{.reason = timedOut};
    if (cancellation)
      withdrawal = {cancellation->code() == ncclRemoteError ? failedElsewhere : aborted,
                    ErrorText(cancellation->what())};
    std::ignore = socket.sendSome(bytesOf(withdrawal));
    hasWithdrawn_ = true;
  }

  [[noreturn]] static void failLost(std::string_view name) {
    throw RootLost(ncclRemoteError, text("{} died or exited before all ranks had met", name));
  }
  [[noreturn]] void failLost() const {
    failLost(id_.root.isFixed() ? "rank 0, which runs the bootstrap root," : rootName_);
  }

  [[noreturn]] void failRejected() const {
    fail(ncclRemoteError, "{} at {} does not know this job{}", rootName_, id_.root.toString(),
         id_.root.isFixed() ? "; is BRAID_SECRET the same on all ranks?" : "");
  }

  const UniqueId id_;  ///< Where the rank checks in: the root, or its relay.
  const int share_;    ///< How many ranks check in there.
  CheckIn request_;
  const Deadline& deadline_;
  std::string rootName_;
  std::optional<Deadline> rejectionDeadline_;  ///< Runs while the listener keeps dropping this rank.
  bool isRecorded_ = false;                    ///< Whether the root counts this rank among its own.
  bool hasWithdrawn_ = false;
};

/// Gives late ranks a moment to learn of a failure from a root or relay in this process.
void lingerFor(const JobIds& ids, const Deadline& deadline) {
  RootServer::ofThisProcess().linger(ids.id.secret, deadline);
  if (ids.relay) RootServer::ofThisProcess().linger(ids.relay->id.secret, deadline);
}

/// Call it once for each rendezvous, since it replaces a root that is running.
void startIfFixed(const UniqueId& id, int rank) {
  if (id.root.isFixed() && rank == 0) RootServer::ofThisProcess().openFixed(id);
}

void reportFailure(const JobIds& ids, int rank, int ranks, const Error& cause, bool mayStartRoot) {
  try {
    if (mayStartRoot) startIfFixed(ids.id, rank);
    const ErrorText message(blamedOn(rank, cause));
    const Deadline deadline(kBriefWait);
    RootClient(ids, {.rank = rank, .ranks = ranks, .code = cause.code(), .cause = message}, deadline).awaitOutcome();
    lingerFor(ids, deadline);
  } catch (const Error& error) {
    if (ids.relay) return reportFailure(ids.id, rank, ranks, cause, /*mayStartRoot=*/false);
    log::warn("cannot tell the other ranks that this one failed: {}", error.what());
  }
}

}  // namespace

UniqueId startRoot() { return RootServer::ofThisProcess().open(true); }

UniqueId startChildRoot() { return RootServer::ofThisProcess().open(false); }

UniqueId fixedRoot(const HostAndPort& address, const NetworkSettings& settings, std::string_view purpose) {
  const std::string seed = text("{}\n{}\n{}", address.port, purpose, settings.secret);
  const auto bytes = std::as_bytes(std::span(seed));
  return {.secret = {hashOf(bytes, 1), hashOf(bytes, 2)}, .root = AddressList::fixedAt(address, settings.family)};
}

UniqueId makeUniqueId() {
  const NetworkSettings settings = loadSettings().network;
  if (!settings.rootAddress) return startRoot();
  return fixedRoot(*settings.rootAddress, settings, "");
}

JobIds spreadOver(std::span<const ncclUniqueId> ids, int rank, int ranks) {
  std::vector<UniqueId> used;
  std::ranges::transform(ids.first(std::min(ids.size(), kMaxIdsInUse)), std::back_inserter(used), UniqueId::unpack);
  JobIds chosen(used.front());
  if (rank < 0 || rank >= ranks || ranks > kMaxRanks) return chosen;  // The root refuses those.
  const auto count = static_cast<int>(used.size());
  if (rank >= count && rank < std::ssize(ids)) {
    const UniqueId spare = UniqueId::unpack(ids[rank]);
    if (!spare.root.isFixed() && std::ranges::count(used, spare.secret, &UniqueId::secret) == 0)
      cancelRoot(spare, 0, 1, {ncclInvalidUsage, "the id was spare"});
  }
  const int index = rank * count / ranks;
  const UniqueId& own = used[index];
  int sharers = 0;
  for (int i = 0; i < count; ++i) {
    if (used[i].secret == own.secret) sharers += ceilDiv((i + 1) * ranks, count) - ceilDiv(i * ranks, count);
  }
  // A fixed root, as under NCCL_COMM_ID, runs only once rank 0 uses it, and so neither is a relay nor has any.
  if (own.root.isFixed() || chosen.id.root.isFixed()) return chosen;
  chosen.share = sharers;
  if (own.secret != chosen.id.secret) chosen.relay = {own, index};
  return chosen;
}

AddressList checkIn(const JobIds& ids, int rank, int ranks, const AddressList& addresses, const Deadline& deadline) {
  try {
    // After its check-in and before it has joined the ring, a rank has no way to tell the others that it has run out
    // of descriptors. So it first proves that it can open enough.
    constexpr size_t kDescriptorsForRing = 8;
    [[maybe_unused]] const std::array<Waker, kDescriptorsForRing> spare;
  } catch (const Error& error) {
    cancelRoot(ids, rank, ranks, error);
    throw;
  }
  RootClient client(ids, {.rank = rank, .ranks = ranks, .addresses = addresses}, deadline);
  CheckInReply reply;
  try {
    startIfFixed(ids.id, rank);
    reply = client.awaitOutcome();
  } catch (const RootLost& error) {
    // A relay may have ended before the root knew of it.
    if (ids.relay) cancelRoot(ids.id, rank, ranks, error);
    throw;
  } catch (const Error& error) {
    if (const std::optional<Error> cancellation = cancellationOf(deadline)) {
      if (!client.hasWithdrawn()) reportFailure(ids, rank, ranks, *cancellation, /*mayStartRoot=*/false);
      throw Error(*cancellation);
    }
    if (ids.relay) cancelRoot(ids.id, rank, ranks, error);
    if (error.code() != ncclRemoteError || ids.id.root.isFixed()) throw;
    fail(ncclRemoteError, "{}. An id serves only one communicator, and only while the process that made it lives",
         error.what());
  }
  if (reply.code == ncclSuccess) return reply.successor;
  lingerFor(ids, deadline);
  fail(errorCode(reply.code), "{}", reply.cause.view());
}

void cancelRoot(const JobIds& ids, int rank, int ranks, const Error& cause) {
  reportFailure(ids, rank, ranks, cause, /*mayStartRoot=*/true);
}

void stopRoot(const UniqueId& id, const Error& cause) { RootServer::ofThisProcess().stop(id.secret, cause); }

std::string blamedOn(int rank, const Error& error) {
  return error.code() == ncclRemoteError ? error.what() : text("rank {} failed: {}", rank, error.what());
}

}  // namespace braid
