// All channels of a graph have one speed. Each speed at which some link is exactly full is a candidate; cuts bound what
// it could carry, and the most promising are packed first, until none can beat the best so far.
#include "topology/search/search.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "topology/search/mesh_rings.hpp"
#include "topology/search/packing.hpp"

namespace braid::topology {
namespace {

/// For each GPU of the first layout, in Packing's units. A ring is worth more, since it carries the large calls.
constexpr double kRingWork = 1e5;
constexpr double kTreeWork = 2.5e4;
/// A communicator's default. More are only sought where NVLinks need one each.
constexpr size_t kMostChannels = 32;
/// A GPU passes over its nearest ports only for a gain this large, and so never for a host's one front-end NIC.
constexpr double kWorthFartherPorts = 1.3;
constexpr double kTokenSpeed = 0.1;
constexpr double kSlack = 1e-9;

/// Each further channel must earn a little, since it needs a block of the GPU. Trees carry smaller calls than rings.
double merit(const Demand& demand, size_t channels, double speed) {
  const double price = demand.pattern == Pattern::ring ? 0.0001 : 0.005;
  return static_cast<double>(channels) * speed * (1 - price * static_cast<double>(channels));
}

/// Switches make no difference that is worth a NIC's bandwidth; relays and CPUs do.
PathType coarse(PathType type) { return std::max(type, PathType::p2c); }

template <class PathOf, class LegOf>
std::vector<NicEndpoint> allDoors(const Demand& demand, const PathOf& pathOf, const LegOf& legOf) {
  std::vector<NicEndpoint> doors;
  const auto ports = static_cast<int>(demand.graph.ports.size());
  for (int gpu = 0; gpu < std::ssize(demand.graph.gpus); ++gpu) {
    std::array<double, static_cast<size_t>(PathType::dis) + 1> widestNearer{};
    for (int port = 0; port < ports; ++port) {
      const Path& path = pathOf(gpu, port);
      for (auto type = static_cast<size_t>(coarse(path.type)) + 1; type < widestNearer.size(); ++type) {
        if (demand.paths.isUsable(port)) widestNearer[type] = std::max(widestNearer[type], path.bandwidth);
      }
    }
    for (int port = 0; port < ports; ++port) {
      const Path& path = pathOf(gpu, port);
      if (!demand.paths.isUsable(port) || path.type == PathType::dis) continue;
      doors.push_back({gpu, port, legOf(gpu, port), path.bandwidth > widestNearer[static_cast<size_t>(path.type)]});
    }
  }
  return doors;
}

Layout wholeLayout(const Demand& demand) {
  Layout layout{.gpus = static_cast<int>(demand.graph.gpus.size()),
                .isClosed = demand.pattern == Pattern::ring && demand.hosts == 1};
  for (const Link& link : demand.graph.links) layout.capacities.push_back(link.bandwidth);
  for (int from = 0; from < layout.gpus; ++from) {
    if (demand.hosts == 1) layout.entries.push_back({from, -1, {}});
    for (int to = 0; to < layout.gpus; ++to) {
      layout.hops.push_back(from == to ? std::nullopt : std::optional(demand.hop(from, to)));
    }
  }
  if (demand.hosts == 1) return layout;
  layout.entries = allDoors(
      demand, [&](int gpu, int port) -> const Path& { return demand.paths.fromPort(port, gpu); },
      [&](int gpu, int port) { return demand.entry(port, gpu); });
  if (demand.pattern == Pattern::tree) return layout;
  layout.exits = allDoors(
      demand, [&](int gpu, int port) -> const Path& { return demand.paths.toPort(gpu, port); },
      [&](int gpu, int port) { return demand.exit(gpu, port); });
  return layout;
}

/// Nothing if the limits leave no way in or out. With no limit on doors, even those beyond a nearer one remain.
std::optional<Layout> restricted(const Layout& whole, PathType farthestHop, std::optional<PathType> farthestDoor) {
  Layout layout = whole;
  for (auto& hop : layout.hops) {
    if (hop && hop->type > farthestHop) hop.reset();
  }
  for (auto* doors : {&layout.entries, &layout.exits}) {
    std::erase_if(*doors, [&](const NicEndpoint& door) {
      return farthestDoor && (door.leg.type > *farthestDoor || !door.isNearest);
    });
  }
  if (layout.entries.empty() || layout.exits.empty() != whole.exits.empty()) return std::nullopt;
  return layout;
}

/// Upper bounds on the number of channels. A cut is a set of links of which every channel uses at least one.
class Cuts {
 public:
  Cuts(const Layout& layout, Pattern pattern) : layout_(layout), isTree_(pattern == Pattern::tree) {
    std::vector<int> group(layout.gpus);
    std::iota(group.begin(), group.end(), 0);
    for (int gpu = 0; gpu < layout.gpus; ++gpu) addAround(group, gpu);
    for (const PathType level : {PathType::nvb, PathType::pix, PathType::pxb, PathType::phb}) {
      const std::vector<int> before = group;
      for (int index = 0; index < std::ssize(layout.hops); ++index) {
        const int left = group[index / layout.gpus];
        const int right = group[index % layout.gpus];
        const auto& hop = layout.hops[index];
        if (hop && hop->type <= level && left != right)
          std::ranges::replace(group, std::max(left, right), std::min(left, right));
      }
      for (int gpu = 0; gpu < layout.gpus; ++gpu) {
        if (std::ranges::count(group, gpu) > std::ranges::count(before, gpu)) addAround(group, gpu);
      }
    }
    for (const auto* doors : {&layout.entries, &layout.exits}) {
      std::vector<const Leg*> legs;
      for (const NicEndpoint& door : *doors) legs.push_back(&door.leg);
      if (!legs.empty()) addCutsThrough(legs);
    }
  }

