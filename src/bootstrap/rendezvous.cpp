#include "bootstrap/rendezvous.hpp"

#include <condition_variable>
#include <memory>
#include <memory_resource>

#include "base/settings.hpp"
#include "base/system.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/root.hpp"

namespace braid {
namespace {

constexpr std::string_view kHost = "the process that made the unique id";
constexpr std::string_view kFixedHost = "rank 0's meeting place";
/// How long a farewell to or from the meeting may take.
constexpr Seconds kBrief{1};
/// The time that a meeting is given for each check-in, in jobs so large that they would swamp it.
constexpr Seconds kCheckInTime{250e-6};
constexpr int kFewRanks = 64;
/// How long a gate may keep turning a rank away. It does so for a moment when flooded, or between two meetings.
constexpr Seconds kMostRejection{5};

/// Holds the meetings of one process.
class RootServer {
 public:
  /// A forked child has the parent's venue but not its thread, so it makes its own. None is ever destroyed.
  static RootServer& ofThisProcess() {
    static std::atomic<RootServer*> current{nullptr};
    RootServer* known = current.load(std::memory_order_acquire);
    if (known != nullptr && known->process_ == getpid()) return *known;
    auto fresh = std::make_unique<RootServer>();
    const bool won =
        current.compare_exchange_strong(known, fresh.get(), std::memory_order_acq_rel, std::memory_order_acquire);
    return won ? *fresh.release() : *known;
  }

  UniqueId open() {
    const std::scoped_lock lock(mutex_);
    const auto secret = randomValue<Secret>();
    return {.secret = secret, .rendezvous = open(secret, {})};
  }

  void openFixed(const UniqueId& id) {
    std::unique_lock lock(mutex_);
    // The last meeting under this id may still have ranks to tell. If it failed, some may never come.
    changed_.wait_for(lock, kBrief, [&] { return !meetings_.contains(id.secret); });
    meetings_.erase(id.secret);
    open(id.secret, {.fixed = id.rendezvous});
  }

  /// If the failed meeting is held here, gives late ranks a moment to hear the cause before this process may exit.
  void linger(const Secret& secret) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kBrief, [&] { return !meetings_.contains(secret); });
  }

 private:
  struct Held {
    uint16_t port;
    BootstrapRoot meeting;
  };

  AddressList open(const Secret& secret, const Listener::OnNetwork& place) {
    const uint16_t port = place.fixed ? place.fixed->ports[0] : 0;
    if (!gates_.contains(port)) {
      auto listener = std::make_unique<Listener>(place, sizeof(CheckIn),
                                                 [this](const Secret& given) { return meetings_.contains(given); });
      if (!waker_) {
        auto waker = std::make_unique<Waker>();
        startThread("braid-meeting", [this] { serve(); }).detach();
        waker_ = std::move(waker);
      }
      gates_[port] = std::move(listener);
      waker_->wake();
    }
    meetings_.emplace(secret, Held{port});
    return gates_[port]->addressList();
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (!meetings_.empty()) {
      std::vector<pollfd> watched;
      for (const auto& [secret, held] : meetings_) held.meeting.watch(watched);
      const size_t members = watched.size();
      for (const auto& [port, listener] : gates_) listener->watch(watched);
      watched.push_back(waker_->readable());
      const bool isEnding =
          std::ranges::any_of(meetings_, [](const auto& entry) { return entry.second.meeting.isEnding(); });
      lock.unlock();
      poll(watched.data(), watched.size(), isEnding ? 1000 : -1);
      lock.lock();
      waker_->clear();
      attend(std::span(watched).first(members));
      std::erase_if(meetings_, [](const auto& entry) { return entry.second.meeting.isOver(); });
      std::erase_if(gates_, [&](const auto& listener) {
        return std::ranges::none_of(meetings_, [&](const auto& entry) { return entry.second.port == listener.first; });
      });
      changed_.notify_all();
    }
    gates_.clear();
    waker_.reset();
  }

  void attend(std::span<const pollfd> members) {
    try {
      for (const pollfd& member : members) {
        if (member.revents == 0) continue;
        for (auto& [secret, held] : meetings_) held.meeting.hear(member.fd);
      }
      for (const auto& [port, listener] : gates_) {
        while (auto guest = listener->accept()) {
          const auto found = meetings_.find(guest->secret);
          if (found == meetings_.end()) continue;
          found->second.meeting.admit(std::move(guest->socket), guest->helloAs<CheckIn>());
          if (found->second.meeting.isOver()) meetings_.erase(found);
        }
      }
    } catch (const std::exception&) {
      // Most likely out of descriptors. Calling off the meetings under way frees theirs.
      const Error error = currentError();
      for (auto& [secret, held] : meetings_) {
        if (held.meeting.hasWaiting()) held.meeting.callOff({error.code(), text("{} failed: {}", kHost, error.what())});
      }
      std::this_thread::sleep_for(Deadline::kCheckInterval);
    }
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Waker> waker_;                         ///< Exists while the thread runs.
  std::map<uint16_t, std::unique_ptr<Listener>> gates_;  ///< By fixed port, or 0.
  /// An id that is never used stays for good. Scattered over the heap, each would keep a page from being reused.
  std::pmr::unsynchronized_pool_resource pool_;
  std::pmr::map<Secret, Held> meetings_{&pool_};
};

/// One rank's dealings with a meeting.
class Visit {
 public:
  Visit(const UniqueId& id, const CheckIn& request, const Deadline& deadline)
      : id_(id), request_(request), deadline_(deadline), host_(id.rendezvous.isFixed() ? kFixedHost : kHost) {}

