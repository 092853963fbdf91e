// What the direct algorithms share. In a direct algorithm every rank talks to every other, and the algorithm is stated
// as one round: `round(shape, channel, number)`. A round's three moves depend on each other across ranks: a combine
// needs the peers' spreads, and a collect needs their combines. So step() takes each of its moves from a different
// round, which lets one fence serve all three. With a lag of 1, two-shot's steps are:
//
//   step      0   1   2   3   4
//   spread    0   1   2               <- the round that the move belongs to
//   combine       0   1   2
//   collect           0   1   2
//
// resolve.hpp derives the other ways to run a round from the same function.
#pragma once

#include "algorithm/step.hpp"

namespace braid {

/// How many times `lag` steps a round's combine and collect come after its spread.
struct Delays {
  int combine;
  int collect;
};

template <class Rounds>
struct Direct : Traits {
  static constexpr bool kDirect = true;

  static BRAID_PORTABLE uint64_t steps(const Shape& shape) {
    return shape.rounds + uint64_t{shape.lag} * Rounds::delays(shape.collective).collect;
  }

  static BRAID_PORTABLE Step step(const Shape& shape, const ChannelTopology& /*topo*/, const Position& at) {
    const Delays delays = Rounds::delays(shape.collective);
    // Rounds before the first wrap around to huge numbers.
    const uint64_t combined = at.index - uint64_t{shape.lag} * delays.combine;
    const uint64_t collected = at.index - uint64_t{shape.lag} * delays.collect;
    Step step;
    if (at.index < shape.rounds) step.spread = Rounds::round(shape, at.channel, at.index).spread;
    if (combined < shape.rounds) step.combine = Rounds::round(shape, at.channel, combined).combine;
    if (collected < shape.rounds) step.collect = Rounds::round(shape, at.channel, collected).collect;
    return step;
  }
};

}  // namespace braid
