#include "transport/network/plugin/plugin_peer.hpp"

#include <ranges>
#include <utility>

namespace braid {
namespace {

/// A Simple payload between host slots up to this size is copied through the frame stream, as all LL and LL128 payloads
/// are. That spares small calls a connection for each link.
constexpr uint32_t kLargestInlineSlot = 4 * kKiB;

uint64_t keyOf(const Frame& frame) { return uint64_t{frame.route} << 40 | uint64_t{frame.channel} << 32 | frame.port; }

bool hasSimplePayload(const Frame& frame) { return frame.bytes > 0 && frame.protocol == indexOf(Protocol::simple); }

bool areIdle(const auto& streams) { return std::ranges::all_of(streams | std::views::values, &SlotStream::isIdle); }

}  // namespace

bool PluginPeer::Streams::isIdle(Direction direction) const {
  const std::optional<PoolStream>& pool = pools[indexOf(direction)];
  return (!pool || pool->isIdle()) && (direction == Direction::out ? areIdle(slotsOut) : areIdle(slotsIn));
}

PluginPeer::PluginPeer(const PluginAccess& access, NetworkLinks& links, int rank, SlotMemory ownSlots,
                       SlotMemory peerSlots)
    : access_(access),
      links_(links),
      rank_(rank),
      ownSlots_(ownSlots),
      takesInlineSlots_(ownSlots == SlotMemory::host && peerSlots == SlotMemory::host),
      streams_(new Streams(access, rank, *this)),
      unopened_{{&streams_->framesIn.connection(), kFrameStream, Direction::in},
                {&streams_->framesOut.connection(), kFrameStream, Direction::out}} {}

void PluginPeer::send(const OutgoingFrame& outgoing) {
  Frame frame = outgoing.frame;
  sent_ += frame.slotBytes();
  if (isAbandoned_) {
    hasLostSlots_ |= frame.kind == Frame::Kind::slot;
    return;
  }
  ++framesSent_;
  if (std::exchange(isPeerAsleep_, false)) tell(Notice::Kind::wake);
  if (isPooled(frame) && frame.bytes > 0) {
    addToPoolStream(Direction::out, frame, outgoing.payload);
    frame.protocol |= kPayloadApart;
    return streams_->framesOut.enqueue(frame, {});
  }
  // Once a link has a slot stream, receives are posted on its Simple areas, and no other payload may be put there.
  const StreamKey key = keyOf(frame);
  if (!hasSimplePayload(frame) ||
      (takesInlineSlots_ && frame.bytes <= kLargestInlineSlot && !streams_->slotsOut.contains(key))) {
    return streams_->framesOut.enqueue(frame, outgoing.payload);
  }
  const auto [entry, isNew] = streams_->slotsOut.try_emplace(key, access_, *outgoing.link, ownSlots_, frame);
  if (isNew) unopened_.push_back({&entry->second.connection(), key, Direction::out});
  entry->second.add(frame);
  frame.protocol |= kPayloadApart;
  streams_->framesOut.enqueue(frame, {});
}

std::optional<std::span<std::byte>> PluginPeer::begin(const Frame& given) {
  Frame frame = given;
  frame.protocol &= ~kPayloadApart;
  const bool isApart = frame.protocol != given.protocol;
  const std::span<std::byte> space = links_.reserve(rank_, frame);
  const StreamKey key = keyOf(frame);
  const bool mustBeApart =
      hasSimplePayload(frame) && (ownSlots_ != SlotMemory::host || isPooled(frame) || streams_->slotsIn.contains(key));
  if (isApart ? !hasSimplePayload(frame) : mustBeApart) {
    fail(ncclRemoteError, "rank {} sent a payload on the wrong connection", rank_);
  }
  if (!isApart) return space;
  if (isPooled(frame)) {
    addToPoolStream(Direction::in, frame, space);
    return std::nullopt;
  }
  const Link link = links_.link(
      {.channel = frame.channel, .route = static_cast<Route>(frame.route), .port = static_cast<int>(frame.port)},
      Direction::in);
  const auto [entry, isNew] = streams_->slotsIn.try_emplace(key, access_, link, ownSlots_, frame);
  if (isNew) unopened_.push_back({&entry->second.connection(), key, Direction::in});
  entry->second.add(frame);
  return std::nullopt;
}

void PluginPeer::addToPoolStream(Direction direction, const Frame& frame, std::span<std::byte> payload) {
  std::optional<PoolStream>& stream = streams_->pools[indexOf(direction)];
  if (!stream) {
    stream.emplace(access_, direction, links_.pool(direction), ownSlots_, frame);
    unopened_.push_back({&stream->connection(), kPoolStream, direction});
  }
  stream->add(frame, payload);
}

void PluginPeer::finish(const Frame& frame) {
  if (isLeaving_) return;  // The peer has been told what arrived in all.
  links_.deliver(frame);
  arrived_ += frame.slotBytes();
}

template <class Work>
bool PluginPeer::guarded(Work work) {
  if (!isRunning()) return false;
  try {
    return work();
  } catch (const RequestError& error) {
    failure_ = {error, Clock::now(), true};
  } catch (const Error& error) {
    failure_ = {error, Clock::now(), false};
  }
  return true;
}

bool PluginPeer::setUp() {
  return guarded([&] {
    bool moved = false;
    for (const Unopened& each : unopened_) {
      if (each.direction == Direction::in && !each.connection->hasHandle()) {
        tell(Notice::Kind::handle, each.stream, each.connection->listen());
        moved = true;
      }
      moved |= each.connection->establish();
    }
    std::erase_if(unopened_, [](const Unopened& each) { return each.connection->isOpen(); });
    return moved;
  });
}

bool PluginPeer::advanceInbound(bool mayPost) {
  bool moved = streams_->framesIn.advance(mayPost);
  if (streams_->framesIn.hasEnded() && !std::exchange(hasEndedInbound_, true)) {
    for (auto& [key, stream] : streams_->slotsIn) stream.end();
  }
  for (auto& [key, stream] : streams_->slotsIn)
    moved |= stream.advance(mayPost, [&](const Frame& frame) { finish(frame); });
  if (auto& pool = streams_->pools[indexOf(Direction::in)]) {
    moved |= pool->advance(mayPost, [&](const Frame& frame, size_t bytes) {
      requireAnnouncedSize(rank_, frame, bytes);
      finish(frame);
    });
  }
  return moved;
}

bool PluginPeer::advance() {
  return guarded([&] {
    bool moved = streams_->framesOut.advance();
    for (auto& [key, stream] : streams_->slotsOut) moved |= !stream.isIdle() && stream.advance();
    if (auto& pool = streams_->pools[indexOf(Direction::out)])
      moved |= pool->advance(true, [](const Frame&, size_t) {});
    moved |= advanceInbound(true);
    if (peerWantsReceipts_) acknowledge();
    if (isClosing_ && areSendsOver() && streams_->framesIn.isDrained() && streams_->isIdle(Direction::in)) {
      // A plugin may need both ends of a connection to finish either's requests, so neither closes before the other is
      // done.
      if (!std::exchange(isDrained_, true)) tell(Notice::Kind::drained);
      if (isPeerDrained_) end("it was closed");
    }
    return moved;
  });
}

bool PluginPeer::readNotices() {
  const auto ended = channel_.receive([&](auto message) { take(channel_.decode<Notice>(message)); });
  if (!ended) return true;
  // The peer has died or exited. One that exits in good order has waited for its receipts, so this only saves what it
  // can of a killed peer's last slots. It posts no new receive, which might write to the peer and fail.
  while (guarded([&] { return advanceInbound(false); })) continue;
  end(*ended);
  return true;
}

void PluginPeer::tell(Notice::Kind kind, StreamKey stream, const net_abi::Handle& handle) {
  if (!channel_) return;
  receipted_ = arrived_;
  channel_.send(bytesOf(Notice{kind, arrived_, streams_->framesIn.frames(), stream, handle}));
}

void PluginPeer::take(const Notice& notice) {
  using enum Notice::Kind;
  if (notice.kind > drained || notice.arrived > sent_) fail(ncclRemoteError, "rank {} sent a malformed notice", rank_);
  acknowledged_ = notice.arrived;
  if (notice.kind == handle) {
    const auto waiting = std::ranges::find_if(unopened_, [&](const Unopened& each) {
      return each.stream == notice.stream && each.direction == Direction::out && !each.connection->hasHandle();
    });
    if (waiting == unopened_.end()) fail(ncclRemoteError, "rank {} offered a connection that is not wanted", rank_);
    waiting->connection->aimAt(notice.handle);
    waiting->since = Clock::now();
  } else if (notice.kind == asleep) {
    isPeerAsleep_ = notice.frames == framesSent_ && !isBusy();
    if (!isPeerAsleep_) tell(wake);
  } else if (notice.kind == wake) {
    hasAnnouncedSleep_ = false;
  } else if (notice.kind == request) {
    peerWantsReceipts_ = true;
    tell(receipt);
  } else if (notice.kind == closing) {
    hasLostSlots_ |= acknowledged_ < sent_;
    endStreams();
  } else if (notice.kind == drained) {
    isPeerDrained_ = true;
  }
}

void PluginPeer::close() {
  isLeaving_ = true;
  if (!isClosing_) tell(Notice::Kind::closing);
  endStreams();
}

void PluginPeer::endStreams() {
  isAbandoned_ = true;
  if (!channel_ || std::exchange(isClosing_, true)) return;
  streams_->framesOut.end();
  for (auto& [key, stream] : streams_->slotsOut) stream.end();
}

/// Connections with open requests stay until the wire ends, since closing one may take the plugin's others with it.
void PluginPeer::end(std::string cause) {
  ending_ = std::move(cause);
  isAbandoned_ = true;
  hasLostSlots_ |= !isClosing_ && !hasSentAllSlots();
  channel_ = {};
  unopened_.clear();
  if (isDrained_) streams_.reset();
}

void PluginPeer::acknowledge() {
  if (arrived_ != receipted_) tell(Notice::Kind::receipt);
}

void PluginPeer::announceSleep() {
  if (channel_ && !std::exchange(hasAnnouncedSleep_, true)) tell(Notice::Kind::asleep);
}

DeliveryState PluginPeer::delivery() {
  using enum DeliveryState::Outlook;
  if (!channel_)
    return {sent_, acknowledged_, !isAbandoned_ ? connecting : hasLostSlots_ || ending_.empty() ? lost : unknown};
  if (acknowledged_ < sent_ && !std::exchange(hasRequestedReceipts_, true)) tell(Notice::Kind::request);
  return {sent_, acknowledged_, underWay};
}

size_t PluginPeer::openRequests() const {
  if (!streams_) return 0;
  size_t count = streams_->framesOut.connection().openRequests() + streams_->framesIn.connection().openRequests();
  for (const auto& [key, stream] : streams_->slotsOut) count += stream.openRequests();
  for (const auto& [key, stream] : streams_->slotsIn) count += stream.openRequests();
  for (const auto& pool : streams_->pools) count += pool ? pool->openRequests() : 0;
  return count;
}

bool PluginPeer::areSendsOver() const { return streams_->framesOut.isIdle() && streams_->isIdle(Direction::out); }

bool PluginPeer::hasSentAllSlots() const {
  return streams_->framesOut.hasSentSlots() && streams_->isIdle(Direction::out);
}

bool PluginPeer::isFlushed() const { return isAbandoned_ || (streams_->framesOut.hasPostedAll() && hasSentAllSlots()); }

bool PluginPeer::isBusy() const {
  return channel_ &&
         (failure_ || isClosing_ || !unopened_.empty() || !areSendsOver() || !streams_->isIdle(Direction::in));
}

std::optional<Clock::time_point> PluginPeer::connectingSince() const {
  const auto found = std::ranges::find_if(
      unopened_, [](const Unopened& each) { return each.direction == Direction::out && each.connection->hasHandle(); });
  return found != unopened_.end() ? std::optional(found->since) : std::nullopt;
}

}  // namespace braid
