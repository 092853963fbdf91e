// Where each link's slots and credit lie in the arenas. Every rank of a communicator has one arena, and all arenas have
// the same layout. A link's slots are in the receiver's arena and its credit is in the sender's, so that each end polls
// its own memory. The exception is a fan that is stored once: its slots are in the sender's arena, where all receivers
// read them.
//
// After a reserved start, each route has three regions, each with an entry for every channel and link:
//
//   credits   one cache line a link
//   lines     for each slot: the header, the LL area and the LL128 area
//   bulk      for each slot: the Simple area
//
// Where a route's ports are ranks, only the ranks of one host have entries, so an arena does not grow with the job. The
// pool of buffers for long sends (protocol/slot_pool.hpp) comes last.
#pragma once

#include "algorithm/multicast_hosts.hpp"
#include "algorithm/wiring.hpp"
#include "plan/machine.hpp"
#include "protocol/link.hpp"
#include "transport/suspendable_arena.hpp"

namespace braid {

/// A network link's memory starts with its credit, and its slots' lines follow.
constexpr uint32_t kNetworkCreditBytes = 128;

/// The strides and offsets of a route's network links, whose slots lie outside the arena, at both ends. They never
/// carry LL128, whose area instead holds LL's payload without its flags. Without `takesLl` they have only a Simple
/// area.
Link networkLinkPattern(const RouteCapacity& capacity, bool takesLl);

class ArenaLayout {
 public:
  /// The first bytes of an arena are reserved for the executor: this many for a CPU rank, and for a GPU rank.
  static constexpr size_t kReservedBytes = 128;
  static constexpr size_t kReservedGpuBytes = 64 * kKiB;

  explicit ArenaLayout(const Machine& machine);

  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] size_t poolStart() const { return poolStart_; }
  /// What one route takes of a GPU rank's arena, with `links` links in each channel.
  static size_t gpuBytesOf(const RouteCapacity& route, int links);

  /// Builds the link from `sender` to `receiver`. Either end calls this with the addresses at which it has mapped the
  /// two arenas.
  [[nodiscard]] Link link(const Terminal& sender, std::byte* senderArena, const Terminal& receiver,
                          std::byte* receiverArena) const;

  /// For a route whose ports are not ranks.
  [[nodiscard]] MulticastAreas simpleAreas(Route route) const {
    const RouteLayout& layout = routes_[indexOf(route)];
    return {layout.bulk.start, layout.pattern.bulkStride, layout.pattern.slots,
            static_cast<uint32_t>(layout.linksPerChannel)};
  }

  /// Each route's credits.
  [[nodiscard]] std::vector<ByteRange> credits() const;
  /// The pool, and the slots of every route but Route::pair, in rising order.
  [[nodiscard]] std::vector<ByteRange> slotsOfCollectives() const;

 private:
  struct Region {
    size_t start = 0;
    size_t bytesPerLink = 0;
    bool storedOnce = false;
  };

  struct RouteLayout {
    Link pattern;  ///< The strides and offsets that all the route's links share.
    int linksPerChannel = 0;
    Region credits;
    Region lines;
    Region bulk;
  };

  Region reserve(size_t bytesPerLink, int channels, int linksPerChannel, bool storedOnce);

  std::array<RouteLayout, kRouteCount> routes_{};
  std::vector<int32_t> placeOfRank_;  ///< Each rank's index among the ranks of its host.
  size_t bytes_;
  size_t poolStart_ = 0;
};

}  // namespace braid