  Reply awaitOutcome() {
    if (id_.rendezvous.isFixed() && request_.rank == 0) RootServer::ofThisProcess().openFixed(id_);
    const int crowd = std::clamp(request_.ranks, kFewRanks, kMaxRanks);
    if (crowd > kFewRanks) pause(kCheckInTime * std::clamp(request_.rank, 0, crowd));
    for (Seconds delay = kCheckInTime * crowd;; delay = std::min(2 * delay, Seconds(kBrief / 2))) {
      request_.isOutOfTime = deadline_.expired() ? 1 : 0;
      const std::optional<Reply> reply = ask();
      if (reply && reply->code != ncclInProgress) return *reply;
      if (request_.isOutOfTime != 0) deadline_.check(host_);
      pause(delay);
    }
  }

 private:
  void pause(Seconds delay) const {
    for (const auto end = Clock::now() + delay; Clock::now() < end && !deadline_.expired();) {
      deadline_.check(host_);
      std::this_thread::sleep_for(std::min<Seconds>(end - Clock::now(), Deadline::kCheckInterval));
    }
  }

  /// Empty if it is worth asking again.
  std::optional<Reply> ask() {
    Socket socket;
    try {
      socket = connectToListener(id_.rendezvous, id_.secret, bytesOf(request_),
                                 request_.isOutOfTime != 0 ? Deadline(kBrief) : deadline_, host_);
    } catch (const Error& error) {
      const bool mayOpenYet = id_.rendezvous.isFixed() && request_.isOutOfTime == 0;
      if (error.code() == ncclRemoteError && mayOpenYet) return std::nullopt;
      // The meeting may have run out of time too, and closed.
      if (rejection_ && request_.isOutOfTime != 0) failRejected();
      throw;
    }
    for (pollfd answer = socket.readable(); poll(&answer, 1, Deadline::kCheckInterval.count()) <= 0;) {
      if (deadline_.expired()) {
        socket.send(bytesOf(kTimeIsUp), Deadline(kBrief), host_);
        break;
      }
      try {
        deadline_.check(host_);
      } catch (const Error&) {
        std::ignore = socket.sendSome(bytesOf(deadline_.expired() ? kTimeIsUp : kWithdraws));
        throw;
      }
    }
    try {
      Reply reply;
      socket.receive(writableBytesOf(reply), Deadline(kBrief * 5), host_);
      rejection_.reset();
      return reply;
    } catch (const Error& error) {
      if (!rejection_) rejection_.emplace(id_.rendezvous.isFixed() ? kMostRejection : kBrief / 4);
      if (error.code() != ncclRemoteError) throw;
      if (!rejection_->expired() && request_.isOutOfTime == 0) return std::nullopt;
      failRejected();
    }
  }

  [[noreturn]] void failRejected() const {
    fail(ncclRemoteError, "{} at {} does not know this job{}", host_, id_.rendezvous.toString(),
         id_.rendezvous.isFixed() ? "; is BRAID_SECRET the same on all ranks?" : "");
  }

  const UniqueId& id_;
  CheckIn request_;
  const Deadline& deadline_;
  std::string_view host_;
  std::optional<Deadline> rejection_;
};

/// Between the meeting and the control ring, a rank could not tell the others that it has run out of descriptors.
void requireSpareDescriptors() {
  constexpr size_t kForTheRing = 8;
  [[maybe_unused]] const std::array<Waker, kForTheRing> spare;
}

}  // namespace

UniqueId startRoot() { return RootServer::ofThisProcess().open(); }

UniqueId fixedRoot(const HostAndPort& place, const NetworkSettings& settings, std::string_view purpose) {
  const std::string words = text("{}\n{}\n{}", place.port, purpose, settings.secret);
  const auto bytes = std::as_bytes(std::span(words));
  return {.secret = {hashOf(bytes, 1), hashOf(bytes, 2)}, .rendezvous = AddressList::fixedAt(place, settings.family)};
}

UniqueId makeUniqueId() {
  const NetworkSettings settings = loadSettings().network;
  if (!settings.rootAddress) return startRoot();
  if (settings.secret.empty()) log::warn("NCCL_COMM_ID without BRAID_SECRET lets anyone who reaches that port join");
  return fixedRoot(*settings.rootAddress, settings, "");
}

AddressList checkIn(const UniqueId& id, int rank, int ranks, const AddressList& listening, const Deadline& deadline) {
  try {
    requireSpareDescriptors();
  } catch (const Error& error) {
    cancelRoot(id, rank, ranks, error);
    throw;
  }
  Reply reply;
  try {
    reply = Visit(id, {.rank = rank, .ranks = ranks, .listening = listening}, deadline).awaitOutcome();
  } catch (const Error& error) {
    if (error.code() != ncclRemoteError || id.rendezvous.isFixed()) throw;
    fail(ncclRemoteError, "{}. An id serves one communicator, while its maker lives", error.what());
  }
  if (reply.code == ncclSuccess) return reply.successor;
  RootServer::ofThisProcess().linger(id.secret);
  fail(errorCode(reply.code), "{}", reply.cause.view());
}

void cancelRoot(const UniqueId& id, int rank, int ranks, const Error& cause) {
  try {
    const Cause told(text("rank {} failed: {}", rank, cause.what()));
    const Deadline deadline(kBrief);
    Visit(id, {.rank = rank, .ranks = ranks, .code = cause.code(), .cause = told}, deadline).awaitOutcome();
    RootServer::ofThisProcess().linger(id.secret);
  } catch (const Error& error) {
    log::warn("cannot tell the other ranks that this one failed: {}", error.what());
  }
}

}  // namespace braid
