#include "transport/network/network_links.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/error.hpp"
#include "transport/arena_layout.hpp"

namespace braid {
namespace {

/// Reading this many idle links' headers takes about as long as the rest of an idle pass.
constexpr size_t kIdleLinksInPass = 128;
/// A link stays active for some milliseconds, which spans the gaps between a job's calls in one step.
constexpr uint64_t kActivePasses = 4096;
/// A sender whose slots hold this much is bound by its window, and a credit costs little beside them.
constexpr uint32_t kStreamingBytes = 16 * kKiB;
/// A GPU thread waits for two LL words at once, which hold this much payload.
constexpr uint32_t kLlPack = 8;

/// A network link never carries LL128. That area instead holds LL's payload without its flags, which is how it travels.
std::byte* packedArea(const Link& link) { return link.area(Protocol::ll128); }

/// Copies an LL slot's payload to the packed area. Returns false if the kernel has yet to write some word. Relaxed
/// loads suffice, since each word holds its own flag.
bool packLl(const Link& link, uint32_t bytes) {
  const auto* words = reinterpret_cast<const uint64_t*>(link.area(Protocol::ll));
  auto* packed = reinterpret_cast<uint32_t*>(packedArea(link));
  uint64_t wrong = 0;
  for (uint32_t i = 0; i < ceilDiv<uint32_t>(bytes, sizeof *packed); ++i) {
    const uint64_t word = loadRelaxed(words[i]);
    packed[i] = static_cast<uint32_t>(word);
    wrong |= (word >> 32) ^ llFlag(link.sequence);
  }
  return wrong == 0;
}

/// Expands the packed area to LL words. A kernel may be polling them, so each word is one relaxed store with its flag.
void unpackLl(const Link& link, uint32_t bytes) {
  auto* words = reinterpret_cast<uint64_t*>(link.area(Protocol::ll));
  const auto* packed = reinterpret_cast<const uint32_t*>(packedArea(link));
  for (uint32_t i = 0; i < roundUp(bytes, kLlPack) / sizeof *packed; ++i) {
    storeRelaxed(words[i], llWord(packed[i], link.sequence));
  }
}

[[noreturn]] void refuse(int peer, std::string_view what) { fail(ncclRemoteError, "rank {} sent {}", peer, what); }

/// A copy of the link, positioned at the full sequence number whose low 32 bits the frame gives.
Link atSlot(Link link, const Frame& frame) {
  link.sequence = link.creditSeen + (frame.sequence - static_cast<uint32_t>(link.creditSeen));
  return link;
}

}  // namespace

NetworkLinks::NetworkLinks(const Machine& machine, const Wiring& wiring, int rank, const std::vector<bool>& remote,
                           bool takesLl, ChannelSubset channels, const std::vector<bool>& onDevice)
    : creditsStreams_(machine.hasKnownWires() || machine.networkDelay > 0),
      delay_(std::chrono::duration_cast<Clock::duration>(Seconds(machine.networkDelay / 1e6))),
      owed_(machine.ranks),
      poolSize_(machine.networkPool) {
  size_t mostLinks = 0;
  for (size_t index = 0; index < kRouteCount; ++index) {
    const auto route = static_cast<Route>(index);
    std::vector<uint32_t>& firsts = firstOfPort_[index];
    firsts.push_back(0);
    for (int port = 0; port < Wiring::portCount(route, machine.ranks) && machine.has(route); ++port)
      firsts.push_back(firsts.back() + 2 * machine.capacityAt(rank, route, port).channels);
    indices_[index].assign(firsts.back(), kNone);
    mostLinks += firsts.back();
  }
  // In a large job, growing the list would hold two copies of it, of many MiB each.
  states_.reserve(mostLinks);
  const auto add = [&](const Terminal& near, Direction direction) {
    const auto far = wiring.farEnd(near, direction);
    if (!far || !remote[far->rank] || near.channel % channels.count != channels.index) return kNone;
    const RouteCapacity& route = machine.capacityAt(rank, near.route, near.port);
    const PerProtocol<uint32_t> capacity{takesLl ? route.slotPayload[indexOf(Protocol::ll)] : 0, 0,
                                         route.slotPayload[indexOf(Protocol::simple)]};
    Link link = networkLinkPattern(route, takesLl);
    link.peer = static_cast<int16_t>(far->rank);
    if (direction == Direction::out) outbound_.push_back(states_.size());
    const bool isOnDevice = !onDevice.empty() && onDevice[far->rank];
    size_t& bulkEnd = isOnDevice ? deviceBytes_ : bulkBytes_;
    states_.push_back({link, *far, lineBytes_, bulkEnd, capacity, isOnDevice});
    lineBytes_ += kNetworkCreditBytes + size_t{link.lineStride} * link.slots;
    bulkEnd += size_t{link.bulkStride} * link.slots;
    return static_cast<uint32_t>(states_.size() - 1);
  };
  for (size_t route = 0; route < kRouteCount; ++route) {
    const std::vector<uint32_t>& firsts = firstOfPort_[route];
    for (size_t port = 0; port + 1 < firsts.size(); ++port) {
      for (uint32_t end = 0; end < firsts[port + 1] - firsts[port]; ++end)
        indices_[route][firsts[port] + end] = add({rank, int(end / 2), Route(route), int(port)}, Direction(end % 2));
    }
  }
}

void NetworkLinks::place(std::byte* lines, std::byte* bulk, uint64_t firstSequence, std::byte* deviceBulk) {
  for (LinkState& state : states_) {
    Link& link = state.link;
    link.credit = reinterpret_cast<uint64_t*>(lines + state.lineOffset);
    link.lines = lines + state.lineOffset + kNetworkCreditBytes;
    link.bulk = (state.isOnDevice ? deviceBulk : bulk) + state.bulkOffset;
    link.sequence = link.creditSeen = firstSequence;
    if (firstSequence != 0) *link.credit = firstSequence;  // Writing 0 would only commit the page.
  }
  lines_ = lines;
}

std::span<std::byte> NetworkLinks::pool(Direction direction) const {
  if (pools_ == nullptr) return {};
  return {pools_ + indexOf(direction) * poolSize_.bytes(), poolSize_.bytes()};
}

std::optional<size_t> NetworkLinks::offsetInPool(const Link& link, uint64_t buffer, const Frame& frame) const {
  if (pools_ == nullptr || buffer >= poolSize_.buffers || frame.protocol != indexOf(Protocol::simple) ||
      frame.bytes > poolSize_.slotBytes(link.slots)) {
    return std::nullopt;
  }
  return pooledArea(pools_ + buffer * poolSize_.bufferBytes, poolSize_, link) - pools_;
}

std::vector<uint64_t> NetworkLinks::targetsFor(int peer) const {
  std::vector<uint64_t> targets{reinterpret_cast<uintptr_t>(pool(Direction::in).data())};
  for (uint32_t index = 0; index < states_.size(); ++index) {
    if (states_[index].far.rank == peer && !std::ranges::binary_search(outbound_, index))
      targets.push_back(reinterpret_cast<uintptr_t>(states_[index].link.bulk));
  }
  return targets;
}

void NetworkLinks::aimAt(int peer, std::span<const uint64_t> targets) {
  std::vector<LinkState*> links;
  for (const uint32_t index : outbound_) {
    if (states_[index].far.rank == peer) links.push_back(&states_[index]);
  }
  if (targets.size() != 1 + links.size()) refuse(peer, "addresses for other links than it has");
  // The peer has listed them in the order of its own ends.
  std::ranges::sort(links, {}, [](const LinkState* state) {
    return std::tuple(state->far.route, state->far.port, state->far.channel);
  });
  poolTargets_[peer] = targets.front();
  for (size_t i = 0; i < links.size(); ++i) links[i]->target = targets[1 + i];
}

uint32_t NetworkLinks::find(size_t route, int channel, uint32_t port, Direction direction) const {
  if (route >= kRouteCount || port >= firstOfPort_[route].size() - 1) return kNone;
  const size_t at = firstOfPort_[route][port] + 2 * size_t(channel) + indexOf(direction);
  return at < firstOfPort_[route][port + 1] ? indices_[route][at] : kNone;
}

Link NetworkLinks::link(const Terminal& near, Direction direction) const {
  const uint32_t index = find(indexOf(near.route), near.channel, near.port, direction);
  return index != kNone ? states_[index].link : Link{};
}

OutgoingFrame NetworkLinks::frameFor(const LinkState& state, Frame::Kind kind, uint64_t sequence) {
  return {.peer = state.far.rank,
          .frame = {.kind = kind,
                    .route = static_cast<uint8_t>(state.far.route),
                    .channel = static_cast<uint8_t>(state.far.channel),
                    .port = static_cast<uint32_t>(state.far.port),
                    .sequence = static_cast<uint32_t>(sequence)},
          .link = &state.link};
}

void NetworkLinks::useOwnArea(const LinkState& state, const Link& link, OutgoingFrame& outgoing) {
  outgoing.payload = {link.area(Protocol::simple), outgoing.frame.bytes};
  if (state.target != 0) outgoing.target = state.target + (outgoing.payload.data() - link.bulk);
}

bool NetworkLinks::collectSlots(LinkState& state, std::vector<OutgoingFrame>& frames) {
  Link& link = state.link;
  const uint64_t first = link.sequence;
  for (; link.hasRoom(); ++link.sequence) {
    // The acquire pairs with the executor's fence before the header, and makes the length and a Simple payload visible.
    const uint64_t header = loadAcquire(*link.header());
    if (!hasArrived(header, link.sequence)) return link.sequence != first;
    const uint64_t filling = loadRelaxed(*link.filling());
    const auto bytes = static_cast<uint32_t>(filling);
    const auto protocol = static_cast<uint8_t>(filling >> 32);
    OutgoingFrame outgoing = frameFor(state, Frame::Kind::slot, link.sequence);
    outgoing.frame.protocol = protocol;
    outgoing.frame.bytes = bytes;
    outgoing.frame.header = header;
    const auto inPool =
        isPooled(outgoing.frame) ? offsetInPool(link, filling >> kFillingBufferShift, outgoing.frame) : std::nullopt;
    if (!inPool && (protocol >= kProtocolCount || bytes > state.capacity[protocol])) {
      fail(ncclInternalError, "a slot for rank {} claims {} bytes under protocol {}", link.peer, bytes, protocol);
    }
    if (inPool) {
      outgoing.payload = pool(Direction::out).subspan(*inPool, bytes);
      const auto there = offsetInPool(link, state.grant.place() - 1, outgoing.frame);
      if (state.target != 0 && there) outgoing.target = poolTargets_[link.peer] + *there;
    } else if (protocol == indexOf(Protocol::ll)) {
      if (!packLl(link, bytes)) break;
      outgoing.payload = {packedArea(link), bytes};
    } else {
      useOwnArea(state, link, outgoing);
    }
    frames.push_back(outgoing);
  }
  return true;
}

void NetworkLinks::collectFilled(std::vector<OutgoingFrame>& frames) {
  for (const uint32_t index : outbound_) collectSlots(states_[index], frames);
}

void NetworkLinks::collectFromActive(std::vector<OutgoingFrame>& frames) {
  if (outbound_.size() <= kIdleLinksInPass) return collectFilled(frames);
  ++passes_;
  std::erase_if(active_, [&](uint32_t index) {
    LinkState& state = states_[index];
    if (collectSlots(state, frames)) state.activeUntil = passes_ + kActivePasses;
    return state.activeUntil < passes_;
  });
  for (size_t left = kIdleLinksInPass; left > 0; --left) {
    const uint32_t index = outbound_[nextIdle_];
    if (++nextIdle_ == outbound_.size()) nextIdle_ = 0;
    LinkState& state = states_[index];
    if (state.activeUntil >= passes_ || !collectSlots(state, frames)) continue;
    state.activeUntil = passes_ + kActivePasses;
    active_.push_back(index);
  }
}

OutgoingFrame NetworkLinks::frameForCaller(const Link& link, uint64_t header, uint32_t bytes) {
  const size_t offset = reinterpret_cast<std::byte*>(link.credit) - lines_;
  LinkState& state = *std::ranges::lower_bound(states_, offset, {}, &LinkState::lineOffset);
  OutgoingFrame outgoing = frameFor(state, Frame::Kind::slot, state.link.sequence++);
  outgoing.frame.protocol = static_cast<uint8_t>(Protocol::simple);
  outgoing.frame.bytes = bytes;
  outgoing.frame.header = header;
  useOwnArea(state, link, outgoing);
  return outgoing;
}

void NetworkLinks::collectCredit(LinkState& state, std::vector<OutgoingFrame>& frames) {
  Link& link = state.link;
  // The acquire orders the executor's reads of the freed slots before the writes that refill them.
  const uint64_t freed = loadAcquire(*link.credit);
  if (freed == link.creditSeen) return;
  for (int left = link.slots; left > 0 && link.creditSeen != freed; --left) {
    state.occupied &= ~(1U << (link.creditSeen++ % link.slots));
  }
  state.pooled &= state.occupied;
  state.grant = {loadRelaxed(Grant::wordOf(link))};
  frames.emplace_back(frameFor(state, Frame::Kind::credit, link.creditSeen)).frame.header = state.grant.word;
}

void NetworkLinks::collectCredits(int peer, std::vector<OutgoingFrame>& frames) {
  std::erase_if(owed_[peer], [&](LinkState* state) {
    collectCredit(*state, frames);
    state->isOwed = state->occupied != 0;
    return !state->isOwed;
  });
}

void NetworkLinks::collectUrgentCredits(std::vector<OutgoingFrame>& frames) {
  const auto cannotWait = [](const LinkState& state) {
    // The sender cannot use its own buffer again until those slots' credits have come.
    const bool isAwaited = state.isStreaming || state.pooled != 0;
    return state.link.sequence - state.link.creditSeen > (isAwaited ? 0 : state.link.slots / 2U);
  };
  std::erase_if(urgent_, [&](LinkState* state) {
    if (cannotWait(*state)) collectCredit(*state, frames);
    state->isUrgent = cannotWait(*state);
    return !state->isUrgent;
  });
}

NetworkLinks::LinkState* NetworkLinks::stateOf(const Frame& frame) {
  const bool isKnown = frame.kind == Frame::Kind::slot || frame.kind == Frame::Kind::credit;
  const uint32_t index =
      find(frame.route, frame.channel, frame.port, frame.kind == Frame::Kind::slot ? Direction::in : Direction::out);
  return isKnown && index != kNone ? &states_[index] : nullptr;
}

std::span<std::byte> NetworkLinks::reserve(int peer, const Frame& frame) {
  LinkState* found = stateOf(frame);
  if (found == nullptr || found->link.peer != peer) refuse(peer, "a frame for a link that it does not have");
  LinkState& state = *found;
  if (frame.kind == Frame::Kind::credit) {
    if (frame.bytes != 0) refuse(peer, "a credit with a payload");
    // An old credit is legal, since a later one can overtake it on another socket. deliver() ignores it.
    if (static_cast<int32_t>(frame.sequence - static_cast<uint32_t>(state.link.sequence)) > 0) {
      refuse(peer, "a credit for a slot that it was never sent");
    }
    return {};
  }
  const bool isLl = frame.protocol == indexOf(Protocol::ll);
  // Slots may arrive out of order, since large frames are spread over several sockets.
  const Link link = atSlot(state.link, frame);
  const auto inPool = isPooled(frame) ? offsetInPool(link, state.grant.place() - 1, frame) : std::nullopt;
  if (isPooled(frame) && !inPool) refuse(peer, "a slot for a buffer that it was not lent");
  if (!inPool &&
      ((!isLl && frame.protocol != indexOf(Protocol::simple)) || frame.bytes > state.capacity[frame.protocol])) {
    refuse(peer, text("{} bytes under protocol {}, which no slot holds", frame.bytes, frame.protocol));
  }
  if (!link.hasRoom() || (state.occupied >> link.slot() & 1) != 0) refuse(peer, "a slot without a credit");
  state.occupied |= 1U << link.slot();
  // Empty slots keep pace with the full ones of other links, as on a rail that Hierarchical spares.
  state.isStreaming = creditsStreams_ && (frame.bytes >= kStreamingBytes || (frame.bytes == 0 && !isLl));
  ++state.link.sequence;
  if (!std::exchange(state.isOwed, true)) owed_[peer].push_back(&state);
  if (!std::exchange(state.isUrgent, true)) urgent_.push_back(&state);
  if (!inPool) return {isLl ? packedArea(link) : link.area(Protocol::simple), frame.bytes};
  state.pooled |= 1U << link.slot();
  return pool(Direction::in).subspan(*inPool, frame.bytes);
}

void NetworkLinks::deliver(const Frame& frame) {
  if (delay_ == Clock::duration::zero()) return publish(frame);
  delayed_.emplace_back(Clock::now() + delay_, frame);
}

void NetworkLinks::releaseDelayed(Clock::time_point now) {
  for (; !delayed_.empty() && delayed_.front().first <= now; delayed_.pop_front()) publish(delayed_.front().second);
}

void NetworkLinks::publish(const Frame& frame) {
  LinkState& state = *stateOf(frame);
  const Link link = atSlot(state.link, frame);
  if (frame.kind == Frame::Kind::credit) {
    if (link.sequence - link.creditSeen > state.link.sequence - link.creditSeen) return;
    state.link.creditSeen = link.sequence;
    state.grant = {frame.header};
    storeRelaxed(Grant::wordOf(link), frame.header);
    storeRelease(*link.credit, link.sequence);
    return;
  }
  link.cleanIfDue();
  if (frame.protocol == indexOf(Protocol::ll)) unpackLl(link, frame.bytes);
  storeRelease(*link.header(), frame.header);
}

}  // namespace braid
