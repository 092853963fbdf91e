#include "transport/network/network_links.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"

namespace braid {
namespace {

constexpr uint32_t kLine = 128;
/// A GPU's thread reads two LL words at once.
constexpr uint32_t kLlPack = 8;

/// A relayed slot never carries LL128. Its area holds LL's payload without the flags, as that travels.
std::byte* packedArea(const Link& link) { return link.area(Protocol::ll128); }

/// Returns false if a word has yet to arrive.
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

/// A kernel reads each word as it comes, so each is one store.
void unpackLl(const Link& link, uint32_t bytes) {
  auto* words = reinterpret_cast<uint64_t*>(link.area(Protocol::ll));
  const auto* packed = reinterpret_cast<const uint32_t*>(packedArea(link));
  for (uint32_t i = 0; i < roundUp(bytes, kLlPack) / sizeof *packed; ++i) {
    storeRelaxed(words[i], llWord(packed[i], link.sequence));
  }
}

[[noreturn]] void refuse(int peer, std::string_view what) { fail(ncclRemoteError, "rank {} sent {}", peer, what); }

/// The link at the slot that the frame names.
Link atSlot(Link link, const Frame& frame) {
  link.sequence = link.creditSeen + (frame.sequence - static_cast<uint32_t>(link.creditSeen));
  return link;
}

}  // namespace

NetworkLinks::NetworkLinks(const Machine& machine, const Wiring& wiring, int rank, const std::vector<bool>& remote,
                           bool takesLl, ChannelSubset channels)
    : owed_(machine.ranks) {
  for (size_t index = 0; index < kRouteCount; ++index) {
    const auto route = static_cast<Route>(index);
    PerProtocol<uint32_t> capacity = machine.routes[index].slotPayload;
    capacity[indexOf(Protocol::ll128)] = 0;
    if (!takesLl) capacity[indexOf(Protocol::ll)] = 0;
    const uint32_t packed = roundUp(capacity[indexOf(Protocol::ll)], kLine);
    // More slots than an algorithm needs, so that credits can wait for data to ride with.
    Link pattern{.lineStride = kLine + 3 * packed,
                 .bulkStride = roundUp(capacity[indexOf(Protocol::simple)], kLine),
                 .ll128Offset = kLine + 2 * packed,
                 .llOffset = kLine,
                 .slots = static_cast<uint8_t>(machine.fabric == Fabric::cpu ? 8 : 4),
                 .isNetwork = true};

    ports_[index] = Wiring::portCount(route, machine.ranks);
    indices_[index].assign(size_t{2} * machine.routes[index].channels * ports_[index], kNone);
    for (size_t at = 0; at < indices_[index].size(); ++at) {
      const auto direction = static_cast<Direction>(at / ports_[index] % 2);
      const Terminal near{rank, int(at / ports_[index] / 2), route, int(at % ports_[index])};
      const auto far = wiring.farEnd(near, direction);
      if (!far || !remote[far->rank] || near.channel % channels.count != channels.index) continue;
      if (direction == Direction::out) outbound_.push_back(ends_.size());
      indices_[index][at] = ends_.size();
      pattern.peer = static_cast<int16_t>(far->rank);
      ends_.push_back({pattern, *far, lineBytes_, bulkBytes_, capacity});
      lineBytes_ += kLine + size_t{pattern.lineStride} * pattern.slots;
      bulkBytes_ += size_t{pattern.bulkStride} * pattern.slots;
    }
  }
}

void NetworkLinks::place(std::byte* lines, std::byte* bulk, uint64_t firstSequence) {
  for (End& end : ends_) {
    Link& link = end.link;
    link.credit = reinterpret_cast<uint64_t*>(lines + end.lineOffset);
    link.lines = lines + end.lineOffset + kLine;
    link.bulk = bulk + end.bulkOffset;
    link.sequence = link.creditSeen = firstSequence;
    if (firstSequence != 0) *link.credit = firstSequence;  // Otherwise the page can stay untouched.
  }
  lines_ = lines;
}

uint32_t NetworkLinks::find(size_t route, int channel, uint32_t port, Direction direction) const {
  if (route >= kRouteCount || port >= ports_[route]) return kNone;
  const size_t at = (2 * size_t(channel) + indexOf(direction)) * ports_[route] + port;
  return at < indices_[route].size() ? indices_[route][at] : kNone;
}

Link NetworkLinks::link(const Terminal& near, Direction direction) const {
  const uint32_t index = find(indexOf(near.route), near.channel, near.port, direction);
  return index != kNone ? ends_[index].link : Link{};
}

NetworkLinks::Parcel NetworkLinks::parcelFor(const End& end, Frame::Kind kind, uint64_t sequence) {
  return {.peer = end.far.rank,
          .frame = {.kind = kind,
                    .route = static_cast<uint8_t>(end.far.route),
                    .channel = static_cast<uint8_t>(end.far.channel),
                    .port = static_cast<uint32_t>(end.far.port),
                    .sequence = static_cast<uint32_t>(sequence)}};
}

void NetworkLinks::collectFilled(std::vector<Parcel>& parcels) {
  for (const uint32_t index : outbound_) {
    End& end = ends_[index];
    for (Link& link = end.link; link.hasRoom(); ++link.sequence) {
      const uint64_t header = loadAcquire(*link.header());
      if (!hasArrived(header, link.sequence)) break;
      const uint64_t filling = loadRelaxed(*link.filling());
      const auto bytes = static_cast<uint32_t>(filling);
      const uint64_t protocol = filling >> 32;
      if (protocol >= kProtocolCount || bytes > end.capacity[protocol]) {
        fail(ncclInternalError, "a slot for rank {} claims {} bytes under protocol {}", link.peer, bytes, protocol);
      }
      const bool isLl = protocol == indexOf(Protocol::ll);
      if (isLl && !packLl(link, bytes)) break;
      Parcel& parcel = parcels.emplace_back(parcelFor(end, Frame::Kind::slot, link.sequence));
      parcel.frame.protocol = static_cast<uint8_t>(protocol);
      parcel.frame.bytes = bytes;
      parcel.frame.header = header;
      parcel.payload = {isLl ? packedArea(link) : link.area(Protocol::simple), bytes};
    }
  }
}

NetworkLinks::Parcel NetworkLinks::wrap(const Link& link, uint64_t header, uint32_t bytes) {
  const size_t offset = reinterpret_cast<std::byte*>(link.credit) - lines_;
  End& end = *std::ranges::lower_bound(ends_, offset, {}, &End::lineOffset);
  Parcel parcel = parcelFor(end, Frame::Kind::slot, end.link.sequence++);
  parcel.frame.protocol = static_cast<uint8_t>(Protocol::simple);
  parcel.frame.bytes = bytes;
  parcel.frame.header = header;
  parcel.payload = {link.area(Protocol::simple), bytes};
  return parcel;
}

void NetworkLinks::collectCredit(End& end, std::vector<Parcel>& parcels) {
  Link& link = end.link;
  const uint64_t freed = loadAcquire(*link.credit);
  if (freed == link.creditSeen) return;
  for (int left = link.slots; left > 0 && link.creditSeen != freed; --left) {
    end.occupied &= ~(1U << (link.creditSeen++ % link.slots));
  }
  parcels.push_back(parcelFor(end, Frame::Kind::credit, link.creditSeen));
}

void NetworkLinks::collectCredits(int peer, std::vector<Parcel>& parcels) {
  std::erase_if(owed_[peer], [&](End* end) {
    collectCredit(*end, parcels);
    end->isOwed = end->occupied != 0;
    return !end->isOwed;
  });
}

void NetworkLinks::collectPressingCredits(std::vector<Parcel>& parcels) {
  const auto presses = [](const Link& link) { return link.sequence - link.creditSeen > link.slots / 2U; };
  std::erase_if(pressing_, [&](End* end) {
    if (presses(end->link)) collectCredit(*end, parcels);
    end->isPressing = presses(end->link);
    return !end->isPressing;
  });
}

NetworkLinks::End* NetworkLinks::endOf(const Frame& frame) {
  const bool isKnown = frame.kind == Frame::Kind::slot || frame.kind == Frame::Kind::credit;
  const uint32_t index =
      find(frame.route, frame.channel, frame.port, frame.kind == Frame::Kind::slot ? Direction::in : Direction::out);
  return isKnown && index != kNone ? &ends_[index] : nullptr;
}

std::span<std::byte> NetworkLinks::admit(int peer, const Frame& frame) {
  End* found = endOf(frame);
  if (found == nullptr || found->link.peer != peer) refuse(peer, "a frame for a link that it does not have");
  End& end = *found;
  if (frame.kind == Frame::Kind::credit) {
    if (frame.bytes != 0) refuse(peer, "a credit with a payload");
    // One that is out of date has been overtaken by a later one.
    if (static_cast<int32_t>(frame.sequence - static_cast<uint32_t>(end.link.sequence)) > 0) {
      refuse(peer, "a credit for a slot that it was never sent");
    }
    return {};
  }
  const bool isLl = frame.protocol == indexOf(Protocol::ll);
  if ((!isLl && frame.protocol != indexOf(Protocol::simple)) || frame.bytes > end.capacity[frame.protocol]) {
    refuse(peer, text("{} bytes under protocol {}, which no slot holds", frame.bytes, frame.protocol));
  }
  // Slots may come out of order, since large ones take several sockets.
  const Link link = atSlot(end.link, frame);
  if (!link.hasRoom() || (end.occupied >> link.slot() & 1) != 0) refuse(peer, "a slot without a credit");
  end.occupied |= 1U << link.slot();
  ++end.link.sequence;
  if (!std::exchange(end.isOwed, true)) owed_[peer].push_back(&end);
  if (!std::exchange(end.isPressing, true)) pressing_.push_back(&end);
  return {isLl ? packedArea(link) : link.area(Protocol::simple), frame.bytes};
}

void NetworkLinks::deliver(const Frame& frame) {
  End& end = *endOf(frame);
  const Link link = atSlot(end.link, frame);
  if (frame.kind == Frame::Kind::credit) {
    if (link.sequence - link.creditSeen > end.link.sequence - link.creditSeen) return;
    end.link.creditSeen = link.sequence;
    storeRelease(*link.credit, link.sequence);
    return;
  }
  link.cleanIfDue();
  if (frame.protocol == indexOf(Protocol::ll)) unpackLl(link, frame.bytes);
  storeRelease(*link.header(), frame.header);
}

}  // namespace braid
