#include "bootstrap/control_ring.hpp"

#include "base/log.hpp"
#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"

namespace braid {
namespace {

constexpr size_t kMaxBodyBytes = 4096;
/// A rank can be one all-gather ahead of another, never two.
constexpr size_t kMaxBlocksAhead = 2;
constexpr std::chrono::milliseconds kTick{200};
/// A rank that vanishes may have passed on all that others need; that takes no longer than this to arrive.
constexpr std::chrono::milliseconds kTimeInFlight{1000};
constexpr Seconds kSendLimit{10};

}  // namespace

ControlRing::ControlRing(const UniqueId& id, int rank, int ranks, Observer& observer)
    : id_(id),
      rank_(rank),
      ranks_(ranks),
      observer_(observer),
      gate_(std::make_unique<Gate>(Gate::OnNetwork{}, 0, id.secret)) {}

void ControlRing::join(const Patience& patience) {
  const Contact successor = checkIn(id_, rank_, ranks_, gate_->contact(), patience);
  blocks_.resize(ranks_);
  if (ranks_ == 1) {
    gate_.reset();
    return;
  }
  Knock knocking(successor, id_.secret, {}, text("rank {}", neighbour(kSuccessor)));
  std::optional<Socket> answered;
  while (!(answered = knocking.advance())) {
    if (auto guest = gate_ ? gate_->admit() : std::nullopt) {
      gate_.reset();
      connections_[kPredecessor].socket = std::move(guest->socket);
    }
    patience.check("the next rank");
    std::vector<pollfd> watched;
    knocking.watch(watched);
    if (gate_) gate_->watch(watched);
    poll(watched.data(), watched.size(), Patience::kNap.count());
  }
  Socket socket = std::move(*answered);
  {
    const std::scoped_lock lock(sending_);
    connections_[kSuccessor].socket = std::move(socket);
  }
  // The thread accepts the predecessor, so that word of its death can arrive from the other side meanwhile.
  thread_ = startThread("braid-control", [this] { serve(); });
}

ControlRing::~ControlRing() {
  if (!thread_.joinable()) return;
  stop_.wake();
  thread_.join();
  try {
    for (const Side side : {kSuccessor, kPredecessor}) send(side, Kind::goodbye, rank_, finishedGathers_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the closing socket tells the neighbours too.
  }
}

void ControlRing::announceFailure(const Error& error) {
  if (failureRelayed_.exchange(true, std::memory_order_relaxed)) return;
  const std::string_view cause = std::string_view(error.what()).substr(0, kMaxBodyBytes);
  for (const Side side : {kSuccessor, kPredecessor}) {
    send(side, Kind::failure, rank_, error.code(), std::as_bytes(std::span(cause)));
  }
}

void ControlRing::send(Side side, Kind kind, int origin, int value, std::span<const std::byte> body) {
  const Header header{static_cast<uint32_t>(kind), origin, value, static_cast<uint32_t>(body.size())};
  std::vector<std::byte> frame(sizeof header + body.size());
  std::ranges::copy(body, std::ranges::copy(bytesOf(header), frame.begin()).out);
  const std::scoped_lock lock(sending_);
  if (!connections_[side].socket) return;
  try {
    connections_[side].socket.send(frame, Patience(kSendLimit), "a neighbour");
  } catch (const Error& error) {
    if (error.code() != ncclRemoteError) throw;  // Reading tells how a closed connection ended.
  }
}

void ControlRing::allGatherBytes(std::span<const std::byte> own, std::span<std::byte> all, const Patience& patience) {
  if (ranks_ > 1) send(kSuccessor, Kind::block, rank_, 0, own);
  std::unique_lock lock(mutex_);
  while (ranksHeard_ < ranks_ - 1) {
    patience.check("the other ranks");
    throwIfAbandoned(finishedGathers_);
    changed_.wait_for(lock, Patience::kNap);
  }
  for (int rank = 0; rank < ranks_; ++rank) {
    const std::span<const std::byte> block = rank == rank_ ? own : blocks_[rank].front();
    if (block.size() != own.size()) fail(ncclInvalidUsage, "rank {} is in another set-up call than this rank", rank);
    std::ranges::copy(block, all.subspan(rank * own.size()).begin());
    if (rank == rank_) continue;
    blocks_[rank].pop_front();
    if (blocks_[rank].empty()) --ranksHeard_;
  }
  ++finishedGathers_;
}

void ControlRing::throwIfAbandoned(int gather) const {
  for (const Departure& departure : departures_) {
    if (departure.finishedGathers <= gather && Clock::now() >= departure.certainAt) {
      fail(ncclRemoteError, "rank {} left while the others needed it for set-up", departure.rank);
    }
  }
}

void ControlRing::serve() {
  try {
    for (pollfd stop = stop_.readable(); poll(&stop, 1, 0) <= 0;) serveOnce();
  } catch (const std::exception&) {
    const Error error = currentError();
    observer_.peerFailed(error);
    try {
      announceFailure({ncclRemoteError, text("rank {} failed: {}", rank_, error.what())});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nothing is left to try.
    }
  }
}

void ControlRing::serveOnce() {
  std::vector<pollfd> watched{stop_.readable()};
  if (gate_) gate_->watch(watched);
  for (const Connection& connection : connections_) {
    if (connection.socket && !connection.ended) watched.push_back(connection.socket.readable());
  }
  poll(watched.data(), watched.size(), kTick.count());

  if (auto guest = gate_ ? gate_->admit() : std::nullopt) {
    gate_.reset();
    const std::scoped_lock lock(sending_);
    connections_[kPredecessor].socket = std::move(guest->socket);
  }
  read(kPredecessor);
  read(kSuccessor);
  observer_.tick();
}

void ControlRing::read(Side side) {
  Connection& connection = connections_[side];
  if (!connection.socket || connection.ended) return;
  std::array<std::byte, 4 * kMaxBodyBytes> arrived;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const auto got = connection.socket.receiveSome(arrived);
  if (!got) {
    connection.ended = true;
    noteDeparture(Kind::lost, neighbour(side), 0);
    return;
  }
  connection.unread.insert(connection.unread.end(), arrived.begin(), arrived.begin() + *got);

  std::span<const std::byte> rest = connection.unread;
  for (Header header{}; rest.size() >= sizeof header;) {
    std::memcpy(&header, rest.data(), sizeof header);
    if (header.bytes > kMaxBodyBytes || header.kind > static_cast<uint32_t>(Kind::lost) || header.origin < 0 ||
        header.origin >= ranks_) {
      fail(ncclInternalError, "rank {} sent a malformed control message", neighbour(side));
    }
    if (rest.size() < sizeof header + header.bytes) break;
    handle(side, header, rest.subspan(sizeof header, header.bytes));
    rest = rest.subspan(sizeof header + header.bytes);
  }
  connection.unread.erase(connection.unread.begin(), connection.unread.end() - std::ssize(rest));
}

void ControlRing::handle(Side side, const Header& header, std::span<const std::byte> body) {
  const auto kind = static_cast<Kind>(header.kind);
  if (kind == Kind::block) {
    // Passing it on first means that a rank which has finished an all-gather owes the others nothing.
    if (neighbour(kSuccessor) != header.origin) send(kSuccessor, kind, header.origin, 0, body);
    const std::scoped_lock lock(mutex_);
    auto& queue = blocks_[header.origin];
    if (queue.size() == kMaxBlocksAhead) fail(ncclInternalError, "rank {} ran ahead in set-up", header.origin);
    queue.emplace_back(body.begin(), body.end());
    if (queue.size() == 1 && ++ranksHeard_ == ranks_ - 1) changed_.notify_all();
  } else if (kind == Kind::failure) {
    if (failureRelayed_.exchange(true, std::memory_order_relaxed)) return;
    send(side == kSuccessor ? kPredecessor : kSuccessor, kind, header.origin, header.value, body);
    observer_.peerFailed({errorCode(header.value), {reinterpret_cast<const char*>(body.data()), body.size()}});
  } else {
    noteDeparture(kind, header.origin, header.value);
  }
}

void ControlRing::noteDeparture(Kind kind, int rank, int finishedGathers) {
  {
    const std::scoped_lock lock(mutex_);
    if (rank == rank_ || std::ranges::find(departures_, rank, &Departure::rank) != departures_.end()) return;
    departures_.push_back({rank, finishedGathers, kind == Kind::lost ? Clock::now() + kTimeInFlight : Clock::now()});
  }
  for (const Side side : {kSuccessor, kPredecessor}) send(side, kind, rank, finishedGathers);
  observer_.peerLeft(rank, kind == Kind::goodbye);
}

}  // namespace braid
