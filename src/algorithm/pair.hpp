// Send and receive: a message goes chunk by chunk over the links that two ranks keep for each other. Each
// channel has one stretch of the message, so that a larger slot can take several of its rounds at once.
#pragma once

#include "algorithm/step.hpp"

namespace braid {

template <Route kOver>
struct PointToPoint : Traits {
  static constexpr Route kRoute = kOver;
  static constexpr TrafficPattern kPattern = TrafficPattern::ring;

  static constexpr bool serves(Collective kind) { return isTransfer(kind); }
  static constexpr int parts(Collective /*kind*/, const CommSize& /*commSize*/) { return 1; }
  static constexpr Hops hops(Collective /*kind*/, const CommSize& /*commSize*/) { return {1, 1}; }

  static BRAID_PORTABLE uint64_t steps(const Shape& shape) { return shape.rounds; }

  static BRAID_PORTABLE Step step(const Shape& shape, const ChannelTopology& /*topo*/, const Position& at) {
    const uint64_t offset = (at.channel * shape.rounds + at.index) * shape.chunk;
    const Pieces piece{.ports = onePort(kOver, shape.root), .bytes = chunkBytes(shape, offset), .offset = offset};
    return shape.collective == Collective::send ? Step{.spread = piece} : Step{.collect = piece};
  }
};

/// The user's sends and receives.
struct Pair : PointToPoint<Route::pair> {
  static constexpr Algorithm kId = Algorithm::pair;
  static constexpr const char* kName = "Pair";
};

/// The blocks of a collective that runs as sends and receives. On the pair route they could meet a user's message that
/// was sent before the collective and is received after it. So they take the mesh, which is free wherever a collective
/// has to run this way, since no direct algorithm can run there.
struct MeshPair : PointToPoint<Route::mesh> {
  static constexpr Algorithm kId = Algorithm::meshPair;
  static constexpr const char* kName = "MeshPair";
};

}  // namespace braid
