// The verifier's view of a call. Whatever its form, a channel of a rank runs lanes of steps, and a step is a list of
// moves between operands.
#pragma once

#include <optional>

#include "algorithm/multicast_hosts.hpp"
#include "algorithm/verifier/verifier.hpp"

namespace braid::symbolic {

struct Operand {
  /// `multicast` is one rank's copy of the channel's multicast slots, and `arena` a Simple area in its arena.
  enum class Kind : uint8_t { input, output, scratch, slot, multicast, arena };

  Kind kind;
  int rank;
  uint64_t offset = 0;  ///< For a slot, the port.
  Route route = Route::mesh;
};

/// Reduces its sources in order, and writes the result to all its destinations.
struct Move {
  std::vector<Operand> from;
  std::vector<Operand> to;
  uint64_t bytes;
  bool finishes = false;
};

/// The moves of a step may run in any order or at once.
using Moves = std::vector<Move>;

struct Lane {
  uint64_t steps;
  std::function<Moves(uint64_t)> movesAt;
  int follows = -1;  ///< The lane that must have run each step before this one may run its step of the same number.
  std::optional<MulticastWait> wait;  ///< Only the lanes of a multicast round have one.
  int exchange = 0;  ///< It begins once the lanes of earlier exchanges have ended, on all of the rank's channels.
  std::vector<uint64_t> drainsAt;  ///< The steps that wait until the rank's links to its own host are empty.
};

/// One channel of one rank, in one call.
struct Site {
  const Shape& shape;
  ChannelTopology topo;
  int channel;
  int64_t distance;  ///< From the rank's input to its output.
};

/// `shift` is added to every offset in the rank's buffers. The combine comes first.
Moves movesOf(const Step& step, const Shape& shape, uint64_t shift = 0);

constexpr uint32_t kSymbolicAreaBytes = 1024;
/// The layout of an Operand::Kind::arena, for the inward and outward routes.
MulticastAreas symbolicAreas(Route route, int slots);
Lane multicastHostLane(const Site& site, const VerifierOptions& options);

/// The lanes refer to `site.shape` and `options`.
std::vector<Lane> lanesOf(Form form, const Site& site, const VerifierOptions& options);
/// A lane for each MulticastMove, in their order.
std::vector<Lane> multicastLanes(bool isOnBuffers, const Site& site, const VerifierOptions& options);

}  // namespace braid::symbolic
