// The language in which algorithms are written. An algorithm is a pure function from a position in a call to a Step; it
// knows nothing of CUDA, sockets or flags. All offsets and sizes are in bytes.
//
//   block   the call's count of elements; a buffer holds one block, or one for each rank (buffers.hpp)
//   chunk   the part of a block that fits one slot of a link
//   round   one chunk for each channel, or one for each rank and channel; a call is a series of rounds
//   step    what a channel does between two waits for its links: up to three moves
//   lane    a series of a channel's steps that advances independently of the channel's other lanes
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
  receive,
  // One-sided calls have signatures, for reports and traces, but no steps.
  putSignal,
  signal,
  waitSignal
};
/// Sends, receives and one-sided calls are not counted.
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
constexpr bool isOneSided(Collective kind) { return kind >= Collective::putSignal; }

enum class Algorithm : uint8_t {
  oneShot,
  twoShot,
  ring,
  tree,
  hierarchical,
  doubling,
  halving,
  knomial,
  pair,
  meshPair
};

/// A family of links. A rank names one of its links by channel, route and port, which is a number within the route.
enum class Route : uint8_t {
  mesh,     ///< Port r leads to rank r.
  fan,      ///< As mesh, but every send gives all peers the same bytes, so a transport may store them once.
  ring,     ///< Port 0 sends to the next rank and receives from the previous one.
  tree,     ///< Port 0 is the parent; ports 1 and 2 are the children.
  pair,     ///< As mesh, for sends and receives, which are not ordered against collectives.
  inward,   ///< For Hierarchical's operands. Port p leads to place p of the rank's domain, and the next along its rail.
  outward,  ///< The same ports as inward, for Hierarchical's results.
  cube,     ///< Port k leads to the rank whose number differs in bit k.
  knomial   ///< The ports lead to the ranks whose numbers differ in one digit; see knomial.hpp.
};
constexpr size_t kRouteCount = 9;

/// A domain is a host's ranks, or some of them if it has more than this.
constexpr int kMaxDomainRanks = 15;

BRAID_PORTABLE constexpr bool portsAreRanks(Route route) {
  return route == Route::mesh || route == Route::fan || route == Route::pair;
}

/// How ranks are spread over hosts, as far as an algorithm's cost depends on it.
struct CommSize {
  int ranks = 1;
  int hosts = 1;
  int domains = 1;          ///< See hierarchical.hpp for domains, rails and layers.
  int rails = 1;            ///< The ranks in the smallest domain.
  int layers = 1;           ///< The ranks in the largest domain divided by `rails`, rounded up.
  int treeDepth = 0;        ///< The most hops from a leaf to the root.
  int localBits = 0;        ///< Ranks that differ only in this many low bits share a host.
  bool sparesRoot = false;  ///< See hierarchical.hpp. The cost model sets it from the machine's bandwidths.
};

/// The most links that a byte crosses one after another, and how many of them may join two hosts.
struct Hops {
  int all;
  int betweenHosts;
};

/// One call, as one rank sees it. The call's block of `bytes` is cut into chunks, dealt to the channels in rounds.
struct Shape {
  uint64_t bytes = 0;  ///< The call's count times its element size.
  uint64_t rounds = 0;
  uint32_t chunk = 0;  ///< The most that a move puts in one slot.
  int32_t rank = 0;
  int32_t ranks = 0;
  int32_t root = 0;  ///< The peer, for a send or receive.
  uint8_t channels = 0;
  /// The pipeline's depth: how many steps pass between sending a chunk and needing the peer's. To keep that free of
  /// deadlock, links have at least twice as many slots.
  uint8_t lag = 0;
  Collective collective = Collective::allReduce;
  Algorithm algorithm = Algorithm::oneShot;
  uint16_t domains = 1;  ///< This and the next three are copied from CommSize.
  uint8_t rails : 4 = 1;
  uint8_t layers : 4 = 1;
  uint8_t sparesRoot : 1 = 0;
  uint8_t usesPool : 1 = 0;  ///< Whether a send may put several chunks in a slot; see protocol/slot_pool.hpp.
  uint8_t widening : 6 = 1;  ///< Bytes in the scratch and in slots for each byte of the user's; see scratch.hpp.

  bool operator==(const Shape&) const = default;
};

/// A rank's place in one channel's ring and tree.
struct ChannelTopology {
  /// The ranks in ring order; then each domain's first index, and the count of ranks; then the ranks by domain and
  /// place; then each rank's place; and then the numbers of the rails, twice.
  const int32_t* ring = nullptr;
  int32_t ringIndex = 0;
  bool hasParent = false;
  uint8_t children : 4 = 0;
  uint8_t place : 4 = 0;  ///< In the domain.
  int16_t domain = 0;

  /// The ranks of a domain, by place. Those of the next domain follow.
  [[nodiscard]] BRAID_PORTABLE const int32_t* ranksOf(int whichDomain, int ranks, int domains) const {
    return ring + ranks + domains + 1 + ring[ranks + whichDomain];
  }
  [[nodiscard]] BRAID_PORTABLE int sizeOf(int whichDomain, int ranks) const {
    return ring[ranks + whichDomain + 1] - ring[ranks + whichDomain];
  }
  [[nodiscard]] BRAID_PORTABLE int placeOf(int rank, int ranks, int domains) const {
    return ring[2 * ranks + domains + 1 + rank];
  }
  /// The numbers of the rails, starting at `first` and wrapping round.
  [[nodiscard]] BRAID_PORTABLE const int32_t* railsFrom(int first, int ranks, int domains) const {
    return ring + (3 * ranks + domains + 1 + first);
  }
};

