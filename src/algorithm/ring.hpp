// Ring: a rank talks only to its two neighbours, so it suits machines whose GPUs are not all well connected.
// A round is a series of turns, in each of which a chunk moves one rank on. In a reducing lap each chunk travels once
// around the ring, gathering every rank's contribution; in a copying lap it travels around again and is written
// everywhere. Reduce-scatter is the first lap, all-gather the second, and all-reduce both. Broadcast and reduce cut the
// ring at the root into a chain.
#pragma once

#include <algorithm>

#include "algorithm/step.hpp"

namespace braid {

struct Ring : Traits {
  static constexpr Algorithm kId = Algorithm::ring;
  static constexpr const char* kName = "Ring";
  static constexpr Route kRoute = Route::ring;
  static constexpr TrafficPattern kPattern = TrafficPattern::ring;

  static constexpr bool serves(Collective kind) {
    return reduces(kind) || kind == Collective::broadcast || kind == Collective::allGather;
  }
  static constexpr int parts(Collective kind, const CommSize& commSize) {
    return kind == Collective::allReduce ? commSize.ranks : 1;
  }
  static constexpr Hops hops(Collective kind, const CommSize& commSize) {
    const int laps = kind == Collective::allReduce ? 2 : 1;
    return {laps * (commSize.ranks - 1), laps * std::min(commSize.hosts, commSize.ranks - 1)};
  }

  static BRAID_PORTABLE uint64_t steps(const Shape& shape) {
    return roundUp<uint64_t>(shape.rounds, shape.lag) * turns(shape);
  }

  static BRAID_PORTABLE Step step(const Shape& shape, const ChannelTopology& topo, const Position& at) {
    // `lag` rounds take each turn together, so that one's chunk is in flight while another's is moved.
    const uint32_t stepsPerBatch = turns(shape) * shape.lag;
    const uint64_t batch = at.index / stepsPerBatch;
    const auto inBatch = static_cast<uint32_t>(at.index - batch * stepsPerBatch);
    const auto turn = static_cast<int>(inBatch / shape.lag);
    const uint64_t round = batch * shape.lag + inBatch % shape.lag;
    if (round >= shape.rounds) return {};

    if (shape.collective == Collective::allReduce) {
      return {.combine = allReduce(shape, topo, roundOffset(shape, at.channel, round, shape.ranks), turn)};
    }
    const uint64_t offset = roundOffset(shape, at.channel, round, 1);
    return {.combine = hasRoot(shape.collective) ? chain(shape, topo, offset) : lap(shape, topo, offset, turn)};
  }

 private:
  static BRAID_PORTABLE int turns(const Shape& shape) {
    if (hasRoot(shape.collective)) return 1;
    return shape.collective == Collective::allReduce ? 2 * shape.ranks - 1 : shape.ranks;
  }

  /// The ring index `distance` places before this rank's; `distance` is below twice the rank count.
  static BRAID_PORTABLE int behind(const Shape& shape, const ChannelTopology& topo, int distance) {
    int index = topo.ringIndex - distance;
    if (index < 0) index += shape.ranks;
    return index < 0 ? index + shape.ranks : index;
  }

  static BRAID_PORTABLE Combine passOn(bool isFirst, bool isLast, uint32_t bytes) {
    const Ports neighbour = onePort(Route::ring, 0);
    return {.from = isFirst ? Ports{} : neighbour, .to = isLast ? Ports{} : neighbour, .bytes = bytes};
  }

  static BRAID_PORTABLE Combine allReduce(const Shape& shape, const ChannelTopology& topo, uint64_t roundStart,
                                          int turn) {
    const uint64_t offset = roundStart + uint64_t{shape.chunk} * behind(shape, topo, turn + 1);
    const int finishingTurn = shape.ranks - 1;
    Combine move = passOn(turn == 0, turn == 2 * finishingTurn, chunkBytes(shape, offset));
    if (turn <= finishingTurn) move.input = offset;
    if (turn >= finishingTurn) move.output = offset;
    move.finishes = turn == finishingTurn;
    return move;
  }

  static BRAID_PORTABLE Combine lap(const Shape& shape, const ChannelTopology& topo, uint64_t offset, int turn) {
    const bool isLast = turn == shape.ranks - 1;
    Combine move = passOn(turn == 0, isLast, chunkBytes(shape, offset));
    if (shape.collective == Collective::reduceScatter) {
      move.input = topo.ring[behind(shape, topo, turn + 1)] * shape.bytes + offset;
      if (isLast) move.output = offset;
      move.finishes = isLast;
    } else {
      if (turn == 0) move.input = offset;
      move.output = topo.ring[behind(shape, topo, turn)] * shape.bytes + offset;
    }
    return move;
  }

  static BRAID_PORTABLE Combine chain(const Shape& shape, const ChannelTopology& topo, uint64_t offset) {
    const bool isRoot = shape.rank == shape.root;
    const uint32_t bytes = chunkBytes(shape, offset);
    if (shape.collective == Collective::broadcast) {
      Combine move = passOn(isRoot, topo.ring[behind(shape, topo, shape.ranks - 1)] == shape.root, bytes);
      if (isRoot) move.input = offset;
      move.output = offset;
      return move;
    }
    Combine move = passOn(topo.ring[behind(shape, topo, 1)] == shape.root, isRoot, bytes);
    move.input = offset;
    if (isRoot) move.output = offset;
    move.finishes = isRoot;
    return move;
  }
};

}  // namespace braid
