// Gives every pair of ranks the best transport that works between them.
#pragma once

#include "bootstrap/control_ring.hpp"
#include "bootstrap/descriptor_exchange.hpp"
#include "comm/init/rank_facts.hpp"

namespace braid {

struct TransportSetup {
  ControlRing& ring;
  DescriptorExchange& exchange;
  const Device& device;
  const Settings& settings;
  std::span<const RankFacts> ranks;
  int rank;
  const Deadline& deadline;
  /// For waits on one peer, which must also end if any rank leaves.
  const Deadline& deadlineWithPeers;

  /// All ranks must call it. Two ranks share memory only once each has mapped the other's; else they use the network.
  [[nodiscard]] Connections connect() const;
};

}  // namespace braid
