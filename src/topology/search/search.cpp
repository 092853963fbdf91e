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
constexpr double kWorthFartherNets = 1.3;
constexpr double kTokenSpeed = 0.1;
constexpr double kSlack = 1e-9;

/// Each further channel must earn a little, since it needs a block of the GPU. Trees carry smaller calls than rings.
double merit(const LoadModel& model, size_t channels, double speed) {
  const double price = model.pattern == Pattern::ring ? 0.0001 : 0.005;
  return static_cast<double>(channels) * speed * (1 - price * static_cast<double>(channels));
}

/// Switches make no difference that is worth a NIC's bandwidth; relays and CPUs do.
PathType coarse(PathType type) { return std::max(type, PathType::p2c); }

template <class PathOf, class LegOf>
std::vector<NicEndpoint> allEndpoints(const LoadModel& model, const PathOf& pathOf, const LegOf& loadOf) {
  std::vector<NicEndpoint> endpoints;
  const auto nets = static_cast<int>(model.graph.nets.size());
  for (int gpu = 0; gpu < std::ssize(model.graph.gpus); ++gpu) {
    std::array<double, static_cast<size_t>(PathType::dis) + 1> widestNearer{};
    for (int net = 0; net < nets; ++net) {
      const Path& path = pathOf(gpu, net);
      for (auto type = static_cast<size_t>(coarse(path.type)) + 1; type < widestNearer.size(); ++type) {
        if (model.paths.isUsable(net)) widestNearer[type] = std::max(widestNearer[type], path.bandwidth);
      }
    }
    for (int net = 0; net < nets; ++net) {
      const Path& path = pathOf(gpu, net);
      if (!model.paths.isUsable(net) || path.type == PathType::dis) continue;
      endpoints.push_back({gpu, net, loadOf(gpu, net), path.bandwidth > widestNearer[static_cast<size_t>(path.type)]});
    }
  }
  return endpoints;
}

SearchSpace wholeSpace(const LoadModel& model) {
  SearchSpace space{.gpus = static_cast<int>(model.graph.gpus.size()),
                    .isClosed = model.pattern == Pattern::ring && model.hosts == 1};
  for (const Edge& edge : model.graph.edges) space.capacities.push_back(edge.bandwidth);
  for (int from = 0; from < space.gpus; ++from) {
    if (model.hosts == 1) space.entries.push_back({from, -1, {}});
    for (int to = 0; to < space.gpus; ++to) {
      space.hops.push_back(from == to ? std::nullopt : std::optional(model.hop(from, to)));
    }
  }
  if (model.hosts == 1) return space;
  space.entries = allEndpoints(
      model, [&](int gpu, int net) -> const Path& { return model.paths.fromNet(net, gpu); },
      [&](int gpu, int net) { return model.entry(net, gpu); });
  if (model.pattern == Pattern::tree) return space;
  space.exits = allEndpoints(
      model, [&](int gpu, int net) -> const Path& { return model.paths.toNet(gpu, net); },
      [&](int gpu, int net) { return model.exit(gpu, net); });
  return space;
}

/// Nothing if the limits leave no way in or out. With no limit on doors, even those beyond a nearer one remain.
std::optional<SearchSpace> restricted(const SearchSpace& whole, PathType farthestHop,
                                      std::optional<PathType> farthestEndpoint) {
  SearchSpace space = whole;
  for (auto& hop : space.hops) {
    if (hop && hop->type > farthestHop) hop.reset();
  }
  for (auto* endpoints : {&space.entries, &space.exits}) {
    std::erase_if(*endpoints, [&](const NicEndpoint& endpoint) {
      return farthestEndpoint && (endpoint.load.type > *farthestEndpoint || !endpoint.isNearest);
    });
  }
  if (space.entries.empty() || space.exits.empty() != whole.exits.empty()) return std::nullopt;
  return space;
}