  [[nodiscard]] size_t mostChannels(double speed) const {
    double most = kMaxGraphChannels;
    for (const Cut& cut : cuts_) most = std::min(most, width(cut, speed));
    if (isTree_ && layout_.gpus > 1) {
      // A chain has two links for each pair of neighbours.
      double total = 0;
      for (const Cut& cut : aroundGpus_) total += width(cut, speed);
      most = std::min(most, std::floor(total / (2 * (layout_.gpus - 1))));
    }
    return static_cast<size_t>(most);
  }

 private:
  /// Each link, with the least that a channel asks of it.
  using Cut = std::vector<Use>;

  [[nodiscard]] double width(const Cut& cut, double speed) const {
    double channels = 0;
    for (const Use& use : cut) channels += std::floor(layout_.capacities[use.link] / (use.weight * speed) + kSlack);
    return channels;
  }

  /// Every channel leaves and enters each group of GPUs, unless the group is the whole host.
  void addAround(const std::vector<int>& group, int which) {
    const auto members = std::ranges::count(group, which);
    if (members == layout_.gpus) return;
    for (const bool outwards : {true, false}) {
      std::vector<const Leg*> legs;
      for (int inside = 0; inside < layout_.gpus; ++inside) {
        for (int outside = 0; outside < layout_.gpus && group[inside] == which; ++outside) {
          const auto& hop = outwards ? layout_.hop(inside, outside) : layout_.hop(outside, inside);
          if (hop && group[outside] != which) legs.push_back(&*hop);
        }
      }
      if (members == 1 && outwards) aroundGpus_.push_back(cutThrough(legs, 0));
      for (const NicEndpoint& door : outwards ? layout_.exits : layout_.entries) {
        if (!isTree_ && door.port >= 0 && group[door.gpu] == which) legs.push_back(&door.leg);
      }
      addCutsThrough(legs);
    }
  }

  void addCutsThrough(const std::vector<const Leg*>& legs) {
    if (std::ranges::any_of(legs, [](const Leg* leg) { return leg->uses.empty(); })) return;
    for (const int place : {0, 1, 2, -1, -2, -3, kNarrowest}) cuts_.push_back(cutThrough(legs, place));
  }

  /// Takes one link from each leg: the one at `place`, counted from its end if negative.
  [[nodiscard]] Cut cutThrough(const std::vector<const Leg*>& legs, int place) const {
    Cut cut;
    for (const Leg* leg : legs) {
      const auto size = static_cast<int>(leg->uses.size());
      if (size == 0) continue;
      Use use = leg->uses[std::clamp(place < 0 ? size + place : place, 0, size - 1)];
      if (place == kNarrowest) {
        use = std::ranges::min(leg->uses, {},
                               [&](const Use& each) { return layout_.capacities[each.link] / each.weight; });
      }
      const auto known = std::ranges::find(cut, use.link, &Use::link);
      if (known == cut.end()) {
        cut.push_back(use);
      } else {
        known->weight = std::min(known->weight, use.weight);
      }
    }
    return cut;
  }

