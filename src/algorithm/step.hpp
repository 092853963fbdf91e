// The language in which algorithms are written. An algorithm is a pure function from a position to a Step; it knows
// nothing of CUDA, sockets or flags. All offsets and sizes are in bytes.
#pragma once

#include "base/portable.hpp"

namespace braid {

enum class Collective : uint8_t {
  allReduce,
  broadcast,
  reduce,
  allGather,
  reduceScatter,
  allToAll,
  gather,
  scatter,
  send,
  receive
};
/// Sends and receives are not counted.
constexpr size_t kCollectiveCount = 8;

BRAID_PORTABLE constexpr bool reduces(Collective kind) {
  return kind == Collective::allReduce || kind == Collective::reduce || kind == Collective::reduceScatter;
}
BRAID_PORTABLE constexpr bool hasRoot(Collective kind) {
  return kind == Collective::broadcast || kind == Collective::reduce || kind == Collective::gather ||
         kind == Collective::scatter;
}
BRAID_PORTABLE constexpr bool isTransfer(Collective kind) {
  return kind == Collective::send || kind == Collective::receive;
}

enum class Algorithm : uint8_t { oneShot, twoShot, ring, tree, pair };

/// A family of links. A rank names a link by route and port.
enum class Route : uint8_t {
  mesh,  ///< Port r leads to rank r.
  fan,   ///< As mesh, but every send gives all peers the same bytes, so a transport may store them once.
  ring,  ///< Port 0 sends to the next rank and receives from the previous one.
  tree,  ///< Port 0 is the parent; ports 1 and 2 are the children.
  pair   ///< As mesh, for sends and receives, which are not ordered against collectives.
};
constexpr size_t kRouteCount = 5;

BRAID_PORTABLE constexpr bool portsAreRanks(Route route) { return route != Route::ring && route != Route::tree; }

/// One call, as one rank sees it. The call's block of `bytes` is cut into chunks, dealt to the channels in rounds.
struct Shape {
  uint64_t bytes = 0;  ///< The call's count times its element size.
  uint64_t rounds = 0;
  uint32_t chunk = 0;  ///< The most that a move puts in one slot.
  int32_t rank = 0;
  int32_t ranks = 0;
  int32_t root = 0;  ///< The peer, for a send or receive.
  uint8_t channels = 0;
  uint8_t lag = 0;  ///< How many steps pass before a chunk that was sent is needed. Links hold twice as many slots.
  Collective collective = Collective::allReduce;
  Algorithm algorithm = Algorithm::oneShot;
};

/// A rank's place in one channel's ring and tree.
struct Seat {
  const int32_t* ring = nullptr;  ///< The ranks in ring order.
  int32_t ringIndex = 0;
  bool hasParent = false;
  uint8_t children = 0;
};

/// Where a channel's lane stands in a call.
struct Position {
  int channel = 0;  ///< Counted from the call's first channel.
  int lane = 0;
  uint64_t index = 0;
};

/// A range of ports. Where ports are ranks, the rank's own port has no link and is skipped.
struct Ports {
  Route route = Route::mesh;
  int16_t first = 0;
  int16_t count = 0;
};

BRAID_PORTABLE Ports onePort(Route route, int port) { return {route, static_cast<int16_t>(port), 1}; }
BRAID_PORTABLE Ports allRanks(Route route, const Shape& shape) { return {route, 0, static_cast<int16_t>(shape.ranks)}; }
BRAID_PORTABLE bool isOwnPort(const Ports& ports, int i, int rank) {
  return portsAreRanks(ports.route) && ports.first + i == rank;
}

/// How much of `wanted` bytes at `offset` lies before `end`.
BRAID_PORTABLE uint32_t bytesBefore(uint64_t end, uint64_t offset, uint32_t wanted) {
  if (offset >= end) return 0;
  return end - offset < wanted ? static_cast<uint32_t>(end - offset) : wanted;
}

/// A move that copies one piece of a user's buffer to or from each port. An empty piece still takes a slot.
struct Pieces {
  Ports ports;
  uint32_t bytes = 0;
  uint64_t offset = 0;
  uint64_t stride = 0;
  uint64_t end = UINT64_MAX;  ///< Pieces are cut off here.

  [[nodiscard]] BRAID_PORTABLE uint64_t offsetOf(int i) const { return offset + i * stride; }
  [[nodiscard]] BRAID_PORTABLE uint32_t bytesOf(int i) const { return bytesBefore(end, offsetOf(i), bytes); }
};

constexpr uint64_t kNowhere = UINT64_MAX;

/// A move that reduces its sources, if there are several, and writes the result to all its destinations.
/// Sources are combined as one pairwise tree, in port order.
struct Combine {
  Ports from;
  Ports to;
  uint32_t bytes = 0;
  uint64_t input = kNowhere;
  uint64_t output = kNowhere;
  bool finishes = false;  ///< The result holds every rank's contribution.

  /// The input's place among the sources: the rank's own port if `from` has it, else last. -1 if it is not read.
  [[nodiscard]] BRAID_PORTABLE int inputPlace(int rank) const {
    if (input == kNowhere) return -1;
    const int own = rank - from.first;
    return portsAreRanks(from.route) && own >= 0 && own < from.count ? own : from.count;
  }
  [[nodiscard]] BRAID_PORTABLE int sources(int rank) const {
    return from.count + (inputPlace(rank) == from.count ? 1 : 0);
  }
};

/// Up to three moves under one fence. They may run in any order or at once, and use each link at most once.
struct Step {
  Pieces spread;  ///< From the input to links.
  Combine combine;
  Pieces collect;  ///< From links to the output.
};

/// Where a channel's round starts in the block, if a round covers `parts` chunks.
BRAID_PORTABLE uint64_t roundOffset(const Shape& shape, int channel, uint64_t round, int parts) {
  return (round * shape.channels + channel) * parts * shape.chunk;
}

BRAID_PORTABLE uint32_t chunkBytes(const Shape& shape, uint64_t offset) {
  return bytesBefore(shape.bytes, offset, shape.chunk);
}

}  // namespace braid
