#include "algorithm/verifier/symbolic_lanes.hpp"

#include <map>

namespace braid::symbolic {
namespace {

using Kind = Operand::Kind;

Operand slotAt(int rank, Route route, int port) { return {Kind::slot, rank, static_cast<uint64_t>(port), route}; }

/// A move for each row.
Moves movesOfColumn(const Combine& copy, const Shape& shape) {
  const Column column = Column::of(shape, copy.bytes);
  const bool loads = isLoad(copy.scratchCopy);
  Moves moves;
  for (int row = 0; row < column.rowsCopied(loads); ++row) {
    const Operand user{loads ? Kind::input : Kind::output, shape.rank,
                       (loads ? copy.input : copy.output) + column.inBuffer(row)};
    const Operand scratch{Kind::scratch, shape.rank, (loads ? copy.output : copy.input) + column.inScratch(row)};
    moves.push_back({{loads ? user : scratch}, {loads ? scratch : user}, copy.bytes});
  }
  return moves;
}

}  // namespace

Moves movesOf(const Step& step, const Shape& shape, uint64_t shift) {
  const auto& [spread, combine, collect] = step;
  if (copiesColumn(combine.scratchCopy)) return movesOfColumn(combine, shape);
  const int rank = shape.rank;
  const auto buffer = [&](Kind kind, uint64_t offset, bool reachesUser = false) {
    return Operand{usesScratch(shape.algorithm) && !reachesUser ? Kind::scratch : kind, rank, offset + shift};
  };
  const auto forEachSlot = [&](const Ports& ports, auto visit) {
    for (int i = 0; i < ports.count; ++i) {
      if (!isOwnPort(ports, i, rank)) visit(i, slotAt(rank, ports.route, ports.first + i));
    }
  };

  Moves moves{{.bytes = combine.bytes, .finishes = combine.finishes}};
  Move& combined = moves.front();
  for (int i = 0; i < combine.sources(rank); ++i) {
    combined.from.push_back(i == combine.inputPlace(rank)
                                ? buffer(Kind::input, combine.input, combine.scratchCopy == ScratchCopy::load)
                                : slotAt(rank, combine.from.route, combine.from.first + i));
  }
  forEachSlot(combine.to, [&](int, Operand slot) { combined.to.push_back(slot); });
  if (combine.output != kNowhere)
    combined.to.push_back(buffer(Kind::output, combine.output, combine.scratchCopy == ScratchCopy::store));
  forEachSlot(spread.ports, [&](int i, Operand slot) {
    moves.push_back({{buffer(Kind::input, spread.offsetOf(i))}, {slot}, spread.bytesOf(i)});
  });
  forEachSlot(collect.ports, [&](int i, Operand slot) {
    moves.push_back({{slot}, {buffer(Kind::output, collect.offsetOf(i))}, collect.bytesOf(i)});
  });
  return moves;
}

namespace {

/// A round of a SlotRound is three steps: the first shot's sends; its receives, with the reduction and the second
/// shot's sends; and the second shot's receives. `index` is as in SlotRound::offsetOf().
Moves movesOfRound(const SlotRound& round, const Shape& shape, uint64_t index, int step) {
  const int own = shape.rank;
  const int left = round.bytesLeftAt(index);
  const auto input = [&](int rank) {
    return Operand{Kind::input, own, round.offsetOf(index) + round.input.pieceOf(rank)};
  };
  const auto output = [&](int rank) {
    return Operand{Kind::output, own, round.offsetOf(index) + round.output.pieceOf(rank)};
  };
  const auto slot = [&](int shot, int peer) { return slotAt(own, round.shots[shot].route, peer); };
  const auto sendsTo = [&](int shot, int peer) { return (round.shots[shot].links >> peer & 1) != 0; };
  const auto receivesFrom = [&](int shot, int peer) { return sendsTo(shot, peer + kMaxDirectGpuRanks); };
  const auto arrival = [&](int rank) { return rank == own ? input(own) : slot(0, rank); };

  Moves moves;
  if (step == 1 && round.sources > 0) {
    Move& sum = moves.emplace_back(Move{.bytes = uint64_t(round.chunkBytesOf(own, left))});
    sum.finishes = reduces(shape.collective);
    for (int i = 0; i < round.sources; ++i) sum.from.push_back(arrival(round.firstSource + i));
    if (!round.hasSecondShot || round.bytesFrom(own, 1, left) > 0) sum.to.push_back(output(own));
    for (int peer = 0; peer < shape.ranks; ++peer) {
      if (sendsTo(1, peer)) sum.to.push_back(slot(1, peer));
    }
    return moves;
  }
  for (int rank = 0; rank < shape.ranks; ++rank) {
    if (step == 0 && sendsTo(0, rank))
      moves.push_back({{input(rank)}, {slot(0, rank)}, uint64_t(round.bytesTo(rank, 0, left))});
    if (step == 1 && (receivesFrom(0, rank) || (rank == own && round.bytesTo(own, 0, left) > 0)))
      moves.push_back({{arrival(rank)}, {output(rank)}, uint64_t(round.bytesFrom(rank, 0, left))});
    if (step == 2 && receivesFrom(1, rank))
      moves.push_back({{slot(1, rank)}, {output(rank)}, uint64_t(round.bytesFrom(rank, 1, left))});
  }
  return moves;
}

/// Between zero copy's two barriers nothing orders one rank's moves against another's, so they are all one step.
Moves movesOfAllRanks(Shape shape) {
  Moves moves;
  for (shape.rank = 0; shape.rank < shape.ranks; ++shape.rank) {
    const PeerRound round = resolveToPeerBuffers(shape);
    const auto list = [&](Kind kind, PeerRound::Operand operand) {
      std::vector<Operand> operands(operand.ranks, {kind, operand.firstRank, round.offsetOf(operand)});
      for (int i = 0; i < operand.ranks; ++i) operands[i].rank += i;
      return operands;
    };
    for (const PeerRound::Move& move : std::span(round.moves).first(round.count)) {
      moves.push_back({list(Kind::input, move.inputs), list(Kind::output, move.outputs), round.bytesOf(move),
                       reduces(shape.collective)});
    }
  }
  return moves;
}

/// The steps of a send or receive on one channel.
std::vector<Moves> stepsOf(const BlockTransfer& transfer, const Site& site) {
  const bool sends = transfer.input != kNowhere;
  Shape shape = site.shape;
  shape.collective = sends ? Collective::send : Collective::receive;
  shape.algorithm = MeshPair::kId;
  shape.root = transfer.peer;
  shape.bytes *= transfer.blocks;
  shape.rounds *= transfer.blocks;
  std::vector<Moves> steps;
  for (uint64_t index = 0; index < stepCount(shape); ++index) {
    steps.push_back(
        movesOf(stepAt(shape, {}, {site.channel, 0, index}), shape, sends ? transfer.input : transfer.output));
    if (transfer.forwards) steps.back().back().from.front().kind = Kind::output;
  }
  return steps;
}

/// Adds a lane for each copy of an exchange, and one for its transfers with each peer in each direction.
void addLanesOf(const Exchange& exchange, int number, const Site& site, std::vector<Lane>& lanes) {
  struct Queue {
    std::vector<Moves> steps;
    bool swaps = false;
  };
  const int rank = site.shape.rank;
  const auto add = [&](const std::vector<Moves>& steps, int follows) {
    lanes.push_back({steps.size(), [steps](uint64_t index) { return steps[index]; }, follows, {}, number});
  };
  std::map<std::pair<int, Direction>, Queue> queues;
  for (const BlockTransfer& transfer : exchange) {
    if (transfer.peer == rank) {
      const Move copy{{{Kind::input, rank, transfer.input}}, {{Kind::output, rank, transfer.output}}, site.shape.bytes};
      if (site.channel == 0) add({Moves{copy}}, -1);
      continue;
    }
    Queue& queue = queues[{transfer.peer, transfer.input != kNowhere ? Direction::out : Direction::in}];
    std::ranges::move(stepsOf(transfer, site), std::back_inserter(queue.steps));
    queue.swaps = transfer.isSwap;
  }
  // The map has a peer's sends right before its receives.
  static_assert(Direction::out < Direction::in);
  for (const auto& [end, queue] : queues)
    add(queue.steps, queue.swaps && end.second == Direction::in ? static_cast<int>(lanes.size()) - 1 : -1);
}

std::vector<Lane> transferLanes(const Site& site, const VerifierOptions& options) {
  std::vector<Lane> lanes;
  int number = 0;
  for (const Exchange& exchange : options.resolveToTransfers(site.shape, site.distance))
    addLanesOf(exchange, number++, site, lanes);
  return lanes;
}

}  // namespace

std::vector<Lane> lanesOf(Form form, const Site& site, const VerifierOptions& options) {
  const Shape& shape = site.shape;
  if (form == Form::transfers) return transferLanes(site, options);
  if (form == Form::multicastSlots || form == Form::multicastBuffers)
    return multicastLanes(form == Form::multicastBuffers, site, options);
  if (form == Form::multicastInHosts) return {multicastHostLane(site, options)};
  if (form == Form::peerBuffers) {
    return {{shape.rank == 0 && site.channel == 0 ? 1U : 0U, [&](uint64_t) { return movesOfAllRanks(shape); }}};
  }
  if (form == Form::steps) {
    std::vector<Lane> lanes(laneCount(shape.algorithm), {stepCount(shape)});
    for (int lane = 0; lane < std::ssize(lanes); ++lane) {
      lanes[lane].movesAt = [&options, site, lane](uint64_t index) {
        return movesOf(options.stepAt(site.shape, site.topo, {site.channel, lane, index}), site.shape);
      };
    }
    return lanes;
  }
  const auto movesAt = [site, form, round = options.resolveToSlots(shape, site.distance)](uint64_t index) {
    const uint64_t rounds = site.shape.rounds;
    const auto [number, step] =
        form == Form::slotRounds ? std::pair(index / 3, index % 3) : std::pair(index % rounds, index / rounds);
    return movesOfRound(round, site.shape, number * site.shape.channels + site.channel, static_cast<int>(step));
  };
  return {{3 * shape.rounds, movesAt}};
}

}  // namespace braid::symbolic
