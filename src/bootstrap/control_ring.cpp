#include "bootstrap/control_ring.hpp"

#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"

namespace braid {
namespace {

using Kind = ControlMessage::Kind;
using std::chrono::milliseconds;

constexpr size_t kMaxCauseBytes = 4096;
constexpr size_t kNoticesRemembered = 4096;
constexpr size_t kNoticesRepeated = 32;
/// When a whole job ends, departures travel in batches and not one by one.
constexpr milliseconds kNewsInterval{30};
constexpr milliseconds kTimeToFlush{200};
/// How long an all-gather outlasts a rank that vanished: one that it waits for, whose failure may be on its way and say
/// more, and any other, which may have passed on all that is needed.
constexpr milliseconds kTimeToHearWhy{300};
constexpr milliseconds kTimeInFlight{3000};

/// A block of the first all-gather. Its last one tells a rank whom to dial for the next round.
struct AddressLists {
  AddressList own;
  AddressList successor;
};

Bytes copyOf(std::span<const std::byte> bytes) { return {bytes.begin(), bytes.end()}; }

}  // namespace

ControlRing::ControlRing(const UniqueId& id, int rank, int ranks, const Settings& settings, Observer& observer)
    : id_(id),
      rank_(rank),
      ranks_(ranks),
      observer_(observer),
      // The rendezvous refuses a count that is out of range, on all ranks.
      links_(id.secret, rank, std::clamp(ranks, 1, kMaxRanks), Seconds(settings.diagnostics.peerTimeout), *this) {}

void ControlRing::join(const Deadline& deadline) {
  const AddressLists own{links_.addressList(), checkIn(id_, rank_, ranks_, links_.addressList(), deadline)};
  fates_.resize(ranks_);
  startGather(bytesOf(own));
  thread_ = startThread("braid-control", [this] { serve(); });
  finishGather(deadline);
}

ControlRing::~ControlRing() {
  if (!thread_.joinable()) return;
  stopping_.store(true, std::memory_order_relaxed);
  wake();
  thread_.join();
  try {
    sayGoodbye();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the closing sockets tell the neighbours too.
  }
}

void ControlRing::sayGoodbye() {
  std::unique_lock lock(mutex_);
  note({finishedGathers_, rank_, static_cast<uint32_t>(DepartureKind::left)});
  spreadNews();
  for (const Deadline deadline(kTimeToFlush); links_.isBusy() && !deadline.expired();) {
    std::vector<pollfd> watched;
    milliseconds limit = Deadline::kCheckInterval;
    links_.watch(watched, limit);
    poll(watched.data(), watched.size(), static_cast<int>(limit.count()));
    links_.serve(watched);
  }
}

// All-gathers

void ControlRing::startGather(std::span<const std::byte> own) {
  if (own.size() > ControlMessage::kMaxBodyBytes)
    fail(ncclInternalError, "{} bytes are too many to gather", own.size());
  const std::scoped_lock lock(mutex_);
  if (startedGathers_ != finishedGathers_) {
    fail(ncclInvalidUsage, "an earlier split or grow of this communicator was cut short; it can only be shrunk");
  }
  addBlock(startedGathers_++, rank_, copyOf(own));
}

std::vector<Bytes> ControlRing::finishGather(const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  const Gather& gather = gatherOf(finishedGathers_);
  while (!gather.isComplete()) {
    deadline.check(text("rank {}, or a rank that it waits for", ahead(gather.awaitedDistance())));
    throwIfAbandoned(gather);
    gathered_.wait_for(lock, Deadline::kCheckInterval);
  }
  std::vector<Bytes> blocks(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) blocks[rank] = *gather.blockOf(rank);
  gathers_.erase(gathers_.begin(), gathers_.find(finishedGathers_++));
  return blocks;
}

void ControlRing::unpack(const std::vector<Bytes>& blocks, std::span<std::byte> all) {
  const size_t size = all.size() / blocks.size();
  for (size_t rank = 0; rank < blocks.size(); ++rank) {
    if (blocks[rank].size() != size) fail(ncclInvalidUsage, "rank {} is in another set-up call than this rank", rank);
    std::ranges::copy(blocks[rank], all.subspan(rank * size).begin());
  }
}

std::pair<uint64_t, uint64_t> ControlRing::gathers() {
  const std::scoped_lock lock(mutex_);
  return {startedGathers_, finishedGathers_};
}

Gather& ControlRing::gatherOf(uint64_t number) {
  return gathers_.try_emplace(number, number, rank_, ranks_).first->second;
}

void ControlRing::addBlock(uint64_t number, int origin, Bytes block) {
  // A rank can be one all-gather ahead of another, never two.
  if (number < finishedGathers_ || number > finishedGathers_ + 1) return;
  if (number == 0) learnAddresses(origin, block);
  Gather& gather = gatherOf(number);
  gather.add(origin, std::move(block));
  while (const int distance = gather.takeReadyRound()) {
    Bytes frames;
    gather.appendRound(distance, frames);
    links_.send(ahead(-distance), frames);
  }
  if (gather.isComplete()) {
    gathered_.notify_all();
  } else if (number == 0) {
    links_.reach(ahead(gather.awaitedDistance()));
  }
}

void ControlRing::learnAddresses(int origin, const Bytes& block) {
  AddressLists addressLists;
  if (block.size() != sizeof addressLists) fail(ncclInternalError, "rank {} sent a malformed address", origin);
  std::ranges::copy(block, writableBytesOf(addressLists).begin());
  const int next = (origin + 1) % ranks_;
  if (!isGone(fates_[origin].departure.how())) links_.learn(origin, addressLists.own);
  if (!isGone(fates_[next].departure.how())) links_.learn(next, addressLists.successor);
}

void ControlRing::throwIfAbandoned(const Gather& gather) const {
  for (const Departure& reported : news_) {
    const auto& [departure, since, tried] = fates_[reported.rank];
    if (!isGone(departure.how()) || departure.finishedGathers > finishedGathers_) continue;
    const bool isAwaited = departure.rank == ahead(gather.awaitedDistance());
    const bool left = departure.how() == DepartureKind::left;
    if (left || Clock::now() - since > (isAwaited ? kTimeToHearWhy : kTimeInFlight)) {
      fail(ncclRemoteError, "{} while the others needed it for set-up{}",
           observer_.describeDeparture(departure.rank, departure.how()), tried.empty() ? "" : "; tried " + tried);
    }
  }
}

// The thread

void ControlRing::serve() {
  for (milliseconds limit{0}; !stopping_.load(std::memory_order_relaxed);) {
    try {
      serveOnce(limit);
      limit = observer_.tick();
    } catch (const std::exception&) {
      const Error error = currentError();
      announceFailure({ncclRemoteError, text("rank {} failed: {}", rank_, error.what())});
      observer_.peerFailed(error);
      std::this_thread::sleep_for(Deadline::kCheckInterval);  // The cause, such as a lack of descriptors, may last.
    }
  }
}

void ControlRing::serveOnce(milliseconds limit) {
  std::vector<pollfd> watched;
  observer_.watch(watched);
  const size_t foreign = watched.size();
  std::unique_lock lock(mutex_);
  links_.watch(watched, limit);
  if (newsSpread_ < news_.size()) limit = std::min(limit, kNewsInterval);
  lock.unlock();
  poll(watched.data(), watched.size(), static_cast<int>(limit.count()));

  lock.lock();
  links_.serve(std::span(watched).subspan(foreign));
  const auto messages = std::exchange(undelivered_, {});
  const std::vector<Departure> news(news_.begin() + static_cast<ptrdiff_t>(newsDelivered_), news_.end());
  newsDelivered_ = news_.size();
  lock.unlock();
  for (const auto& [peer, message] : messages) deliver(peer, message);
  for (const Departure& departure : news) {
    if (departure.rank != rank_) observer_.peerDeparted(departure.rank, departure.how());
  }

  // Only now, so that a rank's last notice is not overtaken by its goodbye.
  lock.lock();
  if (newsSpread_ < news_.size() && Clock::now() >= nextSpread_) {
    spreadNews();
    reachSuccessor();
  }
}

void ControlRing::deliver(int peer, const ControlMessage& message) {
  if (message.kind == Kind::failure) {
    observer_.peerFailed({errorCode(static_cast<int32_t>(message.number)),
                          {reinterpret_cast<const char*>(message.body.data()), message.body.size()}});
  } else if (message.kind == Kind::answer) {
    observer_.answered(message);
  } else if (observer_.noticed(message)) {
    const std::scoped_lock lock(mutex_);
    relay(message, peer);
  }
}

void ControlRing::opened(int peer) {
  Bytes frames;
  if (failure_) failure_->appendTo(frames);
  for (const auto& [number, gather] : gathers_) gather.appendRound((rank_ - peer + ranks_) % ranks_, frames);
  for (const ControlMessage& notice : recentNotices_) notice.appendTo(frames);
  if (!news_.empty()) newsFrom(0).appendTo(frames);
  links_.send(peer, frames);
}

void ControlRing::received(int peer, ControlMessage message) {
  switch (message.kind) {
    case Kind::block:
      addBlock(message.number, message.origin, std::move(message.body));
      return;
    case Kind::departures:
      for (const Departure& departure : message.departures()) {
        if (departure.rank != rank_) note(departure);
      }
      return;
    case Kind::failure:
      if (failure_) return;
      failure_ = message;
      sendToAll(message, peer);
      break;
    case Kind::notice:
      if (!noteSource(message.number, peer)) return;
      break;
    case Kind::answer:
      const auto source = sources_.find(message.number);
      if (source == sources_.end()) return;
      if (source->second == rank_) break;
      send(source->second, message);
      return;
  }
  undelivered_.emplace_back(peer, std::move(message));
}

void ControlRing::send(int peer, const ControlMessage& message) {
  Bytes frame;
  message.appendTo(frame);
  links_.send(peer, frame);
}

void ControlRing::sendToAll(const ControlMessage& message, int except) {
  Bytes frame;
  message.appendTo(frame);
  for (const int peer : links_.connectedPeers()) {
    if (peer != except) links_.send(peer, frame);
  }
}

// Failures and notices

void ControlRing::announceFailure(const Error& error) {
  const std::string_view cause = std::string_view(error.what()).substr(0, kMaxCauseBytes);
  const std::scoped_lock lock(mutex_);
  if (failure_) return;
  failure_ = {Kind::failure, 0, rank_, static_cast<uint64_t>(error.code()), copyOf(std::as_bytes(std::span(cause)))};
  sendToAll(*failure_);
}

void ControlRing::publish(uint8_t topic, uint64_t id, std::span<const std::byte> body) {
  const std::scoped_lock lock(mutex_);
  if (noteSource(id, rank_)) relay({Kind::notice, topic, rank_, id, copyOf(body)}, rank_);
}

void ControlRing::answer(uint64_t notice, std::span<const std::byte> body) {
  const std::scoped_lock lock(mutex_);
  const auto source = sources_.find(notice);
  if (source != sources_.end()) send(source->second, {Kind::answer, 0, rank_, notice, copyOf(body)});
}

bool ControlRing::noteSource(uint64_t notice, int peer) {
  if (!sources_.try_emplace(notice, peer).second) return false;
  heard_.push_back(notice);
  if (heard_.size() > kNoticesRemembered) {
    sources_.erase(heard_.front());
    heard_.pop_front();
  }
  return true;
}

void ControlRing::relay(const ControlMessage& notice, int source) {
  sendToAll(notice, source);
  recentNotices_.push_back(notice);
  if (recentNotices_.size() > kNoticesRepeated) recentNotices_.pop_front();
}

// Departures

void ControlRing::announceRevoked() {
  const std::scoped_lock lock(mutex_);
  note({0, rank_, static_cast<uint32_t>(DepartureKind::revoked)});
  spreadNews();
}

void ControlRing::announceDeath(int peer) {
  const std::scoped_lock lock(mutex_);
  if (isGone(fates_[peer].departure.how())) return;
  lost(peer, DepartureKind::died, "");
  wake();
}

void ControlRing::lost(int peer, DepartureKind how, std::string_view tried) {
  if (isGone(fates_[peer].departure.how())) return;
  note({0, peer, static_cast<uint32_t>(how)});
  if (finishedGathers_ == 0) fates_[peer].tried = tried;
}

void ControlRing::note(const Departure& departure) {
  Fate& fate = fates_[departure.rank];
  if (departure.absence <= fate.departure.absence) return;
  fate.departure = departure;
  fate.since = Clock::now();
  news_.push_back(departure);
  if (isGone(departure.how())) links_.forget(departure.rank);
}

ControlMessage ControlRing::newsFrom(size_t first) const {
  static_assert(kMaxRanks * static_cast<size_t>(DepartureKind::left) * sizeof(Departure) <=
                ControlMessage::kMaxBodyBytes);
  return {.kind = Kind::departures, .origin = rank_, .body = copyOf(std::as_bytes(std::span(news_).subspan(first)))};
}

void ControlRing::spreadNews() {
  sendToAll(newsFrom(std::exchange(newsSpread_, news_.size())));
  nextSpread_ = Clock::now() + kNewsInterval;
}

void ControlRing::reachSuccessor() {
  // Several at once, since each may turn out to be gone as well.
  constexpr int kAtOnce = 2;
  for (int distance = 1, reached = 0; distance < ranks_ && reached < kAtOnce; ++distance) {
    if (isGone(fates_[ahead(distance)].departure.how())) continue;
    links_.reach(ahead(distance));
    ++reached;
  }
}

void ControlRing::reach(int peer) {
  const std::scoped_lock lock(mutex_);
  links_.reach(peer);
}

}  // namespace braid