/// Upper bounds on the number of channels. A cut is a set of links of which every channel uses at least one.
class Cuts {
 public:
  Cuts(const SearchSpace& space, Pattern pattern) : space_(space), isTree_(pattern == Pattern::tree) {
    std::vector<int> cluster(space.gpus);
    std::iota(cluster.begin(), cluster.end(), 0);
    for (int gpu = 0; gpu < space.gpus; ++gpu) addAround(cluster, gpu);
    for (const PathType level : {PathType::nvb, PathType::pix, PathType::pxb, PathType::phb}) {
      const std::vector<int> before = cluster;
      for (int index = 0; index < std::ssize(space.hops); ++index) {
        const int left = cluster[index / space.gpus];
        const int right = cluster[index % space.gpus];
        const auto& hop = space.hops[index];
        if (hop && hop->type <= level && left != right)
          std::ranges::replace(cluster, std::max(left, right), std::min(left, right));
      }
      for (int gpu = 0; gpu < space.gpus; ++gpu) {
        if (std::ranges::count(cluster, gpu) > std::ranges::count(before, gpu)) addAround(cluster, gpu);
      }
    }
    for (const auto* endpoints : {&space.entries, &space.exits}) {
      std::vector<const PathLoad*> loads;
      for (const NicEndpoint& endpoint : *endpoints) loads.push_back(&endpoint.load);
      if (!loads.empty()) addCutsThrough(loads);
    }
  }

  [[nodiscard]] size_t mostChannels(double speed) const {
    double most = kMaxGraphChannels;
    for (const Cut& cut : cuts_) most = std::min(most, width(cut, speed));
    if (isTree_ && space_.gpus > 1) {
      // A chain has two links for each pair of neighbours.
      double total = 0;
      for (const Cut& cut : aroundGpus_) total += width(cut, speed);
      most = std::min(most, std::floor(total / (2 * (space_.gpus - 1))));
    }
    return static_cast<size_t>(most);
  }

 private:
  /// Each link, with the least that a channel asks of it.
  using Cut = std::vector<EdgeLoad>;

  [[nodiscard]] double width(const Cut& cut, double speed) const {
    double channels = 0;
    for (const EdgeLoad& use : cut) channels += std::floor(space_.capacities[use.edge] / (use.weight * speed) + kSlack);
    return channels;
  }

  /// Every channel leaves and enters each group of GPUs, unless the group is the whole host.
  void addAround(const std::vector<int>& cluster, int which) {
    const auto members = std::ranges::count(cluster, which);
    if (members == space_.gpus) return;
    for (const bool outwards : {true, false}) {
      std::vector<const PathLoad*> loads;
      for (int inside = 0; inside < space_.gpus; ++inside) {
        for (int outside = 0; outside < space_.gpus && cluster[inside] == which; ++outside) {
          const auto& hop = outwards ? space_.hop(inside, outside) : space_.hop(outside, inside);
          if (hop && cluster[outside] != which) loads.push_back(&*hop);
        }
      }
      if (members == 1 && outwards) aroundGpus_.push_back(cutThrough(loads, 0));
      for (const NicEndpoint& endpoint : outwards ? space_.exits : space_.entries) {
        if (!isTree_ && endpoint.net >= 0 && cluster[endpoint.gpu] == which) loads.push_back(&endpoint.load);
      }
      addCutsThrough(loads);
    }
  }

  void addCutsThrough(const std::vector<const PathLoad*>& loads) {
    if (std::ranges::any_of(loads, [](const PathLoad* load) { return load->edges.empty(); })) return;
    for (const int place : {0, 1, 2, -1, -2, -3, kNarrowest}) cuts_.push_back(cutThrough(loads, place));
  }

  /// Takes one link from each leg: the one at `place`, counted from its end if negative.
  [[nodiscard]] Cut cutThrough(const std::vector<const PathLoad*>& loads, int place) const {
    Cut cut;
    for (const PathLoad* load : loads) {
      const auto size = static_cast<int>(load->edges.size());
      if (size == 0) continue;
      EdgeLoad use = load->edges[std::clamp(place < 0 ? size + place : place, 0, size - 1)];
      if (place == kNarrowest) {
        use = std::ranges::min(load->edges, {},
                               [&](const EdgeLoad& each) { return space_.capacities[each.edge] / each.weight; });
      }
      const auto known = std::ranges::find(cut, use.edge, &EdgeLoad::edge);
      if (known == cut.end()) {
        cut.push_back(use);
      } else {
        known->weight = std::min(known->weight, use.weight);
      }
    }
    return cut;
  }

  static constexpr int kNarrowest = 1000;

