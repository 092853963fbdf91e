#include "bootstrap/rendezvous.hpp"

#include <condition_variable>
#include <map>
#include <memory>

#include "base/log.hpp"
#include "base/system.hpp"

namespace braid {
namespace {

constexpr std::string_view kHost = "the process that made the unique id";
/// How long a farewell to or from the meeting may take.
constexpr Seconds kBrief{1};

using Cause = FixedText<460>;

struct CheckIn {
  int32_t rank = 0;
  int32_t ranks = 0;
  int32_t code = ncclSuccess;  ///< Anything else calls the meeting off.
  Address listening;
  Cause cause;
};

struct Reply {
  int32_t code = ncclSuccess;
  Address successor;
  Cause cause;
};

/// What a waiting rank sends when its time is up, to learn who is missing.
constexpr std::byte kTimeIsUp{1};

void tell(const Socket& socket, const Reply& reply) {
  try {
    socket.send(bytesOf(reply), Patience(kBrief), "a rank");
  } catch (const Error& error) {
    log::warn("{}", error.what());  // Its neighbours in the ring will miss it.
  }
}

class Meeting {
 public:
  void admit(Socket socket, const CheckIn& rank) {
    ++arrivals_;
    if (!failure_) {
      if (const auto objection = objectionTo(rank)) callOff(*objection);
    }
    if (rank.ranks <= kMaxRanks) expected_ = std::max(expected_, rank.ranks);
    if (failure_) {
      tell(socket, replyWith(*failure_));
      return;
    }
    waiting_[rank.rank] = {std::move(socket), rank.listening};
    if (std::ssize(waiting_) < expected_) return;
    for (const auto& [number, member] : waiting_) {
      tell(member.socket, {.successor = waiting_.at((number + 1) % expected_).listening});
    }
    waiting_.clear();
  }

  void watch(std::vector<pollfd>& watched) const {
    for (const auto& [number, member] : waiting_) watched.push_back(member.socket.readable());
  }

  /// Notices a waiting rank that has left or run out of time.
  void hear(int descriptor) {
    for (const auto& [number, member] : waiting_) {
      if (member.socket.readable().fd != descriptor) continue;
      std::byte word{};
      const auto got = member.socket.receiveSome({&word, 1});
      if (!got) {
        callOff({ncclRemoteError, text("rank {} left before all ranks had arrived", number)});
      } else if (*got > 0) {
        callOff(
            {ncclRemoteError, text("BRAID_INIT_TIMEOUT passed on rank {}, and {} never arrived", number, absent())});
      }
      return;
    }
  }

  void callOff(const Error& cause) {
    failure_ = cause;
    for (const auto& [number, member] : waiting_) tell(member.socket, replyWith(cause));
    waiting_.clear();
  }

  [[nodiscard]] bool hasWaiting() const { return !waiting_.empty(); }
  /// A failed meeting stays until every rank has come and heard why.
  [[nodiscard]] bool isOver() const { return arrivals_ > 0 && arrivals_ >= expected_ && waiting_.empty(); }

 private:
  struct Member {
    Socket socket;
    Address listening;
  };

  static Reply replyWith(const Error& error) { return {.code = error.code(), .cause = Cause(error.what())}; }

  [[nodiscard]] std::optional<Error> objectionTo(const CheckIn& rank) const {
    if (rank.code != ncclSuccess) return Error(errorCode(rank.code), std::string(rank.cause.view()));
    if (rank.ranks < 1 || rank.ranks > kMaxRanks) {
      return Error(ncclInvalidArgument,
                   text("rank {} gave a rank count of {}; it must be from 1 to {}", rank.rank, rank.ranks, kMaxRanks));
    }
    if (rank.rank < 0 || rank.rank >= rank.ranks) {
      return Error(ncclInvalidArgument, text("rank {} is out of range for {} ranks", rank.rank, rank.ranks));
    }
    if (!waiting_.empty() && rank.ranks != expected_) {
      return Error(ncclInvalidUsage, text("rank counts differ: rank {} gave {} and rank {} gave {}",
                                          waiting_.begin()->first, expected_, rank.rank, rank.ranks));
    }
    if (waiting_.contains(rank.rank)) return Error(ncclInvalidUsage, text("rank {} was given twice", rank.rank));
    return std::nullopt;
  }

  [[nodiscard]] std::string absent() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < expected_; ++rank) {
      if (!waiting_.contains(rank)) ranks.push_back(rank);
    }
    return text("rank{} {}", ranks.size() == 1 ? "" : "s", formatRanks(ranks));
  }

  int arrivals_ = 0;
  int expected_ = 0;
  std::map<int, Member> waiting_;
  std::optional<Error> failure_;
};

