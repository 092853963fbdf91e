// The lane of Hierarchical's steps with multicast operands inside each host. A link within the host then passes only an
// empty slot, and the payload lies in the ranks' copies of their arenas.
#include "algorithm/multicast_hosts.hpp"
#include "algorithm/verifier/symbolic_lanes.hpp"

namespace braid::symbolic {
namespace {

using Kind = Operand::Kind;

Moves throughSwitch(const Step& step, const MulticastTurns& turns, const Site& site, int slots) {
  const Shape& shape = site.shape;
  const int places = shape.rails;
  const int own = site.topo.place;
  const int32_t* neighbours = site.topo.ranksOf(site.topo.domain, shape.ranks, shape.domains);
  const auto area = [&](int place, Route route, int owner, int64_t turn) {
    const MulticastAreas areas = symbolicAreas(route, slots);
    return Operand{Kind::arena, neighbours[place], areas.offsetOf(site.channel, owner, turn)};
  };
  const auto isInHost = [&](const Operand& each) { return each.kind == Kind::slot && each.offset < uint64_t(places); };

  Moves moves = movesOf(step, shape);
  Moves signals;
  const auto keepSignals = [&](std::vector<Operand>& operands, bool sends) {
    for (const Operand& each : operands) {
      if (isInHost(each)) signals.push_back(sends ? Move{{}, {each}, 0} : Move{{each}, {}, 0});
    }
    std::erase_if(operands, isInHost);
  };
  for (Move& move : moves) {
    const bool isCombine = &move == moves.data();
    const bool spreads = !isCombine && isInHost(move.to.front());
    const auto owner = isCombine ? own : static_cast<int>((spreads ? move.to : move.from).front().offset);
    keepSignals(move.from, false);
    keepSignals(move.to, true);
    if (!isCombine && spreads) move.to = {area(own, Route::inward, owner, turns.spread)};
    if (!isCombine && !spreads) move.from = {area(own, Route::outward, owner, turns.collect)};
    for (int place = 0; isCombine && place < places; ++place) {
      if (turns.sum >= 0 && place != own) move.from.push_back(area(place, Route::inward, own, turns.sum));
      if (turns.broadcast >= 0) move.to.push_back(area(place, Route::outward, own, turns.broadcast));
    }
  }
  moves.insert(moves.end(), signals.begin(), signals.end());
  return moves;
}

}  // namespace

MulticastAreas symbolicAreas(Route route, int slots) {
  const MulticastAreas inward{0, kSymbolicAreaBytes, static_cast<uint32_t>(slots), kMaxDomainRanks + 1};
  if (route == Route::inward) return inward;
  return {uint64_t{1} << 32, inward.areaBytes, inward.slots, inward.ports};
}

Lane multicastHostLane(const Site& site, const VerifierOptions& options) {
  const uint64_t steps = stepCount(site.shape);
  // A lane's moves are asked for once each, in order. Its first and last steps only wait.
  const auto movesAt = [site, steps, &options, cursor = MulticastCursor()](uint64_t index) mutable {
    if (index == 0 || index > steps) return Moves();
    const Step step = options.stepAt(site.shape, site.topo, {site.channel, 0, index - 1});
    return throughSwitch(step, cursor.next(step), site, options.slotsPerLink);
  };
  Lane lane{steps + 2, movesAt};
  if (options.drainsAtStart) lane.drainsAt.push_back(0);
  if (options.drainsAtEnd) lane.drainsAt.push_back(steps + 1);
  return lane;
}

}  // namespace braid::symbolic
