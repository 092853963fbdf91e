#include "bootstrap/control_ring.hpp"

#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"
#include "bootstrap/zero_runs.hpp"

namespace braid {
namespace {

using Kind = ControlMessage::Kind;
using std::chrono::milliseconds;

constexpr size_t kMaxBlobBytes = size_t{64} * 1024;
// Each run of zeros saves more than its head takes, but a blob may need two heads with no zeros.
static_assert(kMaxBlobBytes + 2 * sizeof(ZeroRun) <= BruckAllGather::kMaxBlockBytes);
constexpr size_t kMaxCauseBytes = 4096;
constexpr size_t kNoticesRemembered = 4096;
constexpr size_t kNoticesRepeated = 32;
/// The least time between two broadcasts of departures, so that they travel in batches when a whole job ends.
constexpr milliseconds kBroadcastInterval{30};
/// How long a rank that leaves tries to send what it has queued.
constexpr milliseconds kTimeToFlush{200};
/// How long a rank that leaves before the ring has formed waits to tell the previous rank why.
constexpr milliseconds kTimeForPredecessor{500};
/// The same where another rank is at fault. A predecessor that comes later finds the port closed, and blames this rank.
constexpr milliseconds kTimeToPassOnBlame{1200};
/// How long an all-gather goes on after a rank has died or fallen silent. If it is waiting for that very rank, a report
/// of the rank's failure may still be on its way, and would make a better error. Any other rank may have forwarded all
/// its blocks before it went, so the all-gather may yet complete.
constexpr milliseconds kGraceForAwaitedRank{300};
constexpr milliseconds kGraceForOtherRank{1500};

Bytes copyOf(std::span<const std::byte> bytes) { return {bytes.begin(), bytes.end()}; }

Bytes bodyWith(std::span<const std::byte> block) {
  if (block.size() > kMaxBlobBytes) fail(ncclInternalError, "{} bytes are too many to gather", block.size());
  Bytes body;
  BruckAllGather::append(encodeZeroRuns(block), body);
  return body;
}

Departure departureOf(int rank, DepartureKind how) {
  return {.rank = static_cast<int16_t>(rank), .kind = static_cast<uint16_t>(how)};
}

Bytes encode(const ControlMessage& message) {
  Bytes frame;
  message.appendTo(frame);
  return frame;
}

}  // namespace

ControlRing::ControlRing(const JobIds& ids, int rank, int ranks, const Settings& settings, Observer& observer)
    : ids_(ids),
      rank_(rank),
      ranks_(ranks),
      observer_(observer),
      // The size is only clamped here. The bootstrap root refuses one that is out of range, and tells all ranks.
      connections_(ids.id.secret, rank, std::clamp(ranks, 1, kMaxRanks), settings, *this) {}

void ControlRing::join(const Deadline& deadline) {
  RingAddresses own{.own = connections_.addressList()};
  try {
    own.successor = checkIn(ids_, rank_, ranks_, own.own, deadline);
  } catch (const RootLost& error) {
    // The root may have replied to some ranks, and only the ring can tell those what has happened.
    announceFailure(error);
    startServing();
    throw;
  }
  startServing();
  startGather(bytesOf(own));
  finishGather(own_, deadline);
}

void ControlRing::startServing() {
  const std::scoped_lock lock(mutex_);
  peers_.resize(ranks_);
  thread_ = startThread("braid-control", [this] { serve(); });
}

ControlRing::~ControlRing() {
  if (peers_.empty()) return;  // No other rank knows this one's addresses.
  stopping_.store(true, std::memory_order_relaxed);
  wake();
  if (thread_.joinable()) thread_.join();
  try {
    announceLeaving();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the closing sockets tell the neighbours too.
  }
}

void ControlRing::announceLeaving() {
  std::unique_lock lock(mutex_);
  Departure own = departureOf(rank_, DepartureKind::left);
  own.finishedGathers = own_.finished;
  own.finishedForChildren = static_cast<uint32_t>(forChildren_.finished);
  recordDeparture(own);
  broadcastDepartures();
  const Deadline flush(kTimeToFlush);
  const bool blamesOther = failure_ && failure_->number == ncclRemoteError;
  const Deadline predecessor(blamesOther ? kTimeToPassOnBlame : kTimeForPredecessor);
  while ((connections_.isBusy() && !flush.expired()) || (expectsPredecessor() && !predecessor.expired())) {
    std::vector<pollfd> watched;
    milliseconds limit = Deadline::kCheckInterval;
    connections_.watch(watched, limit);
    poll(watched.data(), watched.size(), static_cast<int>(limit.count()));
    connections_.serve(watched);
  }
}

bool ControlRing::expectsPredecessor() const {
  return own_.finished == 0 && ranks_ > 1 && !hasMetPredecessor_ && !isGone(peers_[ahead(-1)].departure.how());
}

// All-gathers

void ControlRing::startGather(std::span<const std::byte> own) {
  Bytes body = bodyWith(own);
  const std::scoped_lock lock(mutex_);
  if (own_.started != own_.finished) fail(ncclInternalError, "an earlier all-gather was cut short");
  addBlocks(own_, own_.started++, rank_, std::move(body));
}

std::vector<Bytes> ControlRing::allGatherBlobs(std::span<const std::byte> own, const Deadline& deadline) {
  startGather(own);
  const BruckAllGather& gather = finishGather(own_, deadline);
  std::vector<Bytes> blocks(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) {
    const size_t size = decodeZeroRuns(gather.blockOf(rank), {});
    if (size > kMaxBlobBytes) fail(ncclInternalError, "rank {} sent a block of {} bytes", rank, size);
    blocks[rank].resize(size);
    decodeZeroRuns(gather.blockOf(rank), blocks[rank]);
  }
  return blocks;
}

const BruckAllGather& ControlRing::gatherOrGiveUp(Series& series, std::optional<uint64_t> number,
                                                  std::span<const std::byte> own, const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  series.started = number.value_or(series.finished) + 1;
  addBlocks(series, series.started - 1, rank_, bodyWith(own));
  lock.unlock();
  try {
    return finishGather(series, deadline);
  } catch (const std::exception&) {
    lock.lock();
    series.started = series.finished;
    throw;
  }
}

const BruckAllGather& ControlRing::finishGather(Series& series, const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  const BruckAllGather& gather = gatherOf(series, series.started - 1);
  while (!gather.isComplete()) {
    deadline.check(text("rank {}, or a rank that it waits for", ahead(gather.awaitedDistance())));
    if (&series != &forWindows_) throwIfPeerGone(series, gather);
    gathered_.wait_for(lock, Deadline::checkIntervalAmong(ranks_));
  }
  series.gathers.erase(series.gathers.begin(), series.gathers.find(series.started - 1));
  series.finished = series.started;
  return gather;
}

void ControlRing::unpack(const BruckAllGather& gather, std::span<std::byte> all) const {
  const size_t size = all.size() / ranks_;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (decodeZeroRuns(gather.blockOf(rank), all.subspan(rank * size, size)) != size)
      fail(ncclInvalidUsage, "rank {} is in another set-up call than this rank", rank);
  }
}