/// Where a channel's lane stands in a call.
struct Position {
  int channel = 0;  ///< Counted from the call's first channel.
  int lane = 0;
  uint64_t index = 0;
};

/// A range of ports. The rank's own port has no link and is skipped.
struct Ports {
  Route route = Route::mesh;
  int16_t first = 0;
  int16_t count = 0;
  int8_t own = -1;  ///< The rank's own port, where ports are places in its domain or its team.

  /// The index of the rank's own port, counted from `first`. It may lie outside the range.
  [[nodiscard]] BRAID_PORTABLE int ownIndex(int rank) const { return (portsAreRanks(route) ? rank : own) - first; }
};

BRAID_PORTABLE Ports onePort(Route route, int port) { return {route, static_cast<int16_t>(port), 1}; }
BRAID_PORTABLE Ports allRanks(Route route, const Shape& shape) { return {route, 0, static_cast<int16_t>(shape.ranks)}; }
BRAID_PORTABLE bool isOwnPort(const Ports& ports, int i, int rank) { return ports.ownIndex(rank) == i; }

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
  uint64_t end = UINT64_MAX;         ///< Pieces are cut off here.
  const int32_t* strides = nullptr;  ///< How many strides each piece lies from the offset; if null, piece i lies i.

  [[nodiscard]] BRAID_PORTABLE uint64_t offsetOf(int i) const {
    return offset + (strides != nullptr ? strides[i] : i) * stride;
  }
  [[nodiscard]] BRAID_PORTABLE uint32_t bytesOf(int i) const { return bytesBefore(end, offsetOf(i), bytes); }
};

constexpr uint64_t kNowhere = UINT64_MAX;

/// Some algorithms work in a scratch buffer for each channel, which their moves address in place of both
/// input and output. They reach the user's buffers only through a combine that is marked with this, has no ports and is
/// alone in its step. See scratch.hpp.
enum class ScratchCopy : uint8_t {
  none,
  load,        ///< From the input to the scratch.
  store,       ///< From the scratch to the output.
  loadColumn,  ///< As load, for the same bytes of every block; see Column.
  storeColumn
};

BRAID_PORTABLE constexpr bool isLoad(ScratchCopy copy) {
  return copy == ScratchCopy::load || copy == ScratchCopy::loadColumn;
}
BRAID_PORTABLE constexpr bool isStore(ScratchCopy copy) {
  return copy == ScratchCopy::store || copy == ScratchCopy::storeColumn;
}
BRAID_PORTABLE constexpr bool copiesColumn(ScratchCopy copy) { return copy >= ScratchCopy::loadColumn; }

/// A move that reduces its sources, if there are several, and writes the result to all its destinations.
/// Sources are combined as one pairwise tree, in port order.
struct Combine {
  Ports from;
  Ports to;
  uint32_t bytes = 0;
  uint64_t input = kNowhere;
  uint64_t output = kNowhere;
  bool finishes = false;                        ///< The result holds every rank's contribution.
  ScratchCopy scratchCopy = ScratchCopy::none;  ///< If set, `bytes` counts the user's bytes.

  /// The input's place among the sources: the rank's own port if `from` has it, else last. -1 if it is not read.
  [[nodiscard]] BRAID_PORTABLE int inputPlace(int rank) const {
    if (input == kNowhere) return -1;
    const int own = from.ownIndex(rank);
    return own >= 0 && own < from.count ? own : from.count;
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

/// Which of a machine's bandwidths bounds an algorithm: that between all pairs at once, along its rings, or its trees'.
enum class TrafficPattern : uint8_t { allPairs, ring, tree };

/// The defaults of what an algorithm says about itself. Each also has these, as tree.hpp shows:
///
///   kId, kName   its entry in Algorithm, and its name in NCCL_ALGO
///   kRoute       the links that a communicator must have to run it
///   serves()     whether it can run a collective
///   parts()      how many chunks of the block a channel covers in one round
///   hops()       its latency, for the cost model
///   steps()      how many steps each lane of each channel has
///   step()       the moves of one of them
struct Traits {
  static constexpr bool kDirect = false;       ///< Whether every rank talks to every other; see direct.hpp.
  static constexpr bool kUsesScratch = false;  ///< See ScratchCopy.
  static constexpr int kLanes = 1;
  static constexpr TrafficPattern kPattern = TrafficPattern::allPairs;

  /// Whether it can run on so many ranks and hosts.
  static constexpr bool suits(const CommSize& /*commSize*/) { return true; }
};

/// Where a channel's round starts in the block, if a round covers `parts` chunks.
BRAID_PORTABLE uint64_t roundOffset(const Shape& shape, int channel, uint64_t round, int parts) {
  return (round * shape.channels + channel) * parts * shape.chunk;
}

BRAID_PORTABLE uint32_t chunkBytes(const Shape& shape, uint64_t offset) {
  return bytesBefore(shape.bytes, offset, shape.chunk);
}

}  // namespace braid