  static constexpr int kNarrowest = 1000;

  const Layout& layout_;
  bool isTree_;
  std::vector<Cut> cuts_;
  std::vector<Cut> aroundGpus_;
};

struct Candidate {
  double speed;
  size_t channels;  ///< At most.
};

std::vector<Candidate> candidatesFor(const Demand& demand, const Layout& layout) {
  constexpr size_t kMostWidths = 24;
  std::vector<double> widths;
  std::vector<double> nvlinks;
  const auto note = [](std::vector<double>& known, double value) {
    if (known.size() < kMostWidths && std::ranges::find(known, value) == known.end()) known.push_back(value);
  };
  const auto noteLeg = [&](const Leg& leg) {
    for (const Use& use : leg.uses) {
      const Link& link = demand.graph.links[use.link];
      if (use.weight >= 1) note(widths, link.bandwidth / use.weight);
      if (link.count > 0) note(nvlinks, link.bandwidth / link.count);
    }
  };
  for (const NicEndpoint& door : layout.entries) noteLeg(door.leg);
  for (const NicEndpoint& door : layout.exits) noteLeg(door.leg);
  for (const auto& hop : layout.hops) {
    if (hop) noteLeg(*hop);
  }

  const Cuts cuts(layout, demand.pattern);
  std::vector<Candidate> candidates;
  const auto add = [&](double speed, size_t most) {
    const auto isSame = [&](const Candidate& other) { return std::abs(other.speed - speed) < kSlack; };
    if (std::ranges::none_of(candidates, isSame))
      candidates.push_back({speed, std::min(most, cuts.mostChannels(speed))});
  };
  for (const double speed : nvlinks) add(speed, demand.hosts == 1 ? kMaxGraphChannels : kMostChannels);
  for (const double width : widths) {
    for (const int parts : {1, 2, 3, 4, 5, 6, 7, 8, 12, 16, std::max(layout.gpus - 1, 1)})
      add(width / parts, kMostChannels);
  }
  std::ranges::stable_sort(candidates, std::greater(),
                           [&](const Candidate& each) { return merit(demand, each.channels, each.speed); });
  return candidates;
}

class Search {
 public:
  Search(const Demand& demand, double effort)
      : demand_(demand),
        work_(static_cast<int64_t>(effort * std::clamp<double>(demand.graph.gpus.size(), 4, 16) *
                                   (demand.pattern == Pattern::ring ? kRingWork : kTreeWork))) {}

  Channels run() {
    const Layout whole = wholeLayout(demand_);
    // NVLink comes first: relays and PCIe are taken only if it cannot join all GPUs.
    for (const PathType hop : {PathType::nvl, PathType::nvb, PathType::phb, PathType::sys}) {
      for (const PathType door : {PathType::p2c, PathType::pxn, PathType::phb, PathType::sys}) {
        exploreIfNew(restricted(whole, hop, door));
      }
      const bool isLast = hop == PathType::sys || (hop <= PathType::nvb && !best_.list.empty());
      if (!isLast) continue;
      toBeat_ *= kWorthFartherPorts;
      exploreIfNew(restricted(whole, hop, std::nullopt));
      break;
    }
    return best_;
  }

 private:
  [[nodiscard]] bool beatsBest(size_t channels, double speed) const {
    return merit(demand_, channels, speed) > toBeat_ * (1 + kSlack);
  }

  /// Channels found for one speed may fit at a higher one.
  void consider(std::vector<Channel> channels) {
    const double speed = findLimit(demand_.graph, demand_.loads(channels)).speed;
    if (!beatsBest(channels.size(), speed)) return;
    toBeat_ = merit(demand_, channels.size(), speed);
    best_ = {std::move(channels), speed};
  }