std::pair<uint64_t, uint64_t> ControlRing::gathers() {
  const std::scoped_lock lock(mutex_);
  return {own_.started + forChildren_.started + forWindows_.started,
          own_.finished + forChildren_.finished + forWindows_.finished};
}

BruckAllGather& ControlRing::gatherOf(Series& series, uint64_t number) const {
  return series.gathers.try_emplace(number, kSeriesCount * number + series.tag, rank_, ranks_).first->second;
}

void ControlRing::addBlocks(Series& series, uint64_t number, int origin, Bytes body) {
  // No all-gather completes without this rank's block, so a peer can be at most one ahead. Only of those for children
  // may it have skipped any number.
  if (number < series.finished || (&series != &forChildren_ && number > series.finished + 1)) return;
  const bool formsRing = &series == &own_ && number == 0;
  if (formsRing)
    BruckAllGather::forEachBlock(origin, body, ranks_, [this](int rank, auto block) { learnAddresses(rank, block); });
  BruckAllGather& gather = gatherOf(series, number);
  gather.add(origin, std::move(body));
  while (const int distance = gather.takeReadyRound()) sendRound(gather, distance);
  if (gather.isComplete()) {
    gathered_.notify_all();
  } else if (formsRing) {
    connections_.dial(ahead(gather.awaitedDistance()));
  }
}

void ControlRing::sendRound(const BruckAllGather& gather, int distance) {
  gather.sendRound(distance,
                   [&](const ControlMessage& message) { connections_.send(ahead(-distance), encode(message)); });
}

void ControlRing::learnAddresses(int origin, std::span<const std::byte> block) {
  RingAddresses addresses;
  if (decodeZeroRuns(block, writableBytesOf(addresses)) != sizeof addresses)
    fail(ncclInternalError, "rank {} sent a malformed address", origin);
  const int next = (origin + 1) % ranks_;
  if (!isGone(peers_[origin].departure.how())) connections_.setAddresses(origin, addresses.own);
  if (!isGone(peers_[next].departure.how())) connections_.setAddresses(next, addresses.successor);
}

