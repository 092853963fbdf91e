#include "executor/cpu/link_ends.hpp"

#include "algorithm/pair.hpp"
#include "executor/cpu/lines.hpp"
#include "protocol/tagged_digest.hpp"

namespace braid::cpu {

LinkEnds::LinkEnds(const Connections& connections, uint64_t firstSequence, Status& status, Proxy* driven)
    : rank_(connections.rank),
      table_(connections.machine, connections.wiring, connections.rank, connections.arenas, firstSequence,
             connections.proxy.get()),
      firstLinks_(connections.machine.maxChannels),
      driven_(driven),
      status_(status),
      departed_(ceilDiv(connections.machine.ranks, 32)),
      waits_(connections.machine.ranks) {
  peers_.reserve(connections.arenas.size());
  for (const ArenaPair& pair : connections.arenas) peers_.push_back({Doorbell(pair.peer)});
  for (size_t route = 0; route < kRouteCount; ++route) {
    for (int channel = 0; channel < connections.machine.routes[route].channels; ++channel) {
      for (const Direction direction : {Direction::out, Direction::in}) {
        firstLinks_[channel][route][indexOf(direction)] =
            table_.ports(static_cast<Route>(route), channel, direction).data();
      }
    }
  }
}

[[gnu::flatten]] Outcome LinkEnds::check(const Step& step, const Context& context, bool thorough) {
  Outcome worst = Outcome::done;
  const auto slot = [&](const Link& link, uint32_t bytes) {
    worst = std::max(worst, checkSlot(link, bytes, context, thorough));
  };
  const auto room = [&](Link& link, int) { worst = std::max(worst, checkRoom(link, context, thorough)); };
  const int channel = context.channel;
  forEach(step.combine.from, channel, Direction::in, [&](Link& link, int) { slot(link, step.combine.bytes); });
  forEach(step.collect.ports, channel, Direction::in, [&](Link& link, int i) { slot(link, step.collect.bytesOf(i)); });
  forEach(step.spread.ports, channel, Direction::out, room);
  forEach(step.combine.to, channel, Direction::out, room);
  return worst;
}

bool LinkEnds::claimSwapStep(const Context& context) {
  const Shape& shape = context.task->shape;
  const auto& [out, in] = firstLinks_[context.channel][indexOf(MeshPair::kRoute)];
  const bool sends = shape.collective == Collective::send;
  if (!sends && in[shape.root].swappedSlots == out[shape.root].swappedSlots) return false;
  ++(sends ? out : in)[shape.root].swappedSlots;
  return true;
}

bool LinkEnds::hasArrival(Route route, int port) {
  const std::span<const Link> links = table_.ports(route, 0, Direction::in);
  return std::ranges::any_of(port < 0 ? links : links.subspan(port, 1), [](const Link& link) {
    return link.peer >= 0 && hasArrived(loadAcquire(*link.header()), link.sequence);
  });
}

std::vector<PeerTraffic> LinkEnds::traffic() const {
  std::vector<PeerTraffic> all(peers_.size());
  std::ranges::transform(peers_, all.begin(), [](const Peer& peer) {
    return PeerTraffic{loadRelaxed(peer.traffic.bytes), loadRelaxed(peer.traffic.creditWaitNanoseconds)};
  });
  return all;
}

bool LinkEnds::readCredit(Link& link) {
  link.creditSeen = loadAcquire(*link.credit);
  Peer& peer = peers_[link.peer];
  const bool hasWaited = peer.withoutCreditSince != Clock::time_point{};
  if (!link.hasRoom()) {
    if (!hasWaited) peer.withoutCreditSince = Clock::now();
    return false;
  }
  if (hasWaited) {
    const std::chrono::nanoseconds wait = Clock::now() - std::exchange(peer.withoutCreditSince, {});
    add(peer.traffic.creditWaitNanoseconds, wait.count());
  }
  return true;
}

Outcome LinkEnds::checkRoom(Link& link, const Context& context, bool thorough) {
  if (link.hasRoom()) return Outcome::done;
  return await(link, Direction::out, context, thorough, [&] { return readCredit(link); });
}

Outcome LinkEnds::checkSlot(const Link& link, uint32_t bytes, const Context& context, bool thorough) {
  const bool left = thorough && peerStatus().hasDeparted(link.peer);
  const uint64_t header = loadAcquire(*link.header());
  const bool linesArrived = linesHaveArrived(link, protocolOn(link, context.task->protocol), bytes);
  const bool agrees = header == headerWord(link.sequence, context.digest);
  if (agrees && linesArrived) return Outcome::done;
  if (thorough) {
    const uint64_t tagged = kTaggedWait | static_cast<uint32_t>(link.sequence);
    peerStatus().noteWait(link, false, context.mayStall ? context.number : tagged);
  }
  if (!agrees && hasArrived(header, link.sequence)) return fault(FaultKind::mismatch, link, header, context);
  return left ? fault(FaultKind::peerLeft, link, header, context) : Outcome::blocked;
}

Outcome LinkEnds::fault(FaultKind kind, const Link& link, uint64_t header, const Context& context) {
  if (loadRelaxed(status_.hasFault) == 0) {
    status_.report({context.number, headerWord(link.sequence, context.digest), header, link.peer, kind});
  }
  return Outcome::faulted;
}

}  // namespace braid::cpu
