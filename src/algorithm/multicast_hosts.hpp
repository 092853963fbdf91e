// NVLS as the step inside each host of a job on several. The call runs Hierarchical's steps over that algorithm's
// links, with their headers and credits, but the payloads within a host take multicast operands (multicast.hpp):
//
//                     over links                                    through the switch
//   spread            to each owner's slot                          to the rank's own copy of that owner's area
//   combine, from     a slot of each neighbour                      one load, which sums all copies of the own area
//   combine, to       a slot of each neighbour                      one store, to all copies of the own area
//   collect           from each owner's slot                        from the rank's own copy of that owner's area
//
// Those areas are the links' own Simple areas, since the whole arena is bound to the multicast object. An owner has no
// link to itself, so its copy of its own inward areas stays zero, and the combine adds its input separately.
//
// All copies of a payload must lie at one offset, but the links' sequence numbers differ after a broadcast. So areas
// are taken in turn from the call's start, and a channel waits until its links within the host are empty before its
// first step and after its last. In between, a link's credits guard the areas as they would guard its slots.
#pragma once

#include "algorithm/step.hpp"

namespace braid {

/// Which area each of a step's moves takes, counted from the call's start. A move that the step lacks has -1.
struct MulticastTurns {
  int64_t spread = -1;
  int64_t sum = -1;
  int64_t broadcast = -1;
  int64_t collect = -1;
};

/// Goes through a channel's steps in order. All hosts must have the same number of ranks, from 2 to kMaxDomainRanks.
class MulticastCursor {
 public:
  BRAID_PORTABLE MulticastTurns next(const Step& step) {
    // A move with several ports uses the switch. One with a single port uses only the rail.
    const auto take = [](const Ports& ports, int64_t& last) { return ports.count > 1 ? ++last : -1; };
    return {take(step.spread.ports, last_.spread), take(step.combine.from, last_.sum),
            take(step.combine.to, last_.broadcast), take(step.collect.ports, last_.collect)};
  }

 private:
  MulticastTurns last_;
};

/// Whether the ports include the rail's, which follows those of a host's `places`.
BRAID_PORTABLE bool reachesRail(const Ports& ports, int places) { return ports.first + ports.count > places; }

/// Where the Simple areas of the inward or the outward route lie in an arena.
struct MulticastAreas {
  uint64_t start = 0;
  uint32_t areaBytes = 0;
  uint32_t slots = 0;  ///< A power of two.
  uint32_t ports = 0;

  [[nodiscard]] BRAID_PORTABLE uint64_t offsetOf(int channel, int owner, int64_t turn) const {
    return start +
           uint64_t{areaBytes} * ((channel * ports + owner) * slots + (static_cast<uint32_t>(turn) & (slots - 1)));
  }
};

}  // namespace braid