void ControlRing::throwIfPeerGone(const Series& series, const BruckAllGather& gather) {
  for (const Departure& reported : departures_) {
    const Departure& departure = peers_[reported.rank].departure;
    const Clock::time_point since = peers_[reported.rank].since;
    // A rank that left after completing this all-gather has sent all that it had to.
    const uint64_t finished = &series == &own_ ? departure.finishedGathers : departure.finishedForChildren;
    // A rank that has revoked still makes children, but takes part in nothing else.
    const bool hasRevoked = departure.how() == DepartureKind::revoked && &series == &own_ && departure.rank != rank_;
    if (!(isGone(departure.how()) || hasRevoked) || finished >= series.started) continue;
    // Until the ring has formed, every rank is still needed.
    const bool isAwaited = own_.finished == 0 || departure.rank == ahead(gather.awaitedDistance());
    const bool left = departure.how() == DepartureKind::left;
    if (Clock::now() - since <= (isAwaited || left || hasRevoked ? kGraceForAwaitedRank : kGraceForOtherRank)) continue;
    // A rank may have left only because of another's death, which is then the cause to name.
    const auto isLost = [&](const Departure& other) {
      const DepartureKind how = peers_[other.rank].departure.how();
      return isGone(how) && how != DepartureKind::left;
    };
    const auto lost = left ? std::ranges::find_if(departures_, isLost) : departures_.end();
    const PeerRecord& blamed = peers_[lost != departures_.end() ? lost->rank : reported.rank];
    const Error error(ncclRemoteError, text("{} while the others needed it for set-up{}",
                                            observer_.describeDeparture(blamed.departure.rank, blamed.departure.how()),
                                            blamed.tried.empty() ? "" : "; tried " + blamed.tried));
    if (!hasRevoked) sendFailure(error);
    throw Error(error);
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
      std::this_thread::sleep_for(Deadline::kCheckInterval);  // The cause, such as EMFILE, may persist.
    }
  }
}

void ControlRing::serveOnce(milliseconds limit) {
  std::vector<pollfd> watched;
  observer_.watch(watched);
  const size_t observerEntries = watched.size();
  std::unique_lock lock(mutex_);
  connections_.watch(watched, limit);
  if (departuresSent_ < departures_.size()) limit = std::min(limit, kBroadcastInterval);
  lock.unlock();
  poll(watched.data(), watched.size(), static_cast<int>(limit.count()));

  lock.lock();
  connections_.serve(std::span(watched).subspan(observerEntries));
  const auto messages = std::exchange(undelivered_, {});
  const std::vector<Departure> fresh(departures_.begin() + static_cast<ptrdiff_t>(departuresDelivered_),
                                     departures_.end());
  departuresDelivered_ = departures_.size();
  lock.unlock();
  for (const auto& [peer, message] : messages) deliver(peer, message);
  for (const Departure& departure : fresh) {
    if (departure.rank != rank_) observer_.peerDeparted(departure.rank, departure.how());
  }

  // Departures are forwarded after notices, so that a rank's departure cannot overtake its last notice.
  lock.lock();
  if (departuresSent_ < departures_.size() && Clock::now() >= nextBroadcast_) {
    broadcastDepartures();
    dialSuccessors();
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
    forwardNotice(message, peer);
  }
}

void ControlRing::opened(int peer) {
  hasMetPredecessor_ |= peer == ahead(-1);
  Bytes frames;
  if (failure_) failure_->appendTo(frames);
  const auto append = [&](const ControlMessage& message) { message.appendTo(frames); };
  for (const Series* series : allSeries()) {
    for (const auto& [number, gather] : series->gathers) gather.sendRound((rank_ - peer + ranks_) % ranks_, append);
  }
  for (const ControlMessage& notice : recentNotices_) notice.appendTo(frames);
  if (!departures_.empty()) departuresFrom(0).appendTo(frames);
  connections_.send(peer, frames);
}

void ControlRing::received(int peer, ControlMessage message) {
  switch (message.kind) {
    case Kind::blocks:
      addBlocks(*allSeries()[message.number % kSeriesCount], message.number / kSeriesCount, message.origin,
                std::move(message.body));
      return;
    case Kind::departures:
      for (const Departure& departure : message.departures()) {
        if (departure.rank != rank_) recordDeparture(departure);
      }
      return;
    case Kind::failure:
      if (failure_) return;
      failure_ = message;
      connections_.sendToAll(encode(message), peer);
      break;
    case Kind::notice:
      if (!recordSource(message.number, peer)) return;
      break;
    case Kind::answer:
      const auto source = sources_.find(message.number);
      if (source == sources_.end()) return;
      if (source->second == rank_) break;
      connections_.send(source->second, encode(message));
      return;
  }
  undelivered_.emplace_back(peer, std::move(message));
}

