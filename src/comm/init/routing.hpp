// Turns each host's topology into a communicator's rings, trees and choice of transports.
#pragma once

#include "bootstrap/control_ring.hpp"
#include "comm/init/rank_facts.hpp"
#include "topology/affinity.hpp"
#include "topology/interconnect.hpp"

namespace braid {

/// Each order lists all the ranks of one host. Channel c takes order c modulo their number.
struct HostOrders {
  /// Data flows from first to last, and then to the next host's first, or back to this one's.
  std::vector<std::vector<int32_t>> rings;
  /// A host's part of a tree is a chain, whose first rank is nearest to the root and to the NIC.
  std::vector<std::vector<int32_t>> chains;
};

struct Routing {
  // The same on all ranks:
  std::vector<HostOrders> hosts;        ///< Empty if nothing was searched; the rest then keeps its defaults.
  topology::Interconnect interconnect;  ///< The worst of all hosts.
  int channelMultiple = 1;              ///< Only a multiple of this many channels loads every ring alike.
  bool networkInsideHosts = false;      ///< Whether any rank's `media` name the network for a peer on its own host.

  // This rank's own:
  std::vector<topology::Medium> media;  ///< By peer; both ends agree. Empty if nothing was searched.
  std::vector<std::string> nics;        ///< Channel c takes NIC c modulo their number. Empty if any will do.
  bool gpuDirect = true;                ///< Whether those NICs may reach GPU memory.
  topology::Cores cores;                ///< For Braid's own threads. Empty leaves them alone.
};

struct RoutingRequest {
  ControlRing& ring;
  const Settings& settings;
  std::span<const RankFacts> ranks;
  std::span<const int> hostOfRank;  ///< Hosts are numbered from 0, without gaps.
  int rank;
  const Deadline& deadline;
};

/// All ranks must call it. It returns at once, without a word to a peer, if no rank has a topology setting and the
/// ranks are CPUs or all share one GPU.
Routing chooseRouting(const RoutingRequest& request);

}  // namespace braid
