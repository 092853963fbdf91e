// Which algorithms and protocols each collective may use, given the machine and the user's overrides.
#pragma once

#include "base/settings.hpp"
#include "plan/machine.hpp"

namespace braid {

struct EnabledAlgorithms {
  /// Empty for a collective with no algorithm here, which then runs as sends and receives.
  std::array<std::vector<Algorithm>, kCollectiveCount> algorithms;
  std::array<std::vector<Protocol>, kCollectiveCount> protocols;
};

/// Reads NCCL_ALGO and NCCL_PROTO in NCCL's syntax: "Ring,Tree", "^LL128", or "Ring;allreduce:Tree".
/// A collective that none of the listed algorithms serves keeps its own, unless the list names that collective.
/// Throws if a list is malformed, or leaves nothing that can run; the error then says what can.
EnabledAlgorithms enabledAlgorithms(const Machine& machine, const Settings& settings);

}  // namespace braid