  const SearchSpace& space_;
  bool isTree_;
  std::vector<Cut> cuts_;
  std::vector<Cut> aroundGpus_;
};

struct Candidate {
  double speed;
  size_t channels;  ///< At most.
};

std::vector<Candidate> candidatesFor(const LoadModel& model, const SearchSpace& space) {
  constexpr size_t kMostWidths = 24;
  std::vector<double> widths;
  std::vector<double> nvlinks;
  const auto note = [](std::vector<double>& known, double value) {
    if (known.size() < kMostWidths && std::ranges::find(known, value) == known.end()) known.push_back(value);
  };
  const auto noteLoad = [&](const PathLoad& load) {
    for (const EdgeLoad& use : load.edges) {
      const Edge& edge = model.graph.edges[use.edge];
      if (use.weight >= 1) note(widths, edge.bandwidth / use.weight);
      if (edge.count > 0) note(nvlinks, edge.bandwidth / edge.count);
    }
  };
  for (const NicEndpoint& endpoint : space.entries) noteLoad(endpoint.load);
  for (const NicEndpoint& endpoint : space.exits) noteLoad(endpoint.load);
  for (const auto& hop : space.hops) {
    if (hop) noteLoad(*hop);
  }

  const Cuts cuts(space, model.pattern);
  std::vector<Candidate> candidates;
  const auto add = [&](double speed, size_t most) {
    const auto isSame = [&](const Candidate& other) { return std::abs(other.speed - speed) < kSlack; };
    if (std::ranges::none_of(candidates, isSame))
      candidates.push_back({speed, std::min(most, cuts.mostChannels(speed))});
  };
  for (const double speed : nvlinks) add(speed, model.hosts == 1 ? kMaxGraphChannels : kMostChannels);
  for (const double width : widths) {
    for (const int parts : {1, 2, 3, 4, 5, 6, 7, 8, 12, 16, std::max(space.gpus - 1, 1)})
      add(width / parts, kMostChannels);
  }
  std::ranges::stable_sort(candidates, std::greater(),
                           [&](const Candidate& each) { return merit(model, each.channels, each.speed); });
  return candidates;
}

class Search {
 public:
  Search(const LoadModel& model, double effort)
      : model_(model),
        work_(static_cast<int64_t>(effort * std::clamp<double>(model.graph.gpus.size(), 4, 16) *
                                   (model.pattern == Pattern::ring ? kRingWork : kTreeWork))) {}

  ChannelSet run() {
    const SearchSpace whole = wholeSpace(model_);
    // NVLink comes first: relays and PCIe are taken only if it cannot join all GPUs.
    for (const PathType hop : {PathType::nvl, PathType::nvb, PathType::phb, PathType::sys}) {
      for (const PathType endpoint : {PathType::p2c, PathType::pxn, PathType::phb, PathType::sys}) {
        exploreIfNew(restricted(whole, hop, endpoint));
      }
      const bool isLast = hop == PathType::sys || (hop <= PathType::nvb && !best_.list.empty());
      if (!isLast) continue;
      toBeat_ *= kWorthFartherNets;
      exploreIfNew(restricted(whole, hop, std::nullopt));
      break;
    }
    return best_;
  }

 private:
  [[nodiscard]] bool beatsBest(size_t channels, double speed) const {
    return merit(model_, channels, speed) > toBeat_ * (1 + kSlack);
  }

  /// ChannelSet found for one speed may fit at a higher one.
  void consider(std::vector<GraphChannel> channels) {
    const double speed = findBottleneck(model_.graph, model_.loads(channels)).speed;
    if (!beatsBest(channels.size(), speed)) return;
    toBeat_ = merit(model_, channels.size(), speed);
    best_ = {std::move(channels), speed};
  }

  /// Packing seldom finds the last ring of a mesh that has no link to spare.
  void splitMesh(const SearchSpace& space, const Candidate& candidate) {
    std::vector<std::vector<int>> edges(space.gpus, std::vector<int>(space.gpus));
    size_t total = 0;
    for (int index = 0; index < std::ssize(space.hops); ++index) {
      const auto& hop = space.hops[index];
      if (!hop) continue;
      if (hop->edges.size() != 1) return;
      const double room =
          std::min<double>(space.capacities[hop->edges[0].edge] / candidate.speed + kSlack, kMaxGraphChannels);
      total += edges[index / space.gpus][index % space.gpus] = static_cast<int>(room);
    }
    if (total != candidate.channels * space.gpus) return;
    std::vector<GraphChannel> channels;
    for (auto& ring : splitIntoRings(edges, 2 * work_ / space.gpus)) channels.push_back({std::move(ring)});
    consider(std::move(channels));
  }