// Failures and notices

void ControlRing::announceFailure(const Error& error) {
  const std::scoped_lock lock(mutex_);
  sendFailure(error);
}

void ControlRing::sendFailure(const Error& error) {
  if (failure_) return;
  const std::string_view cause = std::string_view(error.what()).substr(0, kMaxCauseBytes);
  failure_ = {Kind::failure, 0, rank_, static_cast<uint64_t>(error.code()), copyOf(std::as_bytes(std::span(cause)))};
  connections_.sendToAll(encode(*failure_));
}

void ControlRing::publish(uint8_t topic, uint64_t id, std::span<const std::byte> body) {
  const std::scoped_lock lock(mutex_);
  if (recordSource(id, rank_)) forwardNotice({Kind::notice, topic, rank_, id, copyOf(body)}, rank_);
}

void ControlRing::answer(uint64_t notice, std::span<const std::byte> body) {
  const std::scoped_lock lock(mutex_);
  const auto source = sources_.find(notice);
  if (source == sources_.end()) return;
  connections_.send(source->second, encode({Kind::answer, 0, rank_, notice, copyOf(body)}));
}

bool ControlRing::recordSource(uint64_t notice, int peer) {
  if (!sources_.try_emplace(notice, peer).second) return false;
  noticeOrder_.push_back(notice);
  if (noticeOrder_.size() > kNoticesRemembered) {
    sources_.erase(noticeOrder_.front());
    noticeOrder_.pop_front();
  }
  return true;
}

void ControlRing::forwardNotice(const ControlMessage& notice, int source) {
  connections_.sendToAll(encode(notice), source);
  recentNotices_.push_back(notice);
  if (recentNotices_.size() > kNoticesRepeated) recentNotices_.pop_front();
}

// Departures

void ControlRing::announceRevoked() {
  const std::scoped_lock lock(mutex_);
  if (peers_.empty() || peers_[rank_].departure.how() != DepartureKind::none) return;
  Departure own = departureOf(rank_, DepartureKind::revoked);
  own.finishedGathers = own_.finished;
  recordDeparture(own);
  // Other ranks' departures are left to the thread, which repairs the ring as it broadcasts them.
  connections_.sendToAll(encode(departuresFrom(departures_.size() - 1)));
}

void ControlRing::announceDeath(int peer) {
  const std::scoped_lock lock(mutex_);
  if (isGone(peers_[peer].departure.how())) return;
  lost(peer, DepartureKind::died, "");
  wake();
}

void ControlRing::lost(int peer, DepartureKind how, std::string_view tried) {
  if (isGone(peers_[peer].departure.how())) return;
  recordDeparture(departureOf(peer, how));
  if (own_.finished == 0) peers_[peer].tried = tried;
}

void ControlRing::recordDeparture(const Departure& departure) {
  PeerRecord& peer = peers_[departure.rank];
  // DepartureKind rises with how much is known, so a report replaces only a vaguer one.
  if (departure.kind <= peer.departure.kind) return;
  peer.departure = departure;
  peer.since = Clock::now();
  departures_.push_back(departure);
  if (isGone(departure.how())) connections_.forget(departure.rank);
}

ControlMessage ControlRing::departuresFrom(size_t first) const {
  return {
      .kind = Kind::departures, .origin = rank_, .body = copyOf(std::as_bytes(std::span(departures_).subspan(first)))};
}

void ControlRing::broadcastDepartures() {
  connections_.sendToAll(encode(departuresFrom(std::exchange(departuresSent_, departures_.size()))));
  nextBroadcast_ = Clock::now() + kBroadcastInterval;
}

void ControlRing::dialSuccessors() {
  // More than one successor is dialled, since each may turn out to have gone too.
  constexpr int kAtOnce = 2;
  for (int distance = 1, reached = 0; distance < ranks_ && reached < kAtOnce; ++distance) {
    if (isGone(peers_[ahead(distance)].departure.how())) continue;
    connections_.dial(ahead(distance));
    ++reached;
  }
}

void ControlRing::reach(int peer) {
  const std::scoped_lock lock(mutex_);
  connections_.dial(peer);
}

}  // namespace braid
