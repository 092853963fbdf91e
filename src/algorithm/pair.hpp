// Send and receive: a message goes chunk by chunk over the links that two ranks keep for each other.
#pragma once

#include "algorithm/step.hpp"

namespace braid {

struct Pair : Traits {
  static constexpr Algorithm kId = Algorithm::pair;
  static constexpr const char* kName = "Pair";
  static constexpr Route kRoute = Route::pair;
  static constexpr TrafficPattern kPattern = TrafficPattern::ring;

  static constexpr bool serves(Collective kind) { return isTransfer(kind); }
  static constexpr int parts(Collective /*kind*/, const CommSize& /*commSize*/) { return 1; }
  static constexpr Hops hops(Collective /*kind*/, const CommSize& /*commSize*/) { return {1, 1}; }

  static BRAID_PORTABLE uint64_t steps(const Shape& shape) { return shape.rounds; }

  static BRAID_PORTABLE Step step(const Shape& shape, const ChannelTopology& /*topo*/, const Position& at) {
    const uint64_t offset = roundOffset(shape, at.channel, at.index, 1);
    const Pieces piece{.ports = onePort(Route::pair, shape.root), .bytes = chunkBytes(shape, offset), .offset = offset};
    return shape.collective == Collective::send ? Step{.spread = piece} : Step{.collect = piece};
  }
};

}  // namespace braid