/// Holds the meetings of one process.
class Venue {
 public:
  /// A forked child has the parent's venue but not its thread, so it makes its own. None is ever destroyed.
  static Venue& ofThisProcess() {
    static std::atomic<Venue*> current{nullptr};
    Venue* known = current.load(std::memory_order_acquire);
    if (known != nullptr && known->process_ == getpid()) return *known;
    auto fresh = std::make_unique<Venue>();
    const bool won =
        current.compare_exchange_strong(known, fresh.get(), std::memory_order_acq_rel, std::memory_order_acquire);
    return won ? *fresh.release() : *known;
  }

  UniqueId open() {
    const std::scoped_lock lock(mutex_);
    if (!gate_) {
      auto gate = std::make_unique<Gate>(Address::loopback(), sizeof(CheckIn),
                                         [this](const Secret& secret) { return meetings_.contains(secret); });
      startThread("braid-meeting", [this] { serve(); }).detach();
      gate_ = std::move(gate);
    }
    const UniqueId id{.secret = randomValue<Secret>(), .rendezvous = gate_->address()};
    meetings_[id.secret];
    return id;
  }

  /// If the failed meeting is held here, gives late ranks a moment to hear the cause before this process may exit.
  void linger(const Secret& secret) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kBrief, [&] { return !meetings_.contains(secret); });
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (!meetings_.empty()) {
      std::vector<pollfd> watched;
      for (const auto& [secret, meeting] : meetings_) meeting.watch(watched);
      const size_t members = watched.size();
      gate_->watch(watched);
      lock.unlock();
      poll(watched.data(), watched.size(), -1);
      lock.lock();
      attend(std::span(watched).first(members));
      std::erase_if(meetings_, [](const auto& entry) { return entry.second.isOver(); });
      changed_.notify_all();
    }
    gate_.reset();
  }

  void attend(std::span<const pollfd> members) {
    try {
      for (const pollfd& member : members) {
        if (member.revents == 0) continue;
        for (auto& [secret, meeting] : meetings_) meeting.hear(member.fd);
      }
      while (auto guest = gate_->admit()) {
        const auto found = meetings_.find(guest->secret);
        if (found != meetings_.end()) found->second.admit(std::move(guest->socket), guest->greetingAs<CheckIn>());
      }
    } catch (const std::exception&) {
      // Most likely out of descriptors. Calling off the meetings under way frees theirs.
      const Error error = currentError();
      for (auto& [secret, meeting] : meetings_) {
        if (meeting.hasWaiting()) meeting.callOff({error.code(), text("{} failed: {}", kHost, error.what())});
      }
      std::this_thread::sleep_for(Patience::kNap);
    }
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Gate> gate_;
  std::map<Secret, Meeting> meetings_;
};

Reply awaitReply(const UniqueId& id, const CheckIn& request, const Patience& patience) {
  const Socket socket = knock(id.rendezvous, id.secret, bytesOf(request), Patience(kBrief * 30), kHost);
  Reply reply;
  pollfd answer = socket.readable();
  while (poll(&answer, 1, Patience::kNap.count()) <= 0) {
    if (patience.expired()) {
      socket.send(bytesOf(kTimeIsUp), Patience(kBrief), kHost);
      break;
    }
    patience.check(kHost);
  }
  socket.receive(writableBytesOf(reply), Patience(kBrief), kHost);
  return reply;
}

}  // namespace

UniqueId openMeeting() { return Venue::ofThisProcess().open(); }

Address checkIn(const UniqueId& id, int rank, int ranks, const Address& listening, const Patience& patience) {
  Reply reply;
  try {
    reply = awaitReply(id, {.rank = rank, .ranks = ranks, .listening = listening}, patience);
  } catch (const Error& error) {
    if (error.code() != ncclRemoteError) throw;
    fail(ncclRemoteError, "{}. An id serves one communicator, on its maker's host, while its maker lives",
         error.what());
  }
  if (reply.code == ncclSuccess) return reply.successor;
  Venue::ofThisProcess().linger(id.secret);
  fail(errorCode(reply.code), "{}", reply.cause.view());
}

void callOffMeeting(const UniqueId& id, int rank, int ranks, const Error& cause) {
  try {
    const Cause told(text("rank {} failed: {}", rank, cause.what()));
    awaitReply(id, {.rank = rank, .ranks = ranks, .code = cause.code(), .cause = told}, Patience(kBrief));
    Venue::ofThisProcess().linger(id.secret);
  } catch (const Error& error) {
    log::warn("cannot tell the other ranks that this one failed: {}", error.what());
  }
}

}  // namespace braid