  void exploreIfNew(const std::optional<SearchSpace>& space) {
    if (!space) return;
    const std::pair size(std::ranges::count_if(space->hops, [](const auto& hop) { return hop.has_value(); }),
                         space->entries.size() + space->exits.size());
    if (std::ranges::count(explored_, size) > 0) return;
    explored_.emplace_back(size);
    explore(*space);
  }

  void explore(const SearchSpace& space) {
    constexpr double kCrawl = 1e-6;
    if (Cuts(space, model_.pattern).mostChannels(kCrawl) == 0) return;
    Packing any(space, kCrawl);
    any.fill(1);
    any.improve(1, work_ / 8);
    if (any.channels().empty()) return;
    consider(any.channels());

    const std::vector<Candidate> candidates = candidatesFor(model_, space);
    int64_t left = work_ / 2;
    if (space.isClosed && !candidates.empty() && beatsBest(candidates[0].channels, candidates[0].speed)) {
      splitMesh(space, candidates[0]);
    }
    for (const Candidate& candidate : candidates) {
      for (const auto exit : {Packing::ExitPolicy::sameRail, Packing::ExitPolicy::farSide}) {
        if (left <= 0 || !beatsBest(candidate.channels, candidate.speed)) break;
        Packing packing(space, candidate.speed, exit);
        packing.fill(candidate.channels);
        consider(packing.channels());
        left -= packing.workDone();
        if (space.exits.empty()) break;
      }
    }
    // The most promising candidate gets half of the rest, and several others a little each.
    int64_t share = work_ / 2;
    left = work_;
    for (const Candidate& candidate : candidates) {
      if (left <= 0 || !beatsBest(candidate.channels, candidate.speed)) break;
      Packing packing(space, candidate.speed);
      packing.improve(candidate.channels, std::exchange(share, work_ / 32));
      consider(packing.channels());
      left -= packing.workDone();
    }
    // Later layouts only add farther hops and ports, and get less, so that the whole search stays bounded.
    work_ = work_ * 3 / 5;
  }

  const LoadModel& model_;
  int64_t work_;
  std::vector<std::pair<int64_t, size_t>> explored_;  ///< Each layout's numbers of hops and doors.
  ChannelSet best_;
  double toBeat_ = 0;
};

/// Splits channels that are faster than one block of the GPU can drive.
void splitFastChannels(const Graph& graph, ChannelSet& channels) {
  constexpr size_t kMostAfterSplitting = 16;
  const int sm = std::ranges::min(graph.gpus, {}, &GpuDevice::sm).sm;
  const double fastest = sm >= 100 ? 48 : (sm >= 90 ? 32 : 20);
  const size_t count = channels.list.size();
  const size_t copies =
      std::min(static_cast<size_t>(std::ceil(channels.speed / fastest - kSlack)), kMostAfterSplitting / count);
  for (size_t i = count; i < copies * count; ++i) channels.list.push_back(channels.list[i - count]);
  channels.speed /= static_cast<double>(std::max<size_t>(copies, 1));
}

ChannelSet plainOrder(const LoadModel& model) {
  GraphChannel channel{.gpus = std::vector<int>(model.graph.gpus.size())};
  std::iota(channel.gpus.begin(), channel.gpus.end(), 0);
  if (model.hosts > 1 && !model.graph.nets.empty()) channel.entry = channel.exit = 0;
  const double speed = findBottleneck(model.graph, model.loads({channel})).speed;
  return {{channel}, std::min(speed, kTokenSpeed)};
}

}  // namespace

ChannelSet searchChannels(const LoadModel& model, double effort) {
  if (model.graph.gpus.empty()) return {};
  ChannelSet channels = Search(model, effort).run();
  if (channels.list.empty()) return plainOrder(model);
  splitFastChannels(model.graph, channels);
  return channels;
}

}  // namespace braid::topology
