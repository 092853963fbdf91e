// All the rings (or all the trees) of a host run at one speed, as in NCCL, so the search maximises speed times
// channels.
//
//   1. It allows the nearest path types first, and widens the search space step by step (Search::run).
//   2. In each space, the candidate speeds are those at which some edge is exactly saturated. Cuts of the graph give an
//      upper bound on the number of channels at each speed (candidatesFor).
//   3. It packs channels for the most promising candidates first, until no bound beats the best result
//   (Search::explore).
#include "topology/search/search.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "topology/search/mesh_rings.hpp"
#include "topology/search/packing.hpp"

namespace braid::topology {
namespace {

/// The work allowed for each GPU in the first search space, in the units of Packing::workDone. Rings get more than
/// trees, since they carry the large calls.
constexpr double kRingWork = 1e5;
constexpr double kTreeWork = 2.5e4;
/// A communicator's default number of channels. The search exceeds it only to give each NVLink a ring of its own.
constexpr size_t kMostChannels = 32;
/// A GPU uses net devices beyond its nearest only for a gain of this factor, which a host's one front-end NIC never
/// gives.
constexpr double kWorthFartherNets = 1.3;
constexpr double kTokenSpeed = 0.1;  ///< GB/s, for GPUs that no channel can join.
constexpr double kSlack = 1e-9;      ///< Allows for floating-point rounding.

/// The score to maximise: total bandwidth, less a small price for each channel, since a channel takes a thread block.
/// The price is higher for trees, which carry smaller calls than rings.
double merit(const LoadModel& model, size_t channels, double speed) {
  const double price = model.pattern == Pattern::ring ? 0.0001 : 0.005;
  return static_cast<double>(channels) * speed * (1 - price * static_cast<double>(channels));
}

/// Treats all path types up to P2C as equally near. Crossing PCIe switches is no reason to leave a NIC unused, but
/// relaying through a GPU or crossing a CPU is.
PathType coarse(PathType type) { return std::max(type, PathType::p2c); }

/// Every pair of a GPU and a usable net device by which a channel can enter the host, or else leave it.
std::vector<NicEndpoint> allEndpoints(const LoadModel& model, bool areEntries) {
  const auto pathOf = [&](int gpu, int net) -> const Path& {
    return areEntries ? model.paths.fromNet(net, gpu) : model.paths.toNet(gpu, net);
  };
  std::vector<NicEndpoint> endpoints;
  const auto nets = static_cast<int>(model.graph.nets.size());
  for (int gpu = 0; gpu < std::ssize(model.graph.gpus); ++gpu) {
    // For each path type, the most bandwidth that this GPU has to a net device of a nearer type.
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
      endpoints.push_back({gpu, net, areEntries ? model.entry(net, gpu) : model.exit(gpu, net),
                           path.bandwidth > widestNearer[static_cast<size_t>(path.type)]});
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
  space.entries = allEndpoints(model, true);
  if (model.pattern == Pattern::ring) space.exits = allEndpoints(model, false);
  return space;
}

/// Keeps the hops and the NIC endpoints whose path types are within the limits, or returns nothing if that leaves no
/// way into or out of the host. With no limit on endpoints, those that are not a GPU's nearest are kept too.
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

/// Upper bounds on the number of channels. A cut is a set of edges of which every channel uses at least one, so there
/// cannot be more channels than the cut has room for. Cuts are taken around each GPU, around each cluster of GPUs that
/// are joined by paths up to some type, and across the NIC endpoints.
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
      // Each pair of neighbours in a chain sends both ways, so a chain leaves GPUs 2 * (gpus - 1) times in all.
      double total = 0;
      for (const Cut& cut : aroundGpus_) total += width(cut, speed);
      most = std::min(most, std::floor(total / (2 * (space_.gpus - 1))));
    }
    return static_cast<size_t>(most);
  }

 private:
  /// The edges of a cut, each with the least load that a channel puts on it.
  using Cut = std::vector<EdgeLoad>;

  /// How many channels of this speed the cut has room for.
  [[nodiscard]] double width(const Cut& cut, double speed) const {
    double channels = 0;
    for (const EdgeLoad& use : cut) channels += std::floor(space_.capacities[use.edge] / (use.weight * speed) + kSlack);
    return channels;
  }

  /// Adds the cuts around cluster `which`. Every channel enters and leaves each cluster that is not the whole host.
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

  /// Makes a cut from one edge of each path: the edge at index `place`, which counts from the end if negative, or with
  /// kNarrowest the edge that has the least room.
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
      auto known = std::ranges::find(cut, use.edge, &EdgeLoad::edge);
      if (known == cut.end()) known = cut.insert(known, use);
      known->weight = std::min(known->weight, use.weight);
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
  size_t channels;  ///< An upper bound.
};

/// The speeds worth trying, the highest bound on merit first: the speed of one NVLink, and each edge's bandwidth split
/// into equal parts.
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
    // NVLink comes first: relays through a GPU, and PCIe, are allowed only if NVLink alone cannot join all GPUs.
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

  /// Keeps the channels if they are the best so far. Their speed is computed afresh, since channels that were packed
  /// for one speed may also fit at a higher one.
  void consider(std::vector<GraphChannel> channels) {
    const double speed = findBottleneck(model_.graph, model_.loads(channels)).speed;
    if (!beatsBest(channels.size(), speed)) return;
    toBeat_ = merit(model_, channels.size(), speed);
    best_ = {std::move(channels), speed};
  }

  /// If the candidate would use every edge of a mesh in full, tries splitIntoRings. Packing seldom finds the last ring
  /// of a mesh that has no bandwidth to spare.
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
    // At a speed so low that bandwidth is no limit, check that any channel can join all GPUs.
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
    // First pack each candidate greedily.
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
    // Then improve by random repacking. The most promising candidate gets half of the work, and others a little each.
    int64_t share = work_ / 2;
    left = work_;
    for (const Candidate& candidate : candidates) {
      if (left <= 0 || !beatsBest(candidate.channels, candidate.speed)) break;
      Packing packing(space, candidate.speed);
      packing.improve(candidate.channels, std::exchange(share, work_ / 32));
      consider(packing.channels());
      left -= packing.workDone();
    }
    // Later search spaces only add farther hops and net devices. Each gets less work, which bounds the whole search.
    work_ = work_ * 3 / 5;
  }

  const LoadModel& model_;
  int64_t work_;
  /// The numbers of hops and of NIC endpoints in each explored space, which identify it.
  std::vector<std::pair<int64_t, size_t>> explored_;
  ChannelSet best_;
  double toBeat_ = 0;  ///< The merit that a new result must exceed.
};

/// Replaces channels that are faster than one thread block can drive with several slower copies.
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

/// The fallback where no channel can join all GPUs.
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
