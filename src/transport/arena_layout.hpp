// Where each link's slots and credit lie. Every rank of a communicator has one arena, and all have the same layout.
// A rank's arena holds the slots that it receives, the credits that come back to it, and its fan if that is stored
// once.
#pragma once

#include "algorithm/wiring.hpp"
#include "plan/machine.hpp"
#include "protocol/link.hpp"

namespace braid {

class ArenaLayout {
 public:
  /// The first bytes of an arena are left to its owner's executor.
  static constexpr size_t kReservedBytes = 128;
  static constexpr size_t kReservedGpuBytes = 64 * kKiB;

  explicit ArenaLayout(const Machine& machine);

  [[nodiscard]] size_t bytes() const { return bytes_; }

  /// A link as either end sees it, given where that end has mapped the two arenas.
  [[nodiscard]] Link link(const Terminal& sender, std::byte* senderArena, const Terminal& receiver,
                          std::byte* receiverArena) const;

 private:
  struct Region {
    size_t start = 0;
    size_t bytesPerLink = 0;
    bool storedOnce = false;
  };

  struct RouteLayout {
    Link pattern;
    int linksPerChannel = 0;
    Region credits;
    Region lines;
    Region bulk;
  };

  Region reserve(size_t bytesPerLink, int channels, int linksPerChannel, bool storedOnce);

  std::array<RouteLayout, kRouteCount> routes_{};
  size_t bytes_;
};

}  // namespace braid