  /// Packing seldom finds the last ring of a mesh that has no link to spare.
  void splitMesh(const Layout& layout, const Candidate& candidate) {
    std::vector<std::vector<int>> links(layout.gpus, std::vector<int>(layout.gpus));
    size_t total = 0;
    for (int index = 0; index < std::ssize(layout.hops); ++index) {
      const auto& hop = layout.hops[index];
      if (!hop) continue;
      if (hop->uses.size() != 1) return;
      const double room =
          std::min<double>(layout.capacities[hop->uses[0].link] / candidate.speed + kSlack, kMaxGraphChannels);
      total += links[index / layout.gpus][index % layout.gpus] = static_cast<int>(room);
    }
    if (total != candidate.channels * layout.gpus) return;
    std::vector<Channel> channels;
    for (auto& ring : splitIntoRings(links, 2 * work_ / layout.gpus)) channels.push_back({std::move(ring)});
    consider(std::move(channels));
  }

  void exploreIfNew(const std::optional<Layout>& layout) {
    if (!layout) return;
    const std::pair size(std::ranges::count_if(layout->hops, [](const auto& hop) { return hop.has_value(); }),
                         layout->entries.size() + layout->exits.size());
    if (std::ranges::count(explored_, size) > 0) return;
    explored_.emplace_back(size);
    explore(*layout);
  }

  void explore(const Layout& layout) {
    constexpr double kCrawl = 1e-6;
    if (Cuts(layout, demand_.pattern).mostChannels(kCrawl) == 0) return;
    Packing any(layout, kCrawl);
    any.fill(1);
    any.improve(1, work_ / 8);
    if (any.channels().empty()) return;
    consider(any.channels());

    const std::vector<Candidate> candidates = candidatesFor(demand_, layout);
    int64_t left = work_ / 2;
    if (layout.isClosed && !candidates.empty() && beatsBest(candidates[0].channels, candidates[0].speed)) {
      splitMesh(layout, candidates[0]);
    }
    for (const Candidate& candidate : candidates) {
      for (const auto exit : {Packing::Exit::sameRail, Packing::Exit::farSide}) {
        if (left <= 0 || !beatsBest(candidate.channels, candidate.speed)) break;
        Packing packing(layout, candidate.speed, exit);
        packing.fill(candidate.channels);
        consider(packing.channels());
        left -= packing.workDone();
        if (layout.exits.empty()) break;
      }
    }
    // The most promising candidate gets half of the rest, and several others a little each.
    int64_t share = work_ / 2;
    left = work_;
    for (const Candidate& candidate : candidates) {
      if (left <= 0 || !beatsBest(candidate.channels, candidate.speed)) break;
      Packing packing(layout, candidate.speed);
      packing.improve(candidate.channels, std::exchange(share, work_ / 32));
      consider(packing.channels());
      left -= packing.workDone();
    }
    // Later layouts only add farther hops and ports, and get less, so that the whole search stays bounded.
    work_ = work_ * 3 / 5;
  }

  const Demand& demand_;
  int64_t work_;
  std::vector<std::pair<int64_t, size_t>> explored_;  ///< Each layout's numbers of hops and doors.
  Channels best_;
  double toBeat_ = 0;
};

/// Splits channels that are faster than one block of the GPU can drive.
void splitFastChannels(const Graph& graph, Channels& channels) {
  constexpr size_t kMostAfterSplitting = 16;
  const int sm = std::ranges::min(graph.gpus, {}, &Gpu::sm).sm;
  const double fastest = sm >= 100 ? 48 : (sm >= 90 ? 32 : 20);
  const size_t count = channels.list.size();
  const size_t copies =
      std::min(static_cast<size_t>(std::ceil(channels.speed / fastest - kSlack)), kMostAfterSplitting / count);
  for (size_t i = count; i < copies * count; ++i) channels.list.push_back(channels.list[i - count]);
  channels.speed /= static_cast<double>(std::max<size_t>(copies, 1));
}

Channels plainOrder(const Demand& demand) {
  Channel channel{.gpus = std::vector<int>(demand.graph.gpus.size())};
  std::iota(channel.gpus.begin(), channel.gpus.end(), 0);
  if (demand.hosts > 1 && !demand.graph.ports.empty()) channel.entry = channel.exit = 0;
  const double speed = findLimit(demand.graph, demand.loads({channel})).speed;
  return {{channel}, std::min(speed, kTokenSpeed)};
}

}  // namespace

Channels searchChannels(const Demand& demand, double effort) {
  if (demand.graph.gpus.empty()) return {};
  Channels channels = Search(demand, effort).run();
  if (channels.list.empty()) return plainOrder(demand);
  splitFastChannels(demand.graph, channels);
  return channels;
}

}  // namespace braid::topology
