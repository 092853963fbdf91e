// One rank's ends of all its links, by route, channel, direction and port. Executors take their links from here.
#pragma once

#include <span>
#include <vector>

#include "transport/arena_layout.hpp"

namespace braid {

class Proxy;

/// The two arenas through which this rank and one peer talk, as this rank has mapped them.
struct ArenaPair {
  std::byte* own = nullptr;
  std::byte* peer = nullptr;
};

class LinkTable {
 public:
  /// `arenas` is indexed by rank. Every link's sequence number starts at `firstSequence`. `proxy` supplies the network
  /// links, if there are any.
  LinkTable(const Machine& machine, const Wiring& wiring, int rank, std::span<const ArenaPair> arenas,
            uint64_t firstSequence, const Proxy* proxy = nullptr);

  /// The links of one route, channel and direction, indexed by port. A port that has no link has the peer -1.
  [[nodiscard]] std::span<Link> ports(Route route, int channel, Direction direction) {
    const auto count = static_cast<size_t>(Wiring::portCount(route, ranks_));
    return std::span(links_[indexOf(route)]).subspan((2 * size_t(channel) + indexOf(direction)) * count, count);
  }

 private:
  int ranks_;
  std::array<std::vector<Link>, kRouteCount> links_;
};

}  // namespace braid
